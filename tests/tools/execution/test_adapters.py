"""Every protocol from one connector process, with its credentials, and where those end up."""

import asyncio
import json
import sqlite3
import sys
from base64 import b64encode
from contextlib import closing

import pytest
from aiosmtpd.smtp import SMTP, AuthResult

from tests.adapters.test_grpc import Shop as GrpcShop
from tests.adapters.test_grpc import pool  # noqa: F401
from tests.adapters.test_smtp import Mailbox
from tests.support import mcp_ledger
from tests.support.ports import unused_port
from tests.support.projects import Project
from tests.support.servers import RedisServer
from tests.support.upstream import DROP, Reply
from tests.support.waiting import until

SECRET = "s3cr3t-{}-9f8e7d6c"
TOOLS = """
defaults: {retries: 0, timeout: 30s, schema: {type: object}}
tools:
  - name: echo
    endpoint: ${SHOP_URL}/echo
    auth: {type: header, key: X-Pass, value_from_env: PLAIN}
    cache: 1m
  - name: refused
    endpoint: ${SHOP_URL}/refused
    auth: {type: basic, username_from_env: LOGIN, password_from_env: BASIC}
  - name: dropped
    endpoint: ${SHOP_URL}/dropped
    method: POST
    auth: {type: query, key: k, value_from_env: QUERY}
  - name: granted
    endpoint: ${SHOP_URL}/echo
    auth:
      type: oauth2
      token_url: ${SHOP_URL}/token
      client_id_from_env: LOGIN
      client_secret_from_env: CLIENT
  - {name: graph, protocol: graphql, endpoint: "${SHOP_URL}/graph", query: "{ total }"}
  - {name: notify, protocol: wecom, endpoint: "${HOOK}", text: hello}
  - {name: orders, protocol: sql, endpoint: "sqlite:///shop.db", tables: [orders], schema: null}
  - {name: no_database, protocol: sql, endpoint: "${DATABASE}", query: SELECT 1}
  - {name: cart, protocol: redis, endpoint: "${CARTS}", command: [INCR, carts]}
  - name: printed
    protocol: shell
    command: [printenv, GIVEN]
    env: {GIVEN: "${SHELL_TOKEN}"}
  - {name: save, protocol: file, endpoint: ., operation: write, path: note, content: kept}
  - name: mail
    protocol: smtp
    endpoint: ${MAIL}
    from: shop@example.com
    to: ada@example.com
    subject: Hello
    body: Hi
  - name: place
    protocol: grpc
    endpoint: ${ORDERS}
    method: shop.Orders/Place
    metadata: {authorization: "Bearer ${GRPC_TOKEN}"}
"""
PYTHON = """
import os
from chalkbus import tool

@tool
def careless() -> None:
    raise RuntimeError(f"cannot log in with {os.environ['PYTHON_TOKEN']}")
"""
HIDDEN = ["PLAIN", "BASIC", "QUERY", "CLIENT", "OWN"]
HIDDEN += ["SHELL_TOKEN", "GRPC_TOKEN", "MCP_TOKEN", "PYTHON_TOKEN", "SUPPORT_KEY"]
ACCESS = """
callers: [{name: support, api_key: "${SUPPORT_KEY}", admin: true, credentials: {PLAIN: OWN}}]
"""


@pytest.fixture
def server(tmp_path):
    """The bus's Redis. Its append-only file holds everything that was ever written to it."""
    with RedisServer(tmp_path / "redis", "--appendfsync", "always") as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
async def mailbox():
    def accept(_server, _session, _envelope, _mechanism, login):
        return AuthResult(success=login.password.decode() == SECRET.format("mail"), handled=False)

    box, login = Mailbox(), {"authenticator": accept, "auth_require_tls": False}
    async with await asyncio.get_running_loop().create_server(
        lambda: SMTP(box, hostname="localhost", **login), "127.0.0.1", 0
    ) as listener:
        box.port = listener.sockets[0].getsockname()[1]
        yield box


@pytest.fixture
async def grpc_shop(pool):  # noqa: F811
    shop = GrpcShop(pool)
    await shop.start()
    yield shop
    await shop.stop()


@pytest.fixture
def project(tmp_path, url, namespace, upstream, mailbox, grpc_shop):
    def echo(status):
        return lambda request: Reply(status, dict(request.headers))

    upstream.on("/echo", echo(200))
    upstream.on("/refused", echo(401))
    upstream.on("/dropped", DROP)
    upstream.on("/token", Reply(200, {"access_token": SECRET.format("granted")}))
    upstream.on("/graph", Reply(200, {"data": {"total": 3}}))
    upstream.on("/hook", lambda request: Reply(200, {"errcode": 9, "errmsg": request.target}))
    ledger = {"command": [sys.executable, "-S", mcp_ledger.__file__]}
    with (
        RedisServer(tmp_path / "carts", "--requirepass", SECRET.format("carts")) as carts,
        Project(tmp_path / "project", redis_url=url, namespace=namespace) as project,
    ):
        project.write("connectors/all.yaml", TOOLS)
        project.write("connectors/code.py", PYTHON)
        mcp = {"mcp": ledger | {"env": {"TOKEN": "${MCP_TOKEN}"}}}
        project.write("connectors/ledger.yaml", json.dumps(mcp))
        project.write("config/access.yaml", ACCESS)
        project.variables = {name: SECRET.format(name) for name in HIDDEN} | {
            "LOGIN": "shop",
            "HOOK": f"{upstream.url}/hook?key={SECRET.format('hook')}",
            "DATABASE": f"postgresql://a:{SECRET.format('db')}@127.0.0.1:{unused_port()}/x",
            "CARTS": f"redis://:{SECRET.format('carts')}@127.0.0.1:{carts.port}",
            "MAIL": f"smtp://shop:{SECRET.format('mail')}@127.0.0.1:{mailbox.port}",
            "ORDERS": f"127.0.0.1:{grpc_shop.port}",
        }
        with closing(sqlite3.connect(project.root / "shop.db")) as database:
            database.executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES (1)")
        yield project


@pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")
async def test_every_protocol_works_over_the_bus_and_no_secret_leaves_the_connector(
    shop, project, server, upstream, mailbox, grpc_shop
):
    worker = await asyncio.to_thread(project.start, "run", "all", "code", "ledger")
    await until(lambda: len(worker.events("ready")) == 3)
    seen = []

    async def call(tool, caller=None, **params):
        result = await shop.call(tool, params, by=caller)
        seen.append(result.model_dump_json())
        return result.error.code if result.error else result.data

    assert (await call("echo"))["X-Pass"] == "${PLAIN}"
    assert (await call("echo", "support"))["X-Pass"] == "${OWN}"
    assert [one.headers["X-Pass"] for one in upstream.requests] == [
        SECRET.format("PLAIN"),
        SECRET.format("OWN"),
    ]
    assert (await call("granted"))["Authorization"] == "Bearer ***"
    assert await call("graph") == {"total": 3}
    assert await call("cart") == 1
    assert (await call("printed"))["stdout"] == "${SHELL_TOKEN}\n"
    assert await call("save") == {"path": "note", "bytes": 4}
    assert (await call("mail"))["recipients"] == len(mailbox.received) == 1
    assert await call("place", item_name="茶", count=2) == {"item_name": "茶", "count": 2}
    assert grpc_shop.placed[0]["authorization"] == f"Bearer {SECRET.format('GRPC_TOKEN')}"
    failing = ("refused", "notify", "no_database", "dropped", "careless")
    codes = ["UPSTREAM_ERROR"] * 3 + ["OUTCOME_UNKNOWN", "HANDLER_ERROR"]
    assert [await call(name) for name in failing] == codes

    for write in ("WITH x AS (SELECT 1) DELETE FROM orders", "SELECT 1; DELETE FROM orders"):
        assert await call("orders", sql=write) == "PERMISSION_DENIED"
    assert (await call("orders", sql="SELECT id FROM orders"))["rows"] == [{"id": 1}]

    before = await call("who")
    assert await call("ledger_add_2", entry="crash") == "OUTCOME_UNKNOWN"
    after = await call("who")
    assert after["token"] == "${MCP_TOKEN}"
    assert (project.root / "ledger").read_text() == "crash\n"
    assert after["pid"] != before["pid"]

    assert await asyncio.to_thread(worker.stop) == 0
    stored = b"".join(one.read_bytes() for one in server.folder.rglob("*.aof"))
    assert b"cannot log in with" in stored
    assert "cannot log in with" in worker.output
    everything = stored.decode(errors="replace") + worker.output + "".join(seen)
    basic = b64encode(f"shop:{SECRET.format('BASIC')}".encode()).decode()
    assert [word for word in everything.split() if "s3cr3t" in word or basic in word] == []

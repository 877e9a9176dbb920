import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from importlib.util import find_spec

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer

from chalkbus.adapters.mcp import session
from chalkbus.core.calls import Caller
from chalkbus.core.errors import ConfigError
from chalkbus.tools.spec.adapter import AdapterError, Attempt
from tests.support import mcp_ledger
from tests.support.adapters import call, connector, failure, is_running, verdict
from tests.support.ports import unused_port
from tests.support.waiting import until


@asynccontextmanager
async def serving(root, source):
    """Each step runs in a task of its own, as it does in a worker."""
    adapters = await asyncio.create_task(connector(root, f"mcp: {source}").discover())
    await asyncio.gather(*(adapter.open() for adapter in adapters))
    try:
        yield {adapter.spec.name: adapter for adapter in adapters}
    finally:
        await asyncio.gather(*(adapter.close() for adapter in adapters))


class Ledger:
    def __init__(self, root, transport):
        self.root, self.transport, self.port, self.process = root, transport, unused_port(), None
        self.command = [sys.executable, "-S", mcp_ledger.__file__]
        self.source = f"{{command: {self.command}, env: {{TOKEN: '${{SHARED}}'}}}}"
        if transport == "http":
            url = f"http://127.0.0.1:{self.port}/mcp"
            self.source = f"{{url: '{url}', headers: {{Token: '${{SHARED}}'}}}}"

    def lines(self, name):
        file = self.root / name
        return file.read_text().split() if file.exists() else []

    async def start(self):
        """Over stdio, starting the server is the adapter's job."""
        if self.transport == "http":
            self.stop()
            self.process = subprocess.Popen([*self.command, str(self.port)], cwd=self.root)
            await until(lambda: str(self.process.pid) in self.lines("starts"))

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(params=["stdio", "http"])
async def ledger(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED", "ours")
    ledger = Ledger(tmp_path, request.param)
    await ledger.start()
    yield ledger
    ledger.stop()


@pytest.fixture
async def tools(ledger):
    async with serving(ledger.root, ledger.source) as tools:
        yield tools


stdio_only = pytest.mark.parametrize("ledger", ["stdio"], indirect=True)


async def test_the_tools_of_mcp_server_time_register_and_run(tmp_path):
    if not find_spec("mcp_server_time"):
        pytest.skip("needs the package mcp-server-time")
    command = [sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"]
    async with serving(tmp_path, f"{{command: {command}}}") as tools:
        assert set(tools) == {"get_current_time", "convert_time"}
        convert = tools["convert_time"]
        assert (convert.spec.effect, convert.spec.connector) == ("read", "sample")
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Shanghai"}
        assert "T20:30:00" in (await call(convert, time="12:30", **zones))["target"]["datetime"]
        error = await failure(tools["get_current_time"], timezone="Nowhere/Land")
        assert "Nowhere/Land" in error.message


async def test_a_server_built_on_the_sdk_is_called_over_http(tmp_path):
    app = MCPServer("sums")

    @app.tool()
    def add(a: int, b: int) -> dict[str, int]:
        """Add two numbers."""
        return {"sum": a + b}

    port = unused_port()
    server = uvicorn.Server(uvicorn.Config(app.streamable_http_app(), port=port, log_config=None))
    running = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    async with serving(tmp_path, f"{{url: 'http://127.0.0.1:{port}/mcp'}}") as tools:
        adder = tools["add"]
        assert (adder.spec.description, adder.spec.effect) == ("Add two numbers.", "write")
        assert adder.spec.result_schema["type"] == "object"
        try:
            assert await call(adder, a=1, b="2") == {"sum": 3}
        finally:
            server.should_exit = True
            await running
        assert verdict(await failure(adder, a=1, b=2)) == ("UPSTREAM_ERROR", "unsent", True)
        with pytest.raises(AdapterError, match="cannot reach"):
            await adder.health()


async def test_every_page_of_tools_is_listed_with_portable_names_and_hints(tools):
    assert {name: (one.spec.effect, one.spec.idempotent) for name, one in tools.items()} == {
        "who": ("read", True),
        "ledger_add": ("write", True),
        "ledger_add_2": ("write", False),
    }
    assert await call(tools["ledger_add_2"], entry="a") == "ledger.add"


async def test_a_write_works_after_a_restart_between_calls(ledger, tools):
    pid = (await call(tools["who"]))["pid"]
    os.kill(pid, signal.SIGKILL)
    await ledger.start()
    starts = len(ledger.lines("starts"))
    await asyncio.gather(*(call(tools["ledger_add_2"], entry=entry) for entry in "abc"))
    assert sorted(ledger.lines("ledger")) == ["a", "b", "c"]
    assert len(ledger.lines("starts")) == starts + (ledger.transport == "stdio")


async def test_an_interrupted_write_is_unknown_and_is_not_repeated(ledger, tools):
    assert (await failure(tools["ledger_add_2"], entry="crash")).outcome == "unknown"
    await ledger.start()
    await call(tools["ledger_add_2"], entry="next")
    assert ledger.lines("ledger") == ["crash", "next"]


@stdio_only
async def test_failures_are_told_apart_and_the_session_goes_on(tools):
    add, before = tools["ledger_add_2"], await call(tools["who"])
    assert verdict(await failure(add, entry="fail")) == ("UPSTREAM_ERROR", "refused", False)
    assert verdict(await failure(add, entry="invalid")) == ("INVALID_PARAM", "refused", False)
    assert verdict(await failure(add, entry="hang", timeout=1)) == ("TIMEOUT", "unknown", True)
    assert await call(tools["who"]) == before


@stdio_only
async def test_a_hung_server_is_replaced_once_no_call_waits_for_it(ledger, tools, monkeypatch):
    add, pid = tools["ledger_add_2"], (await call(tools["who"]))["pid"]
    waiting = asyncio.create_task(call(add, entry="freeze"))
    await until(lambda: ledger.lines("ledger"))
    monkeypatch.setattr(session, "PING_TIMEOUT", 0.05)
    assert verdict(await failure(add, entry="a", timeout=0.3)) == ("TIMEOUT", "unsent", True)
    assert ledger.lines("starts")[-1] == str(pid)
    waiting.cancel()
    await call(add, entry="b")
    assert ledger.lines("ledger") == ["freeze", "b"]
    await until(lambda: not is_running(pid))


async def test_a_caller_with_its_own_credentials_has_its_own_session(tools, monkeypatch):
    monkeypatch.setenv("OWN", "mine")
    assert (await call(tools["who"], credentials={"SHARED": "OWN"}))["token"] == "mine"
    assert (await call(tools["who"]))["token"] == "ours"


@stdio_only
async def test_tools_share_one_process_that_ends_with_the_last_of_them(ledger, tools):
    await tools["ledger_add"].close()
    facts = await call(tools["who"])
    assert facts["inherited"] is None
    assert list(filter(is_running, ledger.lines("starts"))) == [str(facts["pid"])]
    await asyncio.gather(*(adapter.close() for adapter in tools.values()))
    assert not is_running(facts["pid"])


@pytest.mark.parametrize("ledger", ["http"], indirect=True)
async def test_an_http_refusal_is_definite_and_says_how_long_to_wait(tools):
    throttled, denied = [await failure(tools["ledger_add_2"], entry=n) for n in ("429", "403")]
    assert (verdict(throttled), throttled.retry_after) == (("UPSTREAM_ERROR", "refused", True), 7)
    assert verdict(denied) == ("UPSTREAM_ERROR", "refused", False)


@stdio_only
async def test_an_image_is_kept_alone_or_beside_structured_content(tools):
    image = {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}
    assert await call(tools["ledger_add_2"], entry="image") == [image]
    assert await call(tools["ledger_add_2"], entry="chart") == {"total": 3, "_content": [image]}


async def test_an_answer_past_max_bytes_is_an_error_and_the_next_call_works(ledger):
    async with serving(ledger.root, ledger.source[:-1] + ", max_bytes: 2000}") as tools:
        error = await failure(tools["ledger_add_2"], entry="large")
        assert (error.outcome, "max_bytes (2000)" in error.message) == ("unknown", True)
        assert await call(tools["ledger_add_2"], entry="a") == "ledger.add"


@stdio_only
async def test_each_caller_may_have_a_session_which_ends_when_it_is_idle(ledger):
    keys = ", session: per_caller, max_sessions: 2, session_idle: 1s, prefix: a_}"
    async with serving(ledger.root, ledger.source[:-1] + keys) as tools:
        who = tools["a_who"]

        async def pid(name):
            return who.parse(await who.invoke(Attempt({}, "", "", Caller.named(name)), None))["pid"]

        ada, again, bob, third = await asyncio.gather(
            *map(pid, ("ada", "ada", "bob", "eve")), return_exceptions=True
        )
        assert ada == again != bob
        assert verdict(third) == ("RATE_LIMITED", "refused", True)
        await until(lambda: not is_running(ada))
        assert await pid("eve") not in (ada, bob)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{command: [./not-here]}", "cannot list the tools of ./not-here.*No such file"),
        ("{command: ['false']}", "cannot list the tools of false"),
        ("{command: [a], url: 'http://127.0.0.1'}", "either 'command'"),
        ("{url: 127.0.0.1}", "must start with http"),
    ],
)
async def test_a_source_that_cannot_work_is_explained(source, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        await connector(tmp_path, f"mcp: {source}").discover()

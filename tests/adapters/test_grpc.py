import asyncio

import grpc
import pytest
import trustme
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection
from grpc_tools import protoc

from chalkbus.core.errors import ConfigError
from chalkbus.tools.spec.adapter import AdapterError
from tests.support.adapters import call, declare, failure, losing_reply, verdict
from tests.support.ports import unused_port

SHOP = "protocol: grpc\nendpoint: ${SHOP_ADDRESS}\n"
PLACE = SHOP + "method: shop.Orders/Place\n"
PROTO = """
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
message Order { string item_name = 1; int32 count = 2; google.protobuf.Timestamp due = 3; }
service Orders {
  rpc Place(Order) returns (Order);
  rpc Watch(Order) returns (stream Order);
}
"""


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    (folder / "shop.proto").write_text(PROTO)
    known = protoc.__file__.replace("protoc.py", "_proto")
    flags = [f"-I{folder}", f"-I{known}", "--include_imports", f"-o{folder}/set"]
    assert protoc.main(["protoc", *flags, "shop.proto"]) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file:
        pool.Add(file)
    return pool


class Shop:
    def __init__(self, pool):
        self.pool, self.port, self.placed = pool, unused_port(), []
        self.order = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))

    async def place(self, request, context):
        self.placed.append(dict(context.invocation_metadata()))
        name = self.order.FromString(request).item_name
        if name in grpc.StatusCode.__members__:
            await context.abort(grpc.StatusCode[name], "as asked")
        if name == "hang":
            await asyncio.Event().wait()
        return request

    async def start(self, reflects=True, credentials=None):
        methods = {"Place": grpc.unary_unary_rpc_method_handler(self.place)}
        handler = grpc.method_handlers_generic_handler("shop.Orders", methods)
        self.server = grpc.aio.server(handlers=[handler])
        if reflects:
            reflection.enable_server_reflection(["shop.Orders"], self.server, self.pool)
        if credentials:
            self.server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            self.server.add_insecure_port(f"127.0.0.1:{self.port}")
        await self.server.start()

    async def stop(self):
        await self.server.stop(None)


@pytest.fixture
async def shop(pool, monkeypatch):
    shop = Shop(pool)
    monkeypatch.setenv("SHOP_ADDRESS", f"127.0.0.1:{shop.port}")
    await shop.start()
    yield shop
    await shop.stop()


async def test_a_method_is_called_with_no_proto_file(shop, tool, monkeypatch):
    monkeypatch.setenv("SHARED", "ours")
    monkeypatch.setenv("OWN", "mine")
    place = await tool(PLACE + "metadata: {Authorization: 'Bearer ${SHARED}'}")
    await place.health()
    order = {"item_name": "茶", "due": "2024-02-29T08:30:00Z"}
    assert await call(place, credentials={"SHARED": "OWN"}, **order) == order | {"count": 0}
    assert [metadata["authorization"] for metadata in shop.placed] == ["Bearer mine"]


async def test_a_parameter_may_fill_metadata(shop, tool):
    place = await tool(PLACE + "metadata: {tenant: '{tenant}'}\nparams: [{name: tenant}]")
    await call(place, tenant="north")
    assert (await failure(place, tenant="a\nb")).code == "INVALID_PARAM"
    assert [metadata["tenant"] for metadata in shop.placed] == ["north"]


async def test_a_request_that_does_not_fit_its_type_is_not_sent(shop, tool):
    place = await tool(PLACE)
    for params, words in (({"item": "x"}, "itemName"), ({"count": 1.5}, "count")):
        error = await failure(place, **params)
        assert (error.code, words in error.message, shop.placed) == ("INVALID_PARAM", True, [])


async def test_statuses_are_told_apart_and_nothing_is_resent(shop, tool):
    place = await tool(PLACE + "max_bytes: 20000")
    cases = {
        "INVALID_ARGUMENT": ("INVALID_PARAM", "refused", False),
        "NOT_FOUND": ("UPSTREAM_ERROR", "refused", False),
        "RESOURCE_EXHAUSTED": ("UPSTREAM_ERROR", "refused", True),
        "INTERNAL": ("UPSTREAM_ERROR", "unknown", False),
        "UNAVAILABLE": ("UPSTREAM_ERROR", "unknown", True),
        "x" * 30_000: ("UPSTREAM_ERROR", "unknown", False),
    }
    for name, expected in cases.items():
        assert verdict(await failure(place, item_name=name)) == expected
    assert len(shop.placed) == len(cases)
    error = await failure(place, item_name="hang", timeout=0.2)
    assert verdict(error) == ("TIMEOUT", "unknown", True)


async def test_a_dropped_connection_is_unknown(shop, tool, monkeypatch):
    async with losing_reply(shop.port, b"lose this") as proxy:
        monkeypatch.setenv("SHOP_ADDRESS", f"127.0.0.1:{proxy}")
        assert (await failure(await tool(PLACE), item_name="lose this")).outcome == "unknown"
    assert len(shop.placed) <= 1


async def test_a_server_that_is_down_got_nothing_and_is_found_again(shop, tool):
    await shop.stop()
    place = await tool(PLACE)
    assert verdict(await failure(place)) == ("UPSTREAM_ERROR", "unsent", True)
    await shop.start()
    async with asyncio.timeout(30):
        while not shop.placed:
            await asyncio.gather(call(place), asyncio.sleep(0.02), return_exceptions=True)
    assert len(shop.placed) == 1


async def test_a_method_that_cannot_be_a_tool_is_explained(shop, tool):
    for method, words in {
        "shop.Orders/Plaec": "did you mean 'Place'",
        "shop.Orders/Watch": "unary",
        "shop.Other/Place": "does not know shop.Other",
    }.items():
        assert words in (await failure(await tool(f"{SHOP}method: {method}"))).message
    await shop.stop()
    shop.port = unused_port()
    await shop.start(reflects=False)
    silent = await tool(PLACE.replace("${SHOP_ADDRESS}", f"127.0.0.1:{shop.port}"))
    with pytest.raises(AdapterError, match="no reflection"):
        await silent.health()


async def test_tls_is_verified(shop, tool, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    await shop.stop()
    await shop.start(credentials=grpc.ssl_server_credentials([pair]))
    secure = PLACE.replace("${", "grpcs://${")
    assert (await call(await tool(secure + "ca_file: ca.pem"), count=2))["count"] == 2
    assert (await failure(await tool(secure))).outcome == "unsent"


def test_a_mistake_in_the_method_shows_with_no_server(tmp_path):
    with pytest.raises(ConfigError, match="Service/Method"):
        declare(tmp_path, SHOP + "method: Place")

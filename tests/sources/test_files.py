"""The `sources:` of a connector file, as `check`, `up` and `schema` see them."""

import json

import httpx
import pytest

from chalkbus import ConfigError
from chalkbus.project.checks import check_project
from chalkbus.topology.graph import mermaid
from chalkbus.topology.records import records_of
from tests.support.ports import unused_port
from tests.support.waiting import wait_until

HOOK = {"protocol": "webhook", "verify": "none"}
QUEUE = {"protocol": "amqp", "endpoint": "amqp://127.0.0.1", "from": "orders"}

PACKER = """
    from chalkbus import Message, agent
    from .messages import Order

    class Packed(Message, topic="parcel.packed", external=True):
        order: Order

    @agent
    async def packer(order: Order) -> Packed:
        return Packed(order=order)
"""


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"protocol": "webhook"}, "write `verify: none` to let anyone"),
        (HOOK | {"verify": False}, "write `verify: none` to let anyone"),
        (HOOK | {"verify": {"scheme": "hmac", "secret_from_env": "S"}}, "needs 'header'"),
        (HOOK | {"protocol": "kafak"}, "did you mean 'kafka'"),
        (HOOK | {"when": "action = 'x'"}, "not valid JMESPath"),
        (HOOK | {"when": "heder('x')"}, "did you mean 'header'"),
        (HOOK | {"pick": {"id": "a", "notes": "b"}}, "Order has no field 'notes'"),
        (HOOK | {"pick": {"note": "b"}}, "Order also needs id"),
        (HOOK | {"topic": "chalkbus.dead_letter"}, "the bus's own topic"),
        (HOOK | {"name": "a/b"}, "name"),
        (QUEUE | {"endpoint": "http://ada:hidden@127.0.0.1"}, "expected amqp://"),
        (QUEUE | {"form": "x"}, "form"),
        (QUEUE | {"protocol": "kafka", "endpoint": "a:1", "config": {"enable.auto.commit": False}},
         "acks depend on it"),
    ],
)  # fmt: skip
async def test_a_mistake_is_named_with_its_place(scene, keys, problem):
    scene.declare(keys)
    with pytest.raises(ConfigError, match=r"^connectors/events.yaml:1: ") as caught:
        scene.load()
    assert problem in str(caught.value)
    assert "hidden" not in str(caught.value)


async def test_a_source_counts_as_a_publisher(scene):
    scene.project.write("agents/packer.py", PACKER)
    scene.declare(QUEUE)
    project = scene.load()
    assert check_project(project) == []
    assert '["orders - source"]' in mermaid(records_of(project.declarations))
    scene.declare(QUEUE | {"topic": "order.plced"})
    (finding,) = check_project(scene.load())
    assert finding.level == "error"
    assert "orders publishes 'order.plced' (connectors/events.yaml:1)" in finding.text
    scene.declare(QUEUE | {"name": "packer"})
    with pytest.raises(ConfigError, match="packer"):
        scene.load()


def test_schema_prints_each_topic_with_its_types(scene):
    scene.project.write("agents/packer.py", PACKER)
    document = json.loads(scene.project.run("schema").stdout)
    assert document["properties"] == {
        "order.placed": {"$ref": "#/$defs/Order"},
        "parcel.packed": {"$ref": "#/$defs/Packed"},
    }
    assert document["$defs"]["Order"]["required"] == ["id"]
    assert "did you mean 'order.placed'" in scene.project.fails("schema", "order.plced")


@pytest.mark.slow
def test_up_runs_a_function_and_serves_a_webhook(scene):
    project, port = scene.project, unused_port()
    project.settings["gateway_port"] = port
    project.write("agents/packer.py", PACKER)
    project.write(
        "agents/feed.py",
        """
        from collections.abc import AsyncIterator
        from chalkbus import source
        from .messages import Order

        @source
        async def feed() -> AsyncIterator[Order]:
            yield Order(id=1)
        """,
    )
    scene.declare(HOOK)
    project.start("up")
    for body in ({"id": 2}, {"id": "x"}):
        assert httpx.post(f"http://127.0.0.1:{port}/hooks/orders", json=body).status_code == 202
    (letter,) = wait_until(lambda: project.rows("dlq", "list"))
    assert (letter["agent"], letter["reason"]) == ("orders", "invalid")
    assert sorted(wait_until(lambda: _packed(scene))) == [1, 2]


def _packed(scene):
    rows = scene.project.rows("tail", "parcel.packed", "--no-follow")
    return len(rows) == 2 and [one["payload"]["order"]["id"] for one in rows]

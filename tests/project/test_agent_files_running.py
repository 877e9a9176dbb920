"""An agent file in front of an HTTP service, with its connector, on a real Redis."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager

import pytest

from chalkbus import Message
from chalkbus.api.bus import state_of
from chalkbus.core.calls import Caller
from chalkbus.project.loader import load_project
from chalkbus.store.dead_letters import dead
from chalkbus.store.delivery.leases import live_workers
from chalkbus.tools.policy import approvals
from tests.runs.flows import ended, suspended
from tests.support.buses import payloads
from tests.support.upstream import Reply, Upstream
from tests.support.waiting import until

MESSAGES = """
    from chalkbus import Message

    class Lead(Message, topic="leads", key="team", external=True):
        team: str = "a"
        size: int = 0
"""


class Lead(Message, topic="leads", key="team"):
    team: str = "a"
    size: int = 0


@pytest.fixture
def service():
    with Upstream() as server:
        yield server


@pytest.fixture
def running(project, bus, service):
    """Runs an agent file with these keys, and the tool that it calls. Gives the project."""

    @asynccontextmanager
    async def run(**keys):
        tool = {"name": "score", "endpoint": f"{service.url}/score", "method": "POST"}
        tool |= {"schema": {"type": "object"}, "retries": 0}
        keys = {"topic": "leads", "call": "score", "result_topic": "scores", "backoff": 0} | keys
        project.write("agents/messages.py", MESSAGES)
        project.write("agents/scorer.agent.yaml", json.dumps(keys))
        project.write("connectors/service.yaml", json.dumps({"tools": [tool]}))
        loaded, stop = (
            load_project(project.root, state_of(bus).connection.settings),
            asyncio.Event(),
        )
        parts = [*loaded.workers("service"), *loaded.workers(keys.get("name", "scorer"))]
        task = asyncio.create_task(bus.run(*parts, stop=stop))
        try:
            await until(lambda: live_workers(state_of(bus).connection.link, "connector:service"))
            yield loaded
        finally:
            stop.set()
            await task

    return run


async def scores(bus, count):
    async def enough():
        return len(found := await payloads(bus, "scores")) >= count and found

    return await until(enough)


async def dead_ids(link):
    return [one.id async for one in dead.scan(link)]


@pytest.mark.parametrize("durable", [True, False])
async def test_the_service_gets_the_message_id_attempt_and_trace(bus, service, running, durable):
    service.on("/score", Reply(400), Reply(200, {"score": 1}))
    async with running(durable=durable):
        receipt = await bus.publish(Lead(), id="crm:好 1")
        assert await scores(bus, 1) == [{"score": 1}]
        await bus.call("score")
    *tries, direct = (one.headers for one in service.requests)
    assert [one["Chalkbus-Attempt"] for one in tries] == ["1", "2"]
    assert {one["Chalkbus-Message-Id"] for one in tries} == {"crm:%E5%A5%BD%201"}
    assert {one["traceparent"].split("-")[1] for one in tries} == {receipt.trace_id}
    assert "Chalkbus-Message-Id" not in direct


@pytest.mark.settings(retention=0.2)
@pytest.mark.parametrize("verdict", ["approved", "denied"])
async def test_it_waits_out_an_approval_with_no_slot(bus, link, project, service, running, verdict):
    project.write("config/access.yaml", "approvals: [{tool: score, when: params.size > 5}]")
    keys = {"concurrency": 1, "max_running": 1, "timeout": 1, "max_attempts": 1}
    async with running(**keys) as loaded:
        await bus.publish(Lead(size=9), id="big")
        (held,) = await until(lambda: approvals.held_calls(link))
        await suspended(bus, "scorer", topic="leads")
        await bus.ask(Lead(size=1))
        await asyncio.sleep(1.1)  # past `timeout` and `retention`
    async with running(**keys):
        assert await dead_ids(link) == []
        await approvals.decide(link, loaded.access, held.id, verdict, by=Caller())
        await (scores(bus, 2) if verdict == "approved" else until(lambda: dead_ids(link)))
    ids = [one.headers["Chalkbus-Message-Id"] for one in service.requests]
    assert ids[1:] == ["big"] * (verdict == "approved")


async def test_a_task_that_is_cancelled_while_held_never_runs(bus, link, project, service, running):
    project.write("config/access.yaml", "approvals: [{tool: score}]")
    async with running():
        id = await bus.submit(Lead())
        await until(lambda: approvals.held_calls(link))
        await bus.cancel(id)
        assert (await ended(bus, id)).status == "cancelled"
        await suspended(bus, "scorer", 0, "leads")
    assert (service.requests, await approvals.held_calls(link)) == ([], [])


@pytest.mark.parametrize("limit", ["concurrency", "max_running", "max_running_per_key"])
async def test_a_limit_bounds_the_requests_that_a_slow_service_has_open(
    bus, service, running, limit
):
    open_now, seen, pair = [], [], threading.Barrier(2, timeout=20)

    def slowly(request):
        open_now.append(request)
        pair.wait()
        time.sleep(0.2)  # long enough for a run to be suspended, if it would be
        seen.append(len(open_now))
        open_now.pop()
        return Reply(200, {})

    service.on("/score", slowly)
    async with running(**{limit: 2}):
        for _ in range(4):
            await bus.publish(Lead())
        await scores(bus, 4)
    assert max(seen) == 2


async def test_a_batch_that_is_refused_is_split_down_to_the_message_at_fault(
    bus, link, service, running
):
    def score(request):
        sizes = [one["size"] for one in request.json["messages"]]
        return Reply(400) if 2 in sizes else Reply(200, [{"size": one} for one in sizes])

    service.on("/score", score)
    async with running(batch=4, max_wait="500ms", max_attempts=1):
        for size in range(4):
            await bus.publish(Lead(size=size))
        assert sorted(one["size"] for one in await scores(bus, 3)) == [0, 1, 3]
        assert len(await until(lambda: dead_ids(link))) == 1


async def test_a_renamed_file_takes_over_a_held_call(bus, link, project, service, running):
    project.write("config/access.yaml", "approvals: [{tool: score}]")
    async with running() as loaded:
        await bus.publish(Lead())
        (held,) = await until(lambda: approvals.held_calls(link))
        await suspended(bus, "scorer", topic="leads")
    async with running(name="rater", was="scorer", rate="5/s"):
        await approvals.decide(link, loaded.access, held.id, "approved", by=Caller())
        await scores(bus, 1)
    assert len(service.requests) == 1

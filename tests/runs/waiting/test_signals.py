"""A signal reaches its own wait, though other waits in the process have the same name."""

import asyncio

import pytest

from chalkbus import Context, ToolError, agent
from chalkbus.api.bus import state_of
from chalkbus.runs.waiting.waits import Waits
from chalkbus.store.runs import inboxes
from tests.runs.flows import Done, Job, Note, Reply
from tests.support.buses import hosting, payloads
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _never_suspended(monkeypatch):
    monkeypatch.setattr(Waits, "_is_idle", lambda _: False)


@pytest.fixture
def reading(monkeypatch):
    """The process reads its inbox only while this is set."""
    allowed, read = asyncio.Event(), inboxes.read_inbox

    async def read_when_allowed(*args):
        await allowed.wait()
        return await read(*args)

    monkeypatch.setattr(inboxes, "read_inbox", read_when_allowed)
    return allowed


async def listening(bus, count):
    """Waits until that many runs have begun a wait."""
    link = state_of(bus).connection.link

    async def enough():
        runs = [
            one.split()[1].decode() for one in await link.command("HVALS", "tracked:worker/jobs")
        ]
        return sum([await link.command("HEXISTS", f"once:{run}", "inbox") for run in runs]) == count

    await until(enough)


@pytest.mark.every_server
async def test_two_runs_that_wait_for_one_key_each_hear_their_own_message(bus, reading):
    @agent(durable=True, waits_for=[Reply])
    async def worker(job: Job, ctx: Context) -> Done:
        return Done(value=f"{job.name}: {(await ctx.wait_for(Reply, key='a')).text}")

    async def answers():
        found = sorted(one["value"] for one in await payloads(bus, "done"))
        return any(one.startswith("late") for one in found) and found

    async with hosting(bus, worker):
        await bus.publish(Job(name="early"))
        await listening(bus, 1)
        await bus.publish(Reply(text="one"))
        await bus.publish(Job(name="late"))
        await listening(bus, 2)
        await bus.publish(Reply(text="two"))
        reading.set()
        assert "late: two" in await until(answers)
    assert await answers() == ["early: one", "late: two"]


async def test_a_retry_does_not_hear_the_timeout_of_the_try_before(bus, link, reading):
    answer = asyncio.Event()

    @agent
    async def slow(note: Note) -> Reply:
        await answer.wait()
        return Reply(text="here")

    @agent(durable=True, backoff=0)
    async def worker(job: Job, ctx: Context) -> Done:
        if ctx.attempt == 1:
            await ctx.ask(Note(), timeout=1)
        asking = asyncio.create_task(ctx.ask(Note(), timeout="1h"))
        await asyncio.sleep(0)
        reading.set()
        try:
            return Done(value=(await asking).text)
        except ToolError as error:
            return Done(value=error.code)

    async with hosting(bus, slow, worker):
        await bus.publish(Job())
        await reading.wait()
        answer.set()
        assert await until(lambda: payloads(bus, "done")) == [{"value": "here"}]

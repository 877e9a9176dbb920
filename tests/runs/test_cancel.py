import asyncio

import pytest

from chalkbus import Context, Retry, ToolError, agent
from chalkbus.api.bus import state_of
from chalkbus.core.calls import Caller
from chalkbus.core.messages import new_trace_id
from chalkbus.runs import tasks
from chalkbus.testing import TestBus
from tests.runs.flows import Done, Job, Note, Reply, ended, pass_time, suspended
from tests.support.buses import hosting, letters, payloads, settled, tidied
from tests.support.leaks import lasting_keys
from tests.support.waiting import until


@pytest.mark.every_server
async def test_a_running_handler_is_interrupted_and_commits_nothing(bus, link):
    running, stopped = asyncio.Event(), asyncio.Event()

    @agent(publishes=[Note])
    async def worker(job: Job, ctx: Context) -> Done:
        ctx.publish(Note())
        ctx.board.set("touched", True)
        await ctx.once("step", int)
        running.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with hosting(bus, worker):
        id = await bus.submit(Job())
        await running.wait()
        await bus.cancel(id)
        assert (await bus.task(id)).status == "cancelled"
        await stopped.wait()
        await settled(bus)
    assert [one.payload async for one in bus.events(id)] == [{"status": "cancelled"}]
    assert (await payloads(bus, "notes"), await bus.board.list(), await letters(bus)) == (
        [],
        {},
        [],
    )
    pass_time(bus, 10 * 86400)
    await tidied(bus)
    assert not {"once", "flows", "cancelled", "cancel-version"} & await lasting_keys(link)


async def test_waiting_delayed_postponed_and_queued_descendants_never_run():
    ran = []

    @agent(durable=True, publishes=[Note, Reply], ordered=True)
    async def worker(job: Job, ctx: Context) -> Done:
        ctx.publish(Note(), delay="1h")
        ctx.publish(Reply())
        await ctx.sleep("1h")
        return Done(value=ctx.envelope.session)

    @agent
    async def helper(message: Note | Reply, ctx: Context) -> None:
        ran.append((ctx.envelope.session, type(message)))
        if ran.count(ran[-1]) == 1 and isinstance(message, Reply):
            raise Retry("1h")

    async with TestBus(worker, helper) as bus:
        ids = [await bus.submit(Job(), session=name) for name in ("waiting", "queued", "kept")]
        await bus.cancel(ids[1])
        await bus.cancel(ids[0])
        await bus.advance("3h")
        assert [(await bus.task(id)).status for id in ids] == ["cancelled", "cancelled", "done"]
        assert (await bus.published(Done), await bus.dead_letters()) == ([Done(value="kept")], [])
    assert [one for one in ran if one[0] != "kept"] == [("waiting", Reply)]


async def test_a_task_is_cancelled_alone_although_a_stranger_shares_its_trace(bus):
    @agent(durable=True, waits_for=[Reply])
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.wait_for(Reply, key=job.name)
        return Done()

    connection, trace_id = state_of(bus).connection, new_trace_id()
    async with hosting(bus, worker):
        a, b, c = [
            (await tasks.submit(connection, Job(name=name), Caller(), trace_id=trace_id)).id
            for name in "abc"
        ]
        await suspended(bus, "worker", 3)
        await bus.cancel(a)
        await bus.publish(Reply(name="b"))
        assert (await ended(bus, b)).status == "done"
        await bus.cancel(trace_id)
        await suspended(bus, "worker", 0)
    assert [(await bus.task(id)).status for id in (a, b, c)] == ["cancelled", "done", "cancelled"]


@pytest.mark.settings(retention=1)
async def test_a_cancel_is_remembered_until_its_queued_work_is_gone(bus):
    ran = []

    @agent
    async def worker(job: Job) -> Done:
        ran.append(job.name)
        return Done()

    async with hosting(bus, worker):
        pass
    await bus.cancel(await bus.submit(Job(name="cancelled")))
    pass_time(bus, 600)
    await tidied(bus)
    async with hosting(bus, worker):
        await bus.ask(Job(name="later"))
    assert ran == ["later"]


async def test_an_asker_hears_of_the_cancel_and_an_unknown_id_is_refused(bus):
    traces = []

    @agent
    async def worker(job: Job, ctx: Context) -> Done:
        traces.append(ctx.envelope.trace_id)
        await asyncio.Future()

    async with hosting(bus, worker):
        asking = asyncio.create_task(bus.ask(Job()))
        await bus.cancel((await until(lambda: traces))[0])
        with pytest.raises(ToolError, match="CANCELLED"):
            await asking
    with pytest.raises(ToolError, match="no task or trace has the id 'nope'"):
        await bus.cancel("nope")


async def test_a_retry_that_the_first_release_finishes_leaves_the_index_of_cancels(bus, link):
    @agent
    async def worker(job: Job) -> None:
        raise Retry(after=3600)

    name = f"worker/{Job.__topic__}"
    async with hosting(bus, worker):
        await bus.publish(Job())
        (entry,) = await until(lambda: link.command("ZRANGE", f"ready:{name}", 0, -1))
    await tidied(bus)
    assert {"tracked", "flows"} <= await lasting_keys(link)

    # A worker of the first release knows only these keys.
    await link.command("ZREM", f"ready:{name}", entry)
    await link.command("XACK", f"topic:{Job.__topic__}", "worker", entry)
    await tidied(bus)
    assert not {"tracked", "flows"} & await lasting_keys(link)

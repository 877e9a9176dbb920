"""What a cancel does to the calls and pipelines of its flow."""

import asyncio

import pytest

from chalkbus import Context, ToolError, agent, tool
from chalkbus.core.calls import Caller
from chalkbus.core.messages import new_trace_id
from chalkbus.tools.execution.waiting import set_aside
from chalkbus.tools.policy.approvals import decide, held_calls
from tests.patterns.flows import calls, flows, pipeline, step, writes
from tests.runs.flows import Done, Job
from tests.support.buses import hosting, letters, settled
from tests.support.waiting import until


def calling(name):
    @agent(durable=True, tools=[name])
    async def caller(job: Job, ctx: Context) -> Done:
        return Done(value=await ctx.call(name))

    return caller


async def held_refund(shop, link):
    """The task, and its held call. No connector or agent is left running."""
    shop.allow(approvals=[{"tool": "refund"}])
    async with (
        shop.running(shop.connector(*writes("refund"))),
        hosting(shop.bus, calling("refund")),
    ):
        id = await shop.bus.submit(Job())
        (held,) = await until(lambda: held_calls(link))
    return id, held


async def assert_closed(shop, link, call_id):
    assert not await held_calls(link)
    with pytest.raises(ToolError, match="was cancelled"):
        await decide(link, shop.access, call_id, "approved", by=Caller())


@pytest.mark.every_server
@pytest.mark.parametrize("connector_is_up", [True, False])
async def test_a_held_call_cannot_be_approved_and_never_runs(shop, upstream, link, connector_is_up):
    id, held = await held_refund(shop, link)
    if connector_is_up:
        await shop.serve(*writes("refund"))
    await shop.bus.cancel(id)
    await assert_closed(shop, link, held.id)
    if not connector_is_up:
        await shop.serve(*writes("refund"))
    assert (await shop.bus.call_result(held.id, wait=40)).error.code == "CANCELLED"
    await assert_closed(shop, link, held.id)
    assert (upstream.requests, await letters(shop.bus)) == ([], [])


async def test_an_approved_call_that_has_not_begun_never_runs(shop, upstream, link):
    id, held = await held_refund(shop, link)
    await decide(link, shop.access, held.id, "approved", by=Caller())
    await shop.bus.cancel(id)
    await shop.serve(*writes("refund"))
    assert (await shop.bus.call_result(held.id, wait=40)).error.code == "CANCELLED"
    assert (upstream.requests, await letters(shop.bus)) == ([], [])


async def test_a_call_that_is_cancelled_as_it_is_being_held_is_never_listed(
    shop, upstream, link, monkeypatch
):
    trace_id, listed = new_trace_id(), []

    async def cancel_and_set_aside(call, approval):
        await shop.bus.cancel(trace_id)
        await set_aside(call, approval)
        listed.append(await held_calls(link))

    monkeypatch.setattr("chalkbus.tools.execution.admission.set_aside", cancel_and_set_aside)
    shop.allow(approvals=[{"tool": "refund"}])
    await shop.serve(*writes("refund"))
    held = await shop.call("refund", trace_id=trace_id)
    assert (await shop.bus.call_result(held.call_id, wait=40)).error.code == "CANCELLED"
    assert (listed, upstream.requests) == ([[]], [])


async def test_a_cancel_leaves_the_held_call_of_another_task_in_its_trace(shop, link):
    shop.allow(approvals=[{"tool": "refund"}])
    await shop.serve(*writes("refund"))
    async with hosting(shop.bus, calling("refund")):
        id = await shop.bus.submit(Job())
        (held,) = await until(lambda: held_calls(link))
        other = await shop.call("refund", trace_id=held.trace_id)
        await shop.bus.cancel(id)
        assert [one.id for one in await held_calls(link)] == [other.call_id]


@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_pipeline_undoes_what_it_had_done(shop, upstream, link, monkeypatch, in_memory):
    if in_memory:  # the pipeline and its held step then wait on one call, in one process
        monkeypatch.setattr("chalkbus.runs.waiting.waits.Waits._is_idle", lambda _: False)
    shop.allow(approvals=[{"tool": "c"}])
    await shop.serve(*writes("a", "b", "c", "un_a", "un_b", "un_c"))
    await shop.host(flows(shop, pipeline(step("a"), step("b"), step("c"))))
    async with hosting(shop.bus, calling("flow")):
        id = await shop.bus.submit(Job())
        (held,) = await until(lambda: held_calls(link))
        await shop.bus.cancel(id)
        await assert_closed(shop, link, held.id)
        await until(lambda: "un_a" in calls(upstream))
        await settled(shop.bus)
    assert calls(upstream) == "a b un_b un_a"
    assert not await letters(shop.bus)


async def test_a_write_that_was_sent_ends_and_its_pipeline_then_undoes_it(shop, upstream):
    sent, answer, trace_id = asyncio.Event(), asyncio.Event(), new_trace_id()

    @tool(timeout=40)
    async def slow() -> int:
        sent.set()
        await answer.wait()
        return 1

    await shop.serve(slow, name="code")
    await shop.serve(*writes("un_slow"))
    await shop.host(flows(shop, pipeline(step("slow"))))
    running = asyncio.ensure_future(shop.call("flow", trace_id=trace_id))
    await sent.wait()
    await shop.bus.cancel(trace_id)
    answer.set()
    error = (await running).error
    assert (error.code, error.details["states"]) == ("CANCELLED", {"slow": "compensated"})
    assert await shop.code("un_slow", trace_id=trace_id) == "CANCELLED"
    assert calls(upstream) == "un_slow"

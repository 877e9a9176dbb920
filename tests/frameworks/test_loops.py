"""What every model loop in a handler promises: the three frameworks' and the assistant's."""

import asyncio
import json

import pytest

from chalkbus import Context, Reject, Retry, ToolError, agent
from chalkbus.api.bus import state_of
from chalkbus.assistant import Assistant
from chalkbus.core.calls import Caller
from chalkbus.store.dead_letters import dead
from chalkbus.testing import TestBus
from chalkbus.tools.policy.access import Access
from chalkbus.tools.policy.approvals import decide, held_calls
from tests.support.buses import hosting, letters
from tests.support.framework_agents import LOOPS, Answer, Question, outcome, run_loop
from tests.support.models import INPUT_TOKENS, OUTPUT_TOKENS, ScriptedModel
from tests.support.upstream import Reply
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ASK = Question(text="refund order 77")
LOOK = ("get_order", {"order_id": "77"})
REFUND = ("refund", {"order_id": "77", "amount": 20})
TOOLS = ["get_order", "refund"]
ROUTES = {"give_refund": {"tools": TOOLS}}
PER_CALL = INPUT_TOKENS + OUTPUT_TOKENS
APPROVAL = {"approvals": [{"tool": "refund"}]}


@pytest.fixture(autouse=True)
def suspended_only_when_idle(monkeypatch):
    """Or a framework's idle tasks could pass for work, and only delay the suspension."""
    monkeypatch.setattr("chalkbus.runs.waiting.waits._OTHER_WORK", 3600)


@pytest.fixture(params=[*LOOPS, "assistant"])
def loop(request, helpdesk, model):
    async def run(ctx, text=ASK.text):
        if request.param == "assistant":
            return (await Assistant.load(helpdesk.root).answer(ctx, text)).reply
        return await run_loop(request.param, ctx, model.url, text)

    return run


def answering(loop, **options):
    @agent(tools=TOOLS, backoff=0.01, **options)
    async def helper(question: Question, ctx: Context) -> Answer:
        return Answer(text=await loop(ctx))

    return helper


def paths(upstream):
    return [one.path for one in upstream.requests]


async def is_waiting(bus, task):
    return (await bus.task(task)).status == "waiting"


async def test_a_retry_repeats_only_the_model_call_that_failed(
    loop, helpdesk, bus, model, upstream
):
    upstream.on("/get_order", Reply(200, "paid"), Reply(200, "refunded"))
    model.call(*LOOK).call(*REFUND).respond(503, {}).say("It is refunded.")
    await helpdesk.open(model.config(), routes=ROUTES)

    async with hosting(bus, answering(loop)):
        end, text = await outcome(bus, await bus.submit(ASK))

    assert end["result"]["text"] == text == "It is refunded."
    assert model.requests[2:] == [model.requests[2]] * 2
    assert paths(upstream) == ["/get_order", "/refund"]


async def test_a_rate_limit_of_the_model_costs_no_attempt(loop, helpdesk, bus, model):
    model.respond(429, {}, {"Retry-After": "0"}).say("Hello.")
    await helpdesk.open(model.config(), routes=ROUTES)

    async with hosting(bus, answering(loop, max_attempts=1)):
        end, _ = await outcome(bus, await bus.submit(ASK))

    assert end.get("result") == {"text": "Hello."}


@pytest.mark.parametrize("durable", [False, True])
async def test_a_redrive_pays_for_nothing_again(loop, helpdesk, bus, model, upstream, durable):
    model.call(*REFUND).say("Refunded.")
    await helpdesk.open(model.config(), routes=ROUTES)
    replies = []

    async def failing_once(ctx):
        replies.append(await loop(ctx))
        if len(replies) == 1:
            raise Reject("after the loop")
        return replies[-1]

    async with hosting(bus, answering(failing_once, durable=durable)):
        await bus.publish(ASK)
        await until(lambda: letters(bus))
        link = state_of(bus).connection.link
        await dead.redrive(link, [one.id async for one in dead.scan(link)])
        await until(lambda: len(replies) == 2)

    assert (replies, len(model.requests), paths(upstream)) == (["Refunded."] * 2, 2, ["/refund"])


@pytest.mark.parametrize(("decision", "made"), [("approved", ["/refund"]), ("denied", [])])
async def test_a_durable_loop_frees_its_slot_and_carries_on_after_the_decision(
    loop, helpdesk, bus, model, upstream, decision, made
):
    model.say("One moment.", [LOOK, REFUND]).say("Hello.").say("It is decided.")
    await helpdesk.open(model.config(), routes=ROUTES, access=APPROVAL)
    link = state_of(bus).connection.link

    async with hosting(bus, answering(loop, durable=True, concurrency=1)):
        task = await bus.submit(ASK)
        (held,) = await until(lambda: held_calls(link))
        assert (await bus.ask(Question(text="hello"), reply=Answer)).text == "Hello."
        await until(lambda: is_waiting(bus, task))
        await decide(link, Access(), held.id, decision, by=Caller())
        end, text = await outcome(bus, task)

    assert end["result"] == {"text": "It is decided."}
    assert text.replace("\n", "") == "One moment.It is decided."
    assert (len(model.requests), paths(upstream)) == (3, ["/get_order", *made])
    assert ("DENIED" in model.results()[1]) == (decision == "denied")


async def test_two_equal_writes_are_both_made_and_neither_again(
    loop, helpdesk, bus, model, upstream
):
    model.call(*REFUND).call(*REFUND).say("Twice.")
    await helpdesk.open(model.config(), routes=ROUTES, access=APPROVAL)
    link = state_of(bus).connection.link

    async with hosting(bus, answering(loop, durable=True)):
        task = await bus.submit(ASK)
        for _ in range(2):
            (held,) = await until(lambda: held_calls(link))
            await until(lambda: is_waiting(bus, task))
            await decide(link, Access(), held.id, "approved", by=Caller())
        _, text = await outcome(bus, task)

    assert (text, len(model.requests), paths(upstream)) == ("Twice.", 3, ["/refund"] * 2)


async def test_a_loop_stops_before_the_model_call_for_which_no_tokens_are_left(
    loop, helpdesk, bus, model
):
    await helpdesk.open(model.call(*LOOK).call(*LOOK).say("Too late.").config(), routes=ROUTES)

    async def careful(ctx):
        try:
            return await loop(ctx)
        except ToolError as error:
            return f"{error.code} {error.details['spent']}"

    async with hosting(bus, answering(careful)):
        end, _ = await outcome(bus, await bus.submit(ASK, budget={"tokens": PER_CALL + 1}))

    assert (end["result"]["text"], len(model.requests)) == (f"BUDGET_EXCEEDED {2 * PER_CALL}", 2)


async def test_retries_do_not_get_past_an_empty_budget(loop, helpdesk, bus, model):
    await helpdesk.open(model.call(*LOOK).say("Too late.").config(), routes=ROUTES)

    async with hosting(bus, answering(loop, durable=True)):
        end, _ = await outcome(bus, await bus.submit(ASK, budget={"tokens": 1}))

    assert (end["status"], len(model.requests)) == ("failed", 1)
    assert "budget of 1 tokens" in str(end["error"])


@pytest.mark.parametrize("durable", [False, True])
async def test_a_replay_spends_nothing_and_is_not_stopped_by_an_empty_budget(
    loop, helpdesk, bus, model, durable
):
    model.call(*LOOK).respond(503, {}).say("Paid.")
    await helpdesk.open(model.config(), routes=ROUTES)
    replies = []

    async def again(ctx):
        replies.append(await loop(ctx))
        if len(replies) == 1:
            raise Retry(0.01)
        return replies[-1]

    async with hosting(bus, answering(again, durable=durable)):
        task = await bus.submit(ASK, budget={"tokens": 2 * PER_CALL})
        await outcome(bus, task)

    assert (replies, (await bus.task(task)).spent) == (["Paid."] * 2, {"tokens": 2 * PER_CALL})


async def test_a_cancel_interrupts_the_model_call(loop, helpdesk, bus, model):
    await helpdesk.open(model.hang().config(), routes=ROUTES)
    ended = asyncio.Event()

    async def watched(ctx):
        try:
            return await loop(ctx)
        finally:
            ended.set()

    async with hosting(bus, answering(watched)):
        task = await bus.submit(ASK)
        await until(lambda: model.requests)
        await bus.cancel(task)
        await until(ended.is_set, 10)

    assert ((await bus.task(task)).status, await letters(bus)) == ("cancelled", [])


async def test_loops_in_a_row_and_side_by_side_keep_their_own_replies(loop, helpdesk, bus, model):
    await helpdesk.open(model.say("A").say("B").say("C").say("D").config(), routes=ROUTES)
    tries = []

    async def several(ctx):
        first = [await loop(ctx, "same"), await loop(ctx, "same")]
        tries.append(first + await asyncio.gather(loop(ctx, "left"), loop(ctx, "right")))
        if len(tries) == 1:
            raise Retry(0.01)
        return ""

    async with hosting(bus, answering(several)):
        await bus.ask(ASK)

    assert (sorted(tries[0]), tries[1], len(model.requests)) == (list("ABCD"), tries[0], 4)


@pytest.mark.parametrize("framework", LOOPS)
async def test_stubs_are_offered_and_a_model_that_does_not_stream_emits_once(framework):
    def refund(order_id: str, amount: int) -> str:
        """Give money back."""
        return "done"

    async def loop(ctx):
        return await run_loop(framework, ctx, model.url, ASK.text, stream=False)

    with ScriptedModel() as model:
        model.call(*REFUND).say("It is refunded.")
        stubs = {"refund": refund, "get_order": "paid", "not_permitted": 1}
        async with TestBus(answering(loop), tools=stubs) as bus:
            events = [event async for event in bus.events(await bus.submit(ASK))]

    assert (sorted(model.offered_tools()), bus.calls, model.results()) == (
        TOOLS,
        [REFUND],
        ["done"],
    )
    assert "Give money back." in json.dumps(model.requests[0]["tools"])
    assert not model.requests[0].get("stream")
    assert [one.payload for one in events[:-1]] == [{"text": "It is refunded."}]

"""A turn that waits for an approval. tests/frameworks/test_loops.py has what all loops share."""

from chalkbus import Context, agent
from chalkbus.api.bus import state_of
from chalkbus.assistant import Assistant
from chalkbus.core.calls import Caller
from chalkbus.tools.policy.access import Access
from chalkbus.tools.policy.approvals import decide, held_calls
from tests.support.buses import hosting
from tests.support.framework_agents import Answer, Question, outcome
from tests.support.upstream import Reply
from tests.support.waiting import until

APPROVAL = {"approvals": [{"tool": "refund"}]}


def support(helpdesk):
    @agent(tools=["refund"], durable=True)
    async def support(question: Question, ctx: Context) -> Answer:
        turn = await Assistant.load(helpdesk.root).answer(ctx, question.text, session="s")
        return Answer(text=turn.reply)

    return support


async def held_task(bus, text):
    task = await bus.submit(Question(text=text))
    # A task is also "waiting" before it has begun.
    await until(lambda: held_calls(state_of(bus).connection.link))

    async def is_waiting():
        return (await bus.task(task)).status == "waiting"

    await until(is_waiting)
    return task


async def approve(bus):
    link = state_of(bus).connection.link
    (held,) = await until(lambda: held_calls(link))
    await decide(link, Access(), held.id, "approved", by=Caller())


async def test_a_turn_that_waited_joins_the_session_after_those_taken_meanwhile(
    helpdesk, bus, model
):
    model.call("refund", {"order_id": "77", "amount": 20})
    model.say("Not yet.").say("Refunded.").say("Welcome.")
    await helpdesk.open(model.config(), access=APPROVAL)

    async with hosting(bus, support(helpdesk)):
        task = await held_task(bus, "refund order 77")
        await bus.ask(Question(text="any news?"))
        await approve(bus)
        await outcome(bus, task)
        await bus.ask(Question(text="thanks"))

    said = [one["content"] for one in model.requests[-1]["messages"] if one["role"] != "tool"]
    assert said == ["any news?", "Not yet.", "refund order 77", None, "Refunded.", "thanks"]


async def test_with_no_model_the_reply_is_the_approved_calls_result(helpdesk, bus, upstream):
    upstream.on("/refund", Reply(200, "R-1"))
    await helpdesk.open(access=APPROVAL)

    async with hosting(bus, support(helpdesk)):
        task = await held_task(bus, "refund order_id=77 amount=20")
        await approve(bus)
        end, text = await outcome(bus, task)

    assert (end["result"]["text"], text, len(upstream.requests)) == ("R-1", "R-1", 1)

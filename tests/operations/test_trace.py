import asyncio

import pytest

from chalkbus import Context, Message, Reject, Retry, ToolError, agent, join
from chalkbus.agents.agent import definition_of
from chalkbus.api.bus import Published, publish_fields, state_of
from chalkbus.core.calls import Caller
from chalkbus.core.messages import new_id
from chalkbus.operations.trace import UnknownTrace, read_trace, read_traces
from chalkbus.store.dead_letters import dead
from chalkbus.store.delivery.leases import Lease, Reaper
from chalkbus.store.inspection import traces
from chalkbus.tools.policy.access import Access
from chalkbus.tools.policy.approvals import decide, held_calls
from chalkbus.worker.hosting.startup import subscribe_all
from tests.support.buses import hosting, letters, settled, subscription
from tests.support.upstream import DROP, Reply
from tests.support.waiting import until


class Order(Message, topic="order", key="sku"):
    sku: str = "a"
    amount: int = 1


class Invoice(Message, topic="invoice"):
    sku: str = "a"


@agent(backoff=0, max_attempts=2)
async def biller(order: Order) -> Invoice:
    return Invoice(sku=f"{order.sku} {1 / order.amount}")


@agent
async def mailer(invoice: Invoice) -> None:
    pass


async def outline(link, id, **options):
    found = await read_trace(link, id, **options)
    return [f"{'  ' * depth}{n.kind} {n.name} {n.state}" for depth, n in found.walk()]


async def nodes(link, id, kind):
    return [node for _, node in (await read_trace(link, id)).walk() if node.kind == kind]


async def reasons(link, id):
    return [(node.name, node.detail) for node in (await read_trace(link, id)).unfinished]


async def subscribe(link, *agents):
    await subscribe_all(link, [definition_of(one).declaration for one in agents])


@pytest.mark.every_server
async def test_a_flow_shows_where_it_waits_and_none_of_its_neighbours(bus, link):
    await subscribe(link, biller, mailer)
    async with hosting(bus, biller):
        _, sent, _ = await asyncio.gather(*(bus.publish(Order()) for _ in range(3)))
        await until(lambda: finished(bus, "biller", 3))
    assert await outline(link, sent.trace_id) == [
        "message order published",
        "  try biller done",
        "    message invoice published",
        "      try mailer waiting",
    ]
    assert await reasons(link, sent.trace_id) == [("mailer", "no live worker")]
    async with hosting(bus, mailer):
        await settled(bus)
    assert await reasons(link, sent.trace_id) == []
    assert await outline(link, sent.id) == await outline(link, sent.trace_id.upper())


async def finished(bus, name, count):
    return (await subscription(bus, name)).outcomes.get("done") == count


async def test_waiting_and_running_are_timed_apart(bus, link):
    @agent
    async def slow(order: Order) -> None:
        await asyncio.sleep(0.05)

    await subscribe(link, slow)
    sent = await bus.publish(Order())
    await asyncio.sleep(0.2)
    async with hosting(bus, slow):
        await settled(bus)
    (one,) = await nodes(link, sent.trace_id, "try")
    assert one.waited >= 0.19
    assert 0.05 <= one.ran < link.now() - one.time + 0.01


async def test_failures_the_dead_letter_and_its_redrive_stay_in_one_tree(bus, link):
    async with hosting(bus, biller):
        sent = await bus.publish(Order(amount=0))
        (letter,) = await until(lambda: letters(bus))
        assert (await outline(link, letter.summary.id))[-1] == "    dead_letter biller dead"
        fixed = {letter.summary.id: [b"payload", b'{"amount": 2}']}
        await dead.redrive(link, list(fixed), corrected=fixed)
        await settled(bus)
    assert await outline(link, sent.trace_id) == [
        "message order published",
        "  try biller failed",
        "  try biller dead",
        "    dead_letter biller redriven",
        "  try biller done",
        "    message invoice published",
    ]
    error = "ZeroDivisionError: division by zero"
    tries = [(one.attempt, one.detail) for one in await nodes(link, sent.trace_id, "try")]
    assert tries == [(1, error), (2, error), (1, "after a redrive")]
    assert (await nodes(link, sent.trace_id, "message"))[-1].detail == "no subscriber"


async def test_a_dead_letter_is_shown_after_all_else_has_been_trimmed(bus, link):
    async with hosting(bus, biller):
        sent, dropped = [await bus.publish(Order(amount=0)) for _ in range(2)]
        await settled(bus)
    await dead.drop(link, [o.id async for o in dead.scan(link) if o.trace_id == dropped.trace_id])
    await link.command("XTRIM", "topic:order", "MAXLEN", 0)
    assert (await outline(link, dropped.trace_id))[-1] == "    dead_letter biller dropped"
    assert (await read_trace(link, dropped.trace_id)).outcome == ["dropped"]
    await link.command("DEL", "spans")
    assert await outline(link, sent.trace_id) == [
        "message order published",
        "  try biller dead",
        "    dead_letter biller dead",
    ]
    with pytest.raises(UnknownTrace):
        await read_trace(link, dropped.trace_id)


async def test_each_kind_of_waiting_has_its_reason(bus, link):
    release = asyncio.Event()

    @agent(ordered=True, concurrency=2)
    async def picky(order: Order) -> None:
        if order.sku == "later":
            raise Retry(after="3h")
        await release.wait()

    async with hosting(bus, picky):
        skus = ("later", "later", "b", "c", "d")
        sent = [await bus.publish(Order(sku=sku)) for sku in skus]
        sent += [await bus.publish(Order(), delay="5h")]

        async def full():
            state = await subscription(bus, "picky")
            return (state.running, state.retrying) == (2, 1)

        await until(full)
        why = [(await reasons(link, one.trace_id))[0][1] for one in sent]
        release.set()
    assert why[0] == "next try in 3h"
    assert why[1] == "behind an earlier message with its key"
    assert [one for one in why[2:] if not one.startswith("on ")] == [
        "its workers are busy with earlier messages",
        "due in 5h",
    ]


async def test_a_worker_that_died_shows_as_silent_and_then_as_a_lost_try(bus, link):
    await subscribe(link, biller)
    sent = await bus.publish(Order())
    lease = Lease("biller", ["order"], 30, ())
    await lease.acquire(link)
    await lease.step(link, [], {}, 1, "")
    link.skew += 60_000
    ((_, why),) = await reasons(link, sent.trace_id)
    assert why.startswith("no live worker; ")
    assert why.endswith("took it and has gone silent")
    await Reaper(link, 30).reap()
    assert (await outline(link, sent.trace_id))[1:] == ["  try biller lost", "  try biller waiting"]


async def test_many_postponements_take_one_line(bus, link):
    runs = []

    @agent
    async def patient(order: Order) -> None:
        runs.append(order)
        if len(runs) <= 20:
            raise Retry(after=0)

    async with hosting(bus, patient):
        sent = await bus.publish(Order())
        await settled(bus)
    tries = await nodes(link, sent.trace_id, "try")
    assert [(one.state, one.detail) for one in tries] == [("postponed", "20 times"), ("done", "")]


async def test_calls_hang_from_the_try_that_made_them_without_secrets(bus, link, erp, upstream):
    upstream.on("/price", Reply(404), Reply(200, 5))

    @agent(tools=["price"], backoff=0)
    async def buyer(order: Order, ctx: Context) -> None:
        await ctx.call("price", {"api_token": "hunter2"})

    async with hosting(bus, erp), hosting(bus, buyer):
        sent = await bus.publish(Order())
        await settled(bus)
    assert (await outline(link, sent.trace_id))[1:] == [
        "  try buyer failed",
        "    call price failed",
        "  try buyer done",
        "    call price succeeded",
    ]
    failed, _ = await nodes(link, sent.trace_id, "call")
    assert failed.detail.startswith("UPSTREAM_ERROR: ")
    assert "api_token" in failed.payload
    assert "hunter2" not in repr(await read_trace(link, failed.id))


async def test_a_call_that_reached_no_connector_is_shown(bus, link, erp):
    @agent(tools=["price"])
    async def buyer(order: Order, ctx: Context) -> None:
        try:
            await ctx.call("price")
        except ToolError as error:
            raise Reject(error.code) from None

    async with hosting(bus, erp):
        pass
    async with hosting(bus, buyer):
        sent = await bus.publish(Order())
        await settled(bus)
    assert (await outline(link, sent.trace_id))[1:3] == [
        "  try buyer dead",
        "    call price failed",
    ]
    assert (await nodes(link, sent.trace_id, "call"))[0].detail.startswith("NO_WORKER: ")


async def test_a_held_call_waits_for_a_person_who_is_then_named(bus, link, erp):
    @agent(tools=["refund"])
    async def clerk(order: Order, ctx: Context) -> None:
        await ctx.call("refund")

    async with hosting(bus, erp), hosting(bus, clerk):
        sent = await bus.publish(Order())
        (held,) = await until(lambda: held_calls(link))

        async def says_why():  # once the connector has let go of it
            return (await reasons(link, sent.trace_id))[-1] == ("refund", "waits for approval")

        await until(says_why)
        await decide(link, Access(), held.id, "approved", by=Caller(), reason="looks right")
        await settled(bus)
    assert (await outline(link, sent.trace_id))[2:] == [
        "    call refund succeeded",
        "      approval refund requested",
        "      approval refund approved",
    ]
    decision = (await nodes(link, held.id, "approval"))[-1]
    assert (decision.sender, decision.detail) == ("operator", "looks right")


async def test_a_pipeline_shows_its_steps_and_waits_while_it_is_parked(bus, link, erp, upstream):
    upstream.on("/charge", DROP)
    async with hosting(bus, erp):
        with pytest.raises(ToolError) as caught:
            await bus.call("settle")
    assert await outline(link, caught.value.call_id) == [
        "call settle parked",
        "  call price succeeded",
        "  call charge failed",
    ]
    assert [name for name, _ in await reasons(link, caught.value.call_id)] == ["settle"]


async def test_a_join_that_lacks_a_part_names_it(bus, link):
    @join(on="sku", within="3h")
    async def matcher(order: Order, invoice: Invoice) -> None:
        pass

    async with hosting(bus, matcher):
        sent = await bus.publish(Order())
        await until(lambda: tried(link, sent.trace_id))
    assert await reasons(link, sent.trace_id) == [
        ("matcher", "the join lacks 'invoice' (invoice), and waits 3h more")
    ]


@pytest.mark.every_server
async def test_each_part_of_a_join_waits_with_it_and_then_leads_to_where_it_went_on(bus, link):
    class Stock(Message, topic="stock"):
        sku: str = "a"

    @join(on="sku", within="3h")
    async def matcher(order: Order, invoice: Invoice, stock: Stock) -> None:
        pass

    async with hosting(bus, matcher):
        early = [await bus.publish(Invoice()), await bus.publish(Stock())]
        for one in early:
            await until(lambda one=one: tried(link, one.trace_id))
        for one in early:
            assert "lacks 'order' (order), and" in (await reasons(link, one.trace_id))[0][1]
        last = await bus.publish(Order())
        await until(lambda: tried(link, last.trace_id, times=2))
    for one in early:
        found = await read_trace(link, one.trace_id)
        assert found.outcome == ["continued"]
        assert [node.id for node in found.find("join", "continued")] == [last.trace_id]
    assert (await read_trace(link, last.trace_id)).outcome == ["finished"]


async def test_an_id_finds_each_message_that_has_it_delayed_or_not(bus, link, project):
    sent = [await bus.publish(Order(), id="7"), await bus.publish(Invoice(), id="7", delay="1h")]
    found = await read_traces(link, "7")
    assert {(one.id, one.roots[0].state) for one in found} == {
        (sent[0].trace_id, "published"),
        (sent[1].trace_id, "delayed"),
    }
    assert {row["name"] for row in project.rows("trace", "7")} == {"order", "invoice"}


async def test_a_join_that_has_its_parts_waits_for_nothing(bus, link):
    @join(on="sku", within="3h")
    async def matcher(order: Order, invoice: Invoice) -> None:
        pass

    @agent
    async def invoicer(order: Order) -> Invoice:
        return Invoice()

    async with hosting(bus, matcher, invoicer):
        sent = await bus.publish(Order())
        await until(lambda: tried(link, sent.trace_id, times=4))
    assert await reasons(link, sent.trace_id) == []


async def tried(link, id, times=1):
    return sum(one.state == "done" for one in await nodes(link, id, "try")) >= times


async def test_a_trace_id_from_outside_is_found_by_its_traceparent(bus, link):
    receipt = Published(new_id(), "4bf92f3577b34da6a3ce929d0e0e4736")
    fields = [b"payload", b"{}", b"id", receipt.id, b"trace", receipt.trace_id]
    async with hosting(bus, biller):
        await publish_fields(
            state_of(bus).connection, "order", fields, receipt, unique=False, delay=0
        )
        await settled(bus)
    assert len(await outline(link, f"00-{receipt.trace_id}-00f067aa0ba902b7-01")) == 3


async def test_entries_written_by_hand_have_a_trace_whatever_they_hold(bus, link):
    async with hosting(bus, biller):
        await link.command("XADD", "topic:order", "*", "payload", b"\xff not json")
        (letter,) = await until(lambda: letters(bus))
    assert (await outline(link, letter.summary.trace_id))[1] == "  try biller dead"

    trace = "ab" * 16
    await link.command("SADD", "topics", "chalkbus.tools.x")
    for id, parent in (("a", "b"), ("b", "a"), ("c", "c")):
        fields = ("payload", "[1]", "trace", trace, "id", id, "parent", parent)
        await link.command("XADD", "topic:chalkbus.tools.x", "*", *fields)
    assert len(await outline(link, trace)) == 3


@pytest.mark.parametrize("id", ["", "f" * 32, "1-1", "订单", "a\udcffb", "x" * 10_000], ids=len)
async def test_an_unknown_id_is_said_to_be_unknown(bus, link, id):
    await bus.publish(Order())
    with pytest.raises(UnknownTrace, match="no trace, task, message, call or dead letter"):
        await read_trace(link, id)


async def test_a_bounded_search_follows_the_tries_and_admits_what_it_skipped(
    bus, link, monkeypatch
):
    monkeypatch.setattr(traces, "_SCAN_LIMIT", 200)
    await subscribe(link, biller, mailer)
    await asyncio.gather(*(bus.publish(Invoice()) for _ in range(450)))
    await asyncio.sleep(0.3)  # so that the backlog is not published at a moment of the flow
    async with hosting(bus, biller):
        sent = await bus.publish(Order())
        await until(lambda: finished(bus, "biller", 1))
    bounded, deep = [await read_trace(link, sent.trace_id, deep=deep) for deep in (False, True)]
    assert [one.name for one in bounded.unfinished] == ["mailer"]
    assert "only part of invoice" in bounded.notes[0]
    assert (len(deep.unfinished), deep.notes) == (1, [])


async def test_a_huge_flow_is_cut_short_and_says_so(bus, link, monkeypatch):
    monkeypatch.setattr(traces, "MAX_RECORDS", 100)

    @agent
    async def spread(order: Order) -> list[Invoice]:
        return [Invoice()] * 600

    async with hosting(bus, spread, mailer):
        sent = await bus.publish(Order())
        await settled(bus)
    found = await read_trace(link, sent.trace_id)
    assert "the flow is large" in found.notes[0]
    assert len(found.roots) == 1
    assert len(list(found.walk())) < 600


async def test_the_command_draws_the_tree_and_keeps_payloads_from_the_terminal(bus, link, project):
    @agent
    async def auditor(order: Order) -> None:
        raise Reject("[red]no\x1b[2J\nway")

    await subscribe(link, auditor, biller, mailer)
    async with hosting(bus, auditor, biller):
        sent = await bus.publish(Order(sku="茶"))
        (letter,) = await until(lambda: letters(bus))
        await until(lambda: finished(bus, "biller", 1))
    lines = project.run("trace", sent.trace_id).stdout.splitlines()
    assert [line.split("  waited")[0].split("  by ")[0] for line in lines[1:]] == [
        "order",
        "├─ auditor try 1  dead",
        f"│  └─ dead letter {letter.summary.id}  (rejected)",
        "└─ biller try 1  done",
        "   └─ invoice",
        "      └─ mailer try 1  waiting",
        "",
        "unfinished:",
        "  mailer is waiting: no live worker",
        "1 dead letter:",
        f"  auditor: chalkbus dlq show {letter.summary.id}",
    ]
    assert lines[1].endswith('{"sku":"茶","amount":1}')
    assert lines[2].endswith("([red]no\\u001b[2J way)")
    assert [row["depth"] for row in project.rows("trace", sent.id)] == [0, 1, 2, 1, 2, 3]

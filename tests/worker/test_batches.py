import asyncio

import pytest

from chalkbus import Context, Message, Reject, agent, gather, tool
from chalkbus.api.bus import state_of
from chalkbus.operations.dry_run import dry_run
from chalkbus.operations.trace import read_trace
from chalkbus.store.dead_letters import dead
from chalkbus.store.inspection import spans
from chalkbus.testing import TestBus
from tests.runs.flows import Done, Job, Note, ended, pass_time, suspended
from tests.support.buses import hosting, letters, payloads, settled, tidied
from tests.support.connector_files import upstream_fixture  # noqa: F401
from tests.support.leaks import TRANSIENT, lasting_keys
from tests.support.waiting import until
from tests.tools.conftest import shop  # noqa: F401


class Doc(Message, topic="docs", key="user"):
    n: int
    user: str = "a"


def numbers(docs):
    return [doc.n for doc in docs]


async def dead_letters(link):
    return [one async for one in dead.scan(link)]


async def publish(bus, count):
    return [await bus.publish(Doc(n=n)) for n in range(count)]


async def test_a_batch_runs_when_it_is_full_or_has_waited():
    seen = []

    @agent(batch=3, max_wait="1m")
    async def index(docs: list[Doc]) -> None:
        seen.append(numbers(docs))

    async with TestBus(index) as bus:
        await publish(bus, 4)
        await bus.advance("50s")
        assert seen == [[0, 1, 2]]
        await bus.advance("11s")
        assert seen == [[0, 1, 2], [3]]


async def test_what_is_left_over_from_a_batch_waits_too():
    class Go(Message, topic="go"):
        pass

    @agent
    async def burst(go: Go) -> list[Doc]:
        return [Doc(n=n) for n in range(5)]

    @agent(batch=2, max_wait="1m")
    async def index(docs: list[Doc]) -> Done:
        return Done(value=len(docs))

    async with TestBus(burst, index) as bus:
        await bus.publish(Go())
        assert [one.value for one in await bus.published(Done)] == [2, 2]


async def test_debounce_waits_for_a_quiet_key_or_max_wait():
    seen = []

    @agent(debounce="10s", max_wait="30s")
    def answer(docs: list[Doc], ctx: Context) -> None:
        seen.append((ctx.envelope.key, ctx.envelope.session, numbers(docs)))

    async with TestBus(answer) as bus:
        await bus.publish(Doc(n=9, user="b"))
        for n in range(5):
            await bus.publish(Doc(n=n), session=str(n))
            await bus.advance("8s")
        assert seen == [("b", None, [9]), ("a", "3", [0, 1, 2, 3])]
        await bus.advance("3s")
        assert seen[2:] == [("a", "4", [4])]


@pytest.mark.every_server
async def test_a_retry_has_the_same_members_and_journal(bus, link):
    tries, steps = [], []

    @agent(batch=10, backoff=0)
    async def index(docs: list[Doc], ctx: Context) -> list[Done]:
        await ctx.once("embed", lambda: steps.append(numbers(docs)))
        tries.append((numbers(docs), ctx.idempotency_key))
        if len(tries) == 1:
            await bus.publish(Doc(n=3))
            raise RuntimeError("once")
        return [Done(value=doc.n) for doc in docs]

    receipts = await publish(bus, 3)
    async with hosting(bus, index):
        await until(lambda: len(tries) == 3)
        await settled(bus)
    assert tries.count(tries[0]) == 2
    assert steps == [[0, 1, 2], [3]]
    assert sorted(one["value"] for one in await payloads(bus, "done")) == [0, 1, 2, 3]
    found, _ = await spans.of_trace(link, receipts[1].trace_id, "0-0", 10)
    assert [one.outcome for one in found] == ["failed", "done"]
    assert not await lasting_keys(link) & {*TRANSIENT, "once"}


@pytest.mark.parametrize("ordered", [False, True])
async def test_only_the_messages_at_fault_become_dead_letters(bus, link, ordered):
    @agent(batch=16, backoff=0, ordered=ordered)
    async def index(docs: list[Doc]) -> list[Done]:
        assert 5 not in numbers(docs)
        return [Done(value=doc.n) for doc in docs]

    await publish(bus, 12)
    await link.command("XADD", "topic:docs", "*", "payload", "{", "key", "a")
    await bus.publish(Doc(n=12))
    async with hosting(bus, index):
        await settled(bus)
    done = [one["value"] for one in await payloads(bus, "done")]
    assert (done if ordered else sorted(done)) == [n for n in range(13) if n != 5]
    assert sorted((one.reason, one.attempts) for one in await dead_letters(link)) == [
        ("failed", 3),
        ("invalid", 1),
    ]
    assert not await lasting_keys(link) & TRANSIENT


async def test_a_batch_that_has_written_dies_whole_and_is_redriven_whole(bus, link):
    keys, steps = [], []

    @agent(batch=8, durable=True, publishes=[Done])
    async def index(docs: list[Doc], ctx: Context) -> None:
        keys.append((ctx.idempotency_key, *numbers(docs)))
        await ctx.once("embed", lambda: steps.append(numbers(docs)))
        ctx.publish(Done(value=numbers(docs)))
        await ctx.sleep(0)
        if len(keys) == 1:
            raise Reject("after committing")

    await publish(bus, 3)
    async with hosting(bus, index):
        await settled(bus)
        ids = [one.id for one in await dead_letters(link)]
        assert len(ids) == 3
        refused = await dead.redrive(link, [ids[0], ids[1], ids[1]])
        assert list(refused) == ids[:2]
        assert "one of a batch of 3 that has written" in refused[ids[0]]
        assert not await dead.redrive(link, [ids[1], ids[0], ids[2]])
        await settled(bus)
    assert (len(keys), len(set(keys)), steps) == (2, 1, [[0, 1, 2]])
    assert await payloads(bus, "done") == [{"value": [0, 1, 2]}]
    assert not await lasting_keys(link) & {*TRANSIENT, "once"}


@pytest.mark.settings(retention=1)
async def test_a_waiting_batch_outlasts_its_topic_and_answers_each_asker(bus, link):
    @agent(batch=3, max_wait="1h", durable=True)
    async def index(docs: list[Doc], ctx: Context) -> list[Done]:
        await ctx.sleep("2d")
        return [Done(value=doc.n) for doc in docs]

    async with hosting(bus, index):
        ids = [await bus.submit(Doc(n=n)) for n in range(3)]
        await suspended(bus, "index", topic="docs")
        pass_time(bus, 86400)
        await tidied(bus)
        assert await link.command("XLEN", "topic:docs") == 0
        for id in ids:
            trace = await read_trace(link, id)
            assert [
                "in a batch of 3" in one.detail for _, one in trace.walk() if one.kind == "try"
            ] == [True]
    pass_time(bus, 86401)
    async with hosting(bus, index):
        assert [(await ended(bus, id)).result.value for id in ids] == [0, 1, 2]
    assert not await lasting_keys(link) & {*TRANSIENT, "flows"}


async def test_cancelling_the_last_message_lets_the_earlier_ones_go_on():
    @agent(debounce="1s", durable=True)
    async def answer(docs: list[Doc], ctx: Context) -> Done:
        await ctx.sleep("1h")
        return Done(value=numbers(docs))

    async with TestBus(answer) as bus:
        ids = [await bus.submit(Doc(n=n)) for n in range(4)]
        await bus.cancel(ids[0])
        await bus.advance("2s")
        await bus.cancel(ids[3])
        await bus.advance("2h")
        assert await bus.published(Done) == [Done(value=[1, 2])]
        assert [(await bus.task(id)).status for id in ids] == [
            "cancelled",
            "done",
            "done",
            "cancelled",
        ]


@pytest.mark.parametrize("later", [{}, {"name": "renamed", "was": "index"}])
async def test_what_was_gathered_survives_a_deploy_without_batches(bus, link, later):
    begun = asyncio.Event()

    @agent(batch=2, max_wait="1h", backoff=0.05, max_attempts=100)
    async def index(docs: list[Doc]) -> None:
        begun.set()
        raise RuntimeError("not yet")

    @agent(**{"name": "index"} | later)
    async def single(doc: Doc) -> Done:
        return Done(value=doc.n)

    await publish(bus, 3)
    async with hosting(bus, index):
        await begun.wait()
    async with hosting(bus, single):
        await until(lambda: link.command("EXISTS", "topic:done"))
        await settled(bus)
    assert sorted(one["value"] for one in await payloads(bus, "done")) == [0, 1, 2]
    assert not await lasting_keys(link) & TRANSIENT


async def test_messages_with_different_budgets_never_share_a_batch(bus):
    @agent(batch=8)
    async def index(docs: list[Doc], ctx: Context) -> Done:
        await ctx.spend(tokens=len(docs))
        return Done(value=numbers(docs))

    await publish(bus, 2)
    id = await bus.submit(Doc(n=2), budget={"tokens": 1})
    async with hosting(bus, index):
        task = await ended(bus, id)
    assert (task.result.value, task.spent) == ([2], {"tokens": 1})


@pytest.mark.parametrize("durable", [False, True])
async def test_a_board_conflict_repeats_no_step_and_no_commit_of_a_batch(bus, durable):
    steps, seen = [], []

    @agent(batch=5, durable=durable, publishes=[Done])
    async def index(docs: list[Doc], ctx: Context) -> None:
        await ctx.once("embed", lambda: steps.append(numbers(docs)))
        ctx.publish(Done())
        if durable:
            await ctx.sleep(0)
        seen.append(await ctx.board.get("count", 0))
        if len(seen) == 1:
            await bus.board.set("count", 10)
        ctx.board.set("count", seen[-1] + 1)

    await publish(bus, 3)
    async with hosting(bus, index):
        await settled(bus)
    assert (steps, seen, len(await payloads(bus, "done"))) == ([[0, 1, 2]], [0, 10], 1)


async def test_a_batch_that_has_written_is_cancelled_whole(bus, link, shop):  # noqa: F811
    refunds = []

    @tool(effect="write")
    async def refund() -> None:
        """Pay it back."""
        refunds.append(1)

    @agent(debounce=0.01, durable=True, tools=["refund"])
    async def answer(docs: list[Doc], ctx: Context) -> None:
        await ctx.call("refund")
        await ctx.sleep("1h")

    await shop.serve(refund)
    ids = [await bus.submit(Doc(n=n)) for n in range(3)]
    async with hosting(bus, answer):
        await until(lambda: refunds)
        await bus.cancel(ids[2])
        assert [(await ended(bus, id)).status for id in ids] == ["cancelled"] * 3
    assert refunds == [1]
    assert not await link.command("EXISTS", "dead", "copies:answer/docs", "tracked:answer/docs")


@pytest.mark.parametrize("options", [{"batch": 10}, {"debounce": "1s", "max_running_per_key": 1}])
async def test_an_ordered_batch_gathers_while_the_one_before_it_runs(options):
    seen = []

    @agent(ordered=True, durable=True, **options)
    async def index(docs: list[Doc], ctx: Context) -> None:
        await ctx.sleep("1h")
        seen.append(numbers(docs))

    async with TestBus(index) as bus:
        ids = []
        for n in range(5):
            ids.append(await bus.submit(Doc(n=n)))
            await bus.advance("1m")
        await bus.cancel(ids[2])
        await bus.advance("2h")
    assert seen == [[0], [1, 3, 4]]


async def test_a_cancelled_member_is_left_out_of_a_half_that_has_not_begun():
    seen = []

    @agent(batch=4, max_wait="1m", rate="1/min")
    async def index(docs: list[Doc]) -> None:
        if len(docs) == 4:
            raise Reject("too many")
        seen.extend(numbers(docs))

    async with TestBus(index) as bus:
        ids = [await bus.submit(Doc(n=n)) for n in range(4)]
        await bus.cancel(ids[2])
        await bus.advance("5m")
    assert sorted(seen) == [0, 1, 3]


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("one_each", [True, False])
async def test_a_batch_gives_each_sub_task_of_a_gather_its_own_result(jobs, one_each):
    def split(job: Job) -> list[Doc]:
        return [Doc(n=n) for n in range(3)]

    @agent(batch=10, max_wait="1s")
    async def embed(docs: list[Doc]) -> list[Note]:
        return [Note(text=str(doc.n)) for doc in (docs if one_each else docs[:1])]

    @gather(split, within="1m", max_running_per_key=1)
    async def merge(notes: list[Note | None]) -> Done:
        return Done(value=[note and note.text for note in notes])

    async with TestBus(embed, merge) as bus:
        for _ in range(jobs):
            await bus.publish(Job())
        await bus.advance("2m")
        expected = ["0", "1", "2"] if one_each else [None] * 3
        assert await bus.published(Done) == [Done(value=expected)] * jobs
        assert not await bus.dead_letters()


async def test_a_members_task_is_running_while_its_batch_is(bus):
    @agent(batch=2)
    async def index(docs: list[Doc]) -> Done:
        return Done(value=[(await bus.task(id)).status for id in ids])

    ids = [await bus.submit(Doc(n=n)) for n in range(2)]
    async with hosting(bus, index):
        assert (await ended(bus, ids[0])).result.value == ["running", "running"]


@pytest.mark.parametrize(("commits", "given"), [(False, [1]), (True, [0, 1, 2])])
async def test_debugging_a_letter_gives_the_handler_the_list_that_died(bus, commits, given):
    @agent(batch=5, durable=True, publishes=[Done])
    async def index(docs: list[Doc], ctx: Context) -> None:
        if commits:
            ctx.publish(Done())
            await ctx.sleep(0)
        raise Reject(str(numbers(docs)))

    await publish(bus, 3)
    async with hosting(bus, index):
        await settled(bus)
    (letter,) = [one for one in await letters(bus) if b'"n":1' in one.fields[b"payload"]]
    outcome = await dry_run(state_of(bus).connection, index, letter, [], live=False)
    assert outcome.error.reason == str(given)


async def test_the_test_bus_does_not_split_a_batch_that_has_written():
    @agent(batch=4, max_wait="1m", tools=["refund"])
    async def index(docs: list[Doc], ctx: Context) -> None:
        await ctx.call("refund", idempotency_key=ctx.idempotency_key)
        raise Reject("after writing")

    async with TestBus(index, tools={"refund": {}}) as bus:
        await publish(bus, 4)
        assert (len(bus.calls), len(await bus.dead_letters())) == (1, 4)


async def test_a_question_that_comes_back_through_a_batch_is_a_loop(bus):
    @agent(batch=2, max_wait="1m", publishes=[Job], max_attempts=1)
    async def index(docs: list[Doc], ctx: Context) -> Note:
        return await ctx.ask(Job())

    @agent(publishes=[Doc], max_attempts=1)
    async def plan(job: Job, ctx: Context) -> Done:
        return Done(value=await asyncio.gather(ctx.ask(Doc(n=1)), ctx.ask(Doc(n=2))))

    async with hosting(bus, index, plan):
        task = await ended(bus, await bus.submit(Job()))
    assert "agents ask each other: plan -> index -> plan" in task.error


async def test_a_key_keeps_its_order_through_a_deploy_without_batches(bus, link):
    seen = []

    @agent(batch=5, ordered=True, durable=True)
    async def index(docs: list[Doc], ctx: Context) -> None:
        await ctx.sleep("1h")

    @agent(name="index", ordered=True, durable=True)
    async def single(doc: Doc) -> None:
        seen.append(doc.n)

    async with hosting(bus, index):
        await bus.publish(Doc(n=0))
        await suspended(bus, "index", topic="docs")
        await bus.publish(Doc(n=1))
        await until(lambda: link.command("EXISTS", "queues:index/docs"))
    async with hosting(bus, single):
        await bus.publish(Doc(n=2))
        await until(lambda: link.command("LINDEX", "lane:index/docs|a", 2))
    pass_time(bus, 3601)
    async with hosting(bus, single):
        await until(lambda: len(seen) == 3)
    assert seen == [0, 1, 2]
    assert not await lasting_keys(link) & TRANSIENT

"""Limits on what goes in, and the trimming of what is finished."""

import asyncio

import pytest

from chalkbus import ChalkbusError, Context, Message, PublishRefused, Retry, agent
from chalkbus.api.bus import state_of
from chalkbus.store.dead_letters import dead
from chalkbus.store.delivery.effects import Effects
from chalkbus.store.inspection import status
from chalkbus.store.topics.trimming import trim
from tests.support.buses import hosting, letters, payloads, settled, subscription, tidied
from tests.support.leaks import lasting_keys
from tests.support.waiting import until

DAY = 86_400_000
every_server = pytest.mark.every_server


class Job(Message, topic="jobs"):
    n: int
    text: str = ""


class Done(Message, topic="done"):
    n: int
    text: str = ""


@agent
async def relay(job: Job) -> Done:
    return Done(n=job.n)


async def numbers(bus, topic="jobs"):
    return [one["n"] for one in await payloads(bus, topic)]


async def publish(bus, count):
    await asyncio.gather(*(bus.publish(Job(n=n)) for n in range(count)))


@every_server
async def test_publishing_twice_with_one_id_delivers_once(bus):
    first, second = await asyncio.gather(*(bus.publish(Job(n=n), id="订单 1") for n in (1, 2)))
    third = await bus.publish(Job(n=3), id="订单 1", delay=0.01)
    other_topic = await bus.publish(Done(n=4), id="订单 1")
    assert [one.duplicate for one in (first, second, third, other_topic)] == [0, 1, 1, 0]
    assert first.trace_id == second.trace_id == third.trace_id
    async with hosting(bus, relay):
        await settled(bus)
    assert await numbers(bus, "done") == [4, 1]


async def test_text_that_cannot_be_stored_fails_only_its_own_publish(bus):
    options = [{}, {"id": "\ud800"}, {"session": "\ud800"}, {}]
    sends = (bus.publish(Job(n=n), **given) for n, given in enumerate(options))
    await asyncio.gather(*sends, return_exceptions=True)
    assert await numbers(bus) == [0, 3]


@every_server
@pytest.mark.settings(max_backlog=5)
async def test_past_the_backlog_limit_outside_publishers_are_refused_and_agents_are_not(bus):
    @agent
    async def spread(job: Job) -> list[Done]:
        return [Done(n=job.n)] * 3

    await bus.publish(Job(n=0), delay=0.01)
    await publish(bus, 4)
    with pytest.raises(PublishRefused, match=r"'jobs' has 5 unfinished messages \(max_backlog\)"):
        await bus.publish(Job(n=9), id="later")
    async with hosting(bus, spread):
        await settled(bus)
    assert len(await numbers(bus, "done")) == 15
    assert not (await bus.publish(Job(n=9), id="later")).duplicate


@pytest.mark.settings(max_message_bytes=100)
async def test_the_size_limit_holds_for_publishers_outputs_and_entries_written_by_hand(bus, link):
    @agent(max_attempts=1)
    async def inflate(job: Job) -> Done:
        return Done(n=job.n, text=job.text * 2)

    with pytest.raises(PublishRefused, match="101 bytes, over the limit of 100"):
        await bus.publish(Job(n=1, text="价" * 28))
    await bus.publish(Job(n=2, text="x" * 83))
    await link.command("XADD", "topic:jobs", "*", "payload", '{"n": 3}'.ljust(101))
    async with hosting(bus, inflate):
        await settled(bus)
    found = {one.summary.reason: one.summary.error for one in await letters(bus)}
    assert found.keys() == {"failed", "invalid"}
    assert all("max_message_bytes" in error for error in found.values())
    assert await numbers(bus, "done") == []


@every_server
async def test_a_message_of_the_largest_size_arrives_whole(bus):
    @agent
    async def echo(job: Job) -> Done:
        return Done(n=job.n, text=job.text)

    text = "x" * (1024 * 1024 - len('{"n":1,"text":""}'))
    async with hosting(bus, echo):
        await bus.publish(Job(n=1, text=text))
        await settled(bus)
    assert await payloads(bus, "done") == [{"n": 1, "text": text}]


@every_server
async def test_age_trims_what_is_finished_and_never_what_is_unread(bus, link):
    await publish(bus, 3)
    async with hosting(bus, relay):
        await settled(bus)
    await bus.publish(Job(n=3))
    await tidied(bus)
    assert await numbers(bus) == [0, 1, 2, 3]
    assert await link.command("XLEN", "spans")

    link.skew = DAY + 60_000
    await tidied(bus)
    assert await numbers(bus) == [3]
    assert await link.command("XLEN", "spans") == 0
    # Nobody reads 'done', so with its last message the topic itself goes.
    state = await status.snapshot(link)
    assert [one.topic for one in state.topics] == ["jobs"]
    assert ("published", "done") not in state.counters


@pytest.mark.settings(max_finished=10)
async def test_one_postponed_message_does_not_keep_the_finished_ones_behind_it(bus, link):
    @agent(concurrency=100)
    async def picky(job: Job, ctx: Context) -> Done | None:
        if job.n in (0, 150) and not link.skew:
            raise Retry(after="1h")
        return Done(n=job.n) if link.skew else None

    await publish(bus, 300)
    async with hosting(bus, picky):
        await until(lambda: has_outcomes(bus, "picky", done=298, postponed=2))
    await tidied(bus)
    assert await numbers(bus) == [0, 150, *range(290, 300)]

    link.skew = 2 * DAY
    await tidied(bus)
    assert await numbers(bus) == [0, 150]
    async with hosting(bus, picky):
        await settled(bus)
    assert sorted(await numbers(bus, "done")) == [0, 150]


@every_server
@pytest.mark.settings(max_finished=10)
@pytest.mark.parametrize("count", [11, 400])
async def test_a_pass_that_has_dropped_all_it_can_lets_the_supervisor_rest(bus, link, count):
    @agent(concurrency=100)
    async def quick(job: Job) -> None: ...

    await publish(bus, count)
    async with hosting(bus, quick):
        await settled(bus)
    assert not await trim(link, state_of(bus).connection.settings)
    assert await numbers(bus) == [*range(count - 10, count)]


async def has_outcomes(bus, name, **outcomes):
    return (await subscription(bus, name)).outcomes == outcomes


@every_server
@pytest.mark.settings(max_finished=2, max_backlog=5)
async def test_a_topic_with_no_subscriber_keeps_as_much_as_a_backlog_may_hold(bus):
    @agent
    async def spread(job: Job) -> list[Done]:
        return [Done(n=n) for n in range(8)]

    async with hosting(bus, spread):
        await publish(bus, 1)
        await settled(bus)
    await tidied(bus)
    assert await numbers(bus, "done") == [3, 4, 5, 6, 7]


@every_server
async def test_the_sweep_spares_a_board_entry_that_expired_and_was_written_anew(bus, link):
    for key in ("set", "counted", "gone"):
        await bus.board.set(key, 1, ttl=0.001)

    async def expired():
        return await bus.board.get("gone") is None

    await until(expired)
    await bus.board.set("set", 2)
    await bus.board.incr("counted", 3)
    link.skew = 1000
    await tidied(bus)
    assert [await bus.board.get(key) for key in ("set", "counted")] == [2, 3]
    assert await link.command("ZCARD", "board-index") == 2
    assert "board-expiry" not in await lasting_keys(link)


async def test_one_broken_topic_does_not_stop_the_trimming_of_others(bus, link):
    await bus.publish(Done(n=1), delay=0.001)
    await link.command("SET", "topic:done", "not a stream")
    await publish(bus, 1)
    link.skew = 2 * DAY
    with pytest.raises(ChalkbusError, match="WRONGTYPE"):
        await tidied(bus)
    assert await numbers(bus) == []


async def test_more_dead_letters_than_one_script_takes_are_all_redriven(bus, link):
    batch = Effects()
    for _ in range(230):
        batch.publish("jobs", ["payload", "broken"])
    await state_of(bus).connection.apply(batch)
    async with hosting(bus, relay):
        await settled(bus)
        ids = [one.id async for one in dead.scan(link)]
        problems = await dead.redrive(
            link, [*ids, "1-1"], corrected=dict.fromkeys(ids, (b"payload", b'{"n": 1}'))
        )
        await settled(bus)
    assert (list(problems), await letters(bus)) == (["1-1"], [])
    assert await numbers(bus, "done") == [1] * 230

import asyncio
from contextlib import suppress
from datetime import UTC, timedelta

import pytest

from chalkbus import ConfigError, Context, Retry, SyncContext, agent
from chalkbus.agents import handlers
from chalkbus.runs.waiting import mail
from chalkbus.store.dead_letters import dead
from chalkbus.testing import TestBus
from tests.runs.flows import Done, Job, Note, Reply, ended, pass_time, suspended
from tests.support.buses import hosting, letters, payloads, tidied
from tests.support.leaks import lasting_keys
from tests.support.waiting import until


async def test_a_sleep_holds_no_slot_and_commits_what_came_before_it_once():
    paid = []

    @agent(durable=True, concurrency=1, publishes=[Note], timeout=5)
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.once("think", paid.append, job.name)
        began = await ctx.now()
        ctx.publish(Note(text=job.name))
        ctx.board.incr("begun")
        await ctx.sleep("30d")
        await ctx.sleep("1h")
        assert began.tzinfo is UTC
        return Done(value=(await ctx.now() - began) // timedelta(hours=1))

    async with TestBus(worker) as bus:
        for name in "abc":
            await bus.publish(Job(name=name))
        assert [one.text for one in await bus.published(Note)] == ["a", "b", "c"]
        await bus.advance("30d")
        assert await bus.published(Done) == []
        await bus.advance("1h")
        assert [one.value for one in await bus.published(Done)] == [721] * 3
        assert (paid, len(await bus.published(Note))) == (["a", "b", "c"], 3)
        assert await bus.board.get("begun") == 3


def listener(**options):
    @agent(durable=True, waits_for=[Reply], **options)
    async def worker(job: Job, ctx: Context) -> Done:
        heard = [await ctx.wait_for(Reply, key=job.name, timeout="3d") for _ in range(2)]
        return Done(value=[one and one.text for one in heard])

    return worker


async def test_each_run_takes_the_messages_since_its_own_in_order_or_none_at_the_timeout():
    async with TestBus(listener()) as bus:
        await bus.publish(Reply(text="too early"))
        await bus.publish(Job())
        await bus.publish(Reply(name="b", text="another key"))
        await bus.publish(Reply(text="one"))
        await bus.publish(Job())
        await bus.publish(Reply(text="two"))
        await bus.advance("3d")
        assert [one.value for one in await bus.published(Done)] == [["one", "two"], ["two", None]]


@pytest.mark.every_server
@pytest.mark.settings(retention=1)
async def test_a_message_that_comes_before_the_wait_outlasts_trimming(bus, link):
    @agent(durable=True, waits_for=[Reply])
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.sleep("1d")
        return Done(value=(await ctx.wait_for(Reply, key="a", timeout=0)).text)

    async with hosting(bus, worker):
        id = await bus.submit(Job())
        await suspended(bus, "worker")
        await bus.publish(Reply(text="early"))
        await until(lambda: link.command("EXISTS", "mail:worker"))
    pass_time(bus, 2 * 86400)
    await tidied(bus)
    assert await payloads(bus, "jobs") == await payloads(bus, "replies") == []
    assert (await bus.task(id)).status == "waiting"
    async with hosting(bus, worker):
        assert (await ended(bus, id)).result.value == "early"
    await tidied(bus)
    assert not {"once", "copies", "flows", "mail", "pins", "waiters"} & await lasting_keys(link)


async def test_a_message_that_came_in_time_counts_although_no_worker_ran(bus):
    worker = listener()
    async with hosting(bus, worker):
        id = await bus.submit(Job())
        await suspended(bus, "worker")
    await bus.publish(Reply(text="in time"))
    await bus.publish(Reply(text="too"))
    pass_time(bus, 4 * 86400)
    async with hosting(bus, worker):
        assert (await ended(bus, id)).result.value == ["in time", "too"]


async def test_a_redriven_run_still_has_its_steps_and_its_messages(bus, link):
    broken, paid = [True], []

    @agent(durable=True, waits_for=[Reply], max_attempts=1, publishes=[Note])
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.once("think", paid.append, 1)
        ctx.publish(Note())
        first = await ctx.wait_for(Reply, key="a")
        assert not broken
        return Done(value=[first.text, (await ctx.wait_for(Reply, key="a")).text])

    async with hosting(bus, worker):
        await bus.publish(Job())
        await bus.publish(Reply(text="one"))
        (letter,) = await until(lambda: letters(bus))
        await bus.publish(Reply(text="two"))
        broken.clear()
        await dead.redrive(link, [letter.summary.id])
        assert await until(lambda: payloads(bus, "done")) == [{"value": ["one", "two"]}]
    assert (paid, len(await payloads(bus, "notes"))) == ([1], 1)


@pytest.mark.parametrize("style", ["gather", "group"])
async def test_a_run_is_suspended_once_every_branch_waits_and_its_steps_have_finished(style):
    paid = []

    async def slow():
        paid.append("began")
        for _ in range(500):
            await asyncio.sleep(0)
        return "slow"

    @agent(durable=True, waits_for=[Reply])
    async def worker(job: Job, ctx: Context) -> Done:
        async def think():
            thought = await ctx.once("think", slow)
            await ctx.sleep("1h")
            return thought

        async def hear():
            with suppress(Exception):
                return (await ctx.wait_for(Reply, key="a")).text

        if style == "gather":
            return Done(value=await asyncio.gather(hear(), think()))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(hear()), group.create_task(think())]
        return Done(value=[task.result() for task in tasks])

    async with TestBus(worker) as bus:
        await bus.publish(Job())
        await bus.advance("2h")
        await bus.publish(Reply(text="hi"))
        assert (await bus.published(Done), paid) == ([Done(value=["hi", "slow"])], ["began"])


@pytest.mark.parametrize("options", [{}, {"max_running": 1}, {"max_running_per_key": 2}])
@pytest.mark.parametrize("timeout", ["1d", "1m"])
async def test_a_type_that_also_starts_runs_is_heard_in_order(monkeypatch, options, timeout):
    async def fail_once(run, message):
        if message.text == "two" and run.attempt == 1:
            raise OSError("as if its worker had died before it filed this one")
        await mail.file_mail(run, message)

    monkeypatch.setattr(handlers, "file_mail", fail_once)

    @agent(durable=True, waits_for=[Reply], backoff="5m", **options)
    async def worker(first: Reply, ctx: Context) -> Done:
        heard = [await ctx.wait_for(Reply, key="a", timeout=timeout) for _ in range(2)]
        return Done(value=" ".join(one.text for one in (first, *heard) if one))

    async with TestBus(worker) as bus:
        for text in ("one", "two", "three"):
            await bus.publish(Reply(text=text))
        await bus.advance("3d")
        heard = sorted(one.value for one in await bus.published(Done))
        assert heard == ["one two three", "three", "two three"]


async def test_a_redriven_run_that_waits_does_not_hold_up_what_it_waits_for(bus, link):
    mended = []

    @agent(durable=True, waits_for=[Reply], max_attempts=1)
    async def worker(first: Reply, ctx: Context) -> Done | None:
        if first.text != "one":
            return None
        await ctx.once("check", mended.pop)
        return Done(value=(await ctx.wait_for(Reply, key="a")).text)

    async with hosting(bus, worker):
        await bus.publish(Reply(text="one"))
        (letter,) = await until(lambda: letters(bus))
        mended.append(True)
        await dead.redrive(link, [letter.summary.id])
        await bus.publish(Reply(text="two"))
        assert await until(lambda: payloads(bus, "done")) == [{"value": "two"}]


async def test_a_race_is_decided_alike_on_every_replay():
    @agent(durable=True, waits_for=[Reply])
    async def worker(job: Job, ctx: Context) -> Done:
        timer = asyncio.create_task(ctx.sleep("1h"))
        reply = asyncio.create_task(ctx.wait_for(Reply, key="a"))
        done, _ = await asyncio.wait([timer, reply], return_when=asyncio.FIRST_COMPLETED)
        timer.cancel(), reply.cancel()
        await ctx.sleep("1d")
        return Done(value=[timer in done, reply in done])

    async with TestBus(worker) as bus:
        await bus.publish(Job())
        await bus.publish(Reply())
        await bus.advance("2d")
        assert await bus.published(Done) == [Done(value=[False, True])]


async def test_a_plain_def_handler_waits_too():
    @agent(durable=True, waits_for=[Reply])
    def worker(job: Job, ctx: SyncContext) -> Done:
        began = ctx.now()
        with suppress(Exception):
            ctx.sleep("1d")
        return Done(value=[ctx.wait_for(Reply, key="a").text, (ctx.now() - began).days])

    async with TestBus(worker) as bus:
        await bus.publish(Job())
        await bus.advance("1d")
        await bus.publish(Reply(text="hi"))
        assert await bus.published(Done) == [Done(value=["hi", 1])]


async def test_a_waiting_run_keeps_its_keys_turn():
    @agent(durable=True, ordered=True)
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.sleep("1h")
        return Done(value=job.name)

    async with TestBus(worker) as bus:
        for name in "aab":
            await bus.publish(Job(name=name))
        await bus.advance("90m")
        assert sorted(one.value for one in await bus.published(Done)) == ["a", "b"]
        await bus.advance("1h")
        assert len(await bus.published(Done)) == 3


async def test_a_replay_sees_the_board_as_it_was_and_no_update_is_lost():
    @agent(durable=True)
    async def worker(job: Job, ctx: Context) -> Done:
        first = await ctx.board.get("mode")
        await ctx.sleep("1h")
        ctx.board.set("names", [*await ctx.board.get("names", []), job.name])
        await ctx.sleep("1h")
        return Done(value=first)

    async with TestBus(worker) as bus:
        await bus.board.set("mode", "old")
        await asyncio.gather(*(bus.publish(Job(name=name)) for name in "abc"))
        await bus.board.set("mode", "new")
        await bus.advance("3h")
        assert await bus.published(Done) == [Done(value="old")] * 3
        assert sorted(await bus.board.get("names")) == ["a", "b", "c"]


async def test_max_retry_age_counts_from_the_end_of_the_last_wait():
    tries = []

    @agent(durable=True)
    async def worker(job: Job, ctx: Context) -> Done:
        await ctx.sleep("60d")
        tries.append(1)
        if len(tries) < 2:
            raise Retry("1h")
        return Done()

    async with TestBus(worker) as bus:
        await bus.publish(Job())
        await bus.advance("61d")
        assert (await bus.published(Done), await bus.dead_letters()) == ([Done()], [])


async def test_an_agent_may_both_handle_a_type_and_wait_for_it():
    @agent(durable=True, waits_for=[Reply])
    async def worker(reply: Reply, ctx: Context) -> Done:
        following = await ctx.wait_for(Reply, key=reply.name, timeout="1h")
        return Done(value=[reply.text, following and following.text])

    async with TestBus(worker) as bus:
        await bus.publish(Reply(text="1"))
        await bus.publish(Reply(text="2"))
        await bus.advance("1h")
        assert [one.value for one in await bus.published(Done)] == [["1", "2"], ["2", None]]


@pytest.mark.parametrize(
    ("options", "wait", "problem"),
    [
        ({}, lambda ctx: ctx.sleep(1), "ctx.sleep, which needs durable=True"),
        ({"durable": True}, lambda ctx: ctx.wait_for(Reply, key=1), "add it to waits_for="),
        ({"durable": True, "waits_for": [Reply]}, lambda ctx: ctx.wait_for(Reply), "name as key="),
    ],
)
async def test_a_wait_that_cannot_work_says_why(options, wait, problem):
    @agent(max_attempts=1, **options)
    async def worker(job: Job, ctx: Context) -> None:
        await wait(ctx)

    async with TestBus(worker) as bus:
        await bus.publish(Job())
        assert problem in (await bus.dead_letters())[0].error


@pytest.mark.parametrize(
    ("options", "problem"),
    [({}, "needs durable=True"), ({"durable": True, "ordered": True}, "both reads and waits for")],
)
def test_a_wrong_waits_for_is_refused_at_once(options, problem):
    async def worker(job: Job) -> None: ...

    with pytest.raises(ConfigError, match=problem):
        agent(worker, waits_for=[Job], **options)


@pytest.mark.parametrize("how", ["timeout", "wait_for", "neither"])
async def test_a_timeout_of_asyncio_around_a_wait_is_warned_of(how, capsys):
    @agent(durable=True)
    async def worker(job: Job, ctx: Context) -> None:
        async with asyncio.timeout(60 if how == "timeout" else None):
            await asyncio.wait_for(ctx.sleep("1h"), 60 if how == "wait_for" else None)

    async with TestBus(worker) as bus:
        await bus.publish(Job())
    assert ("pass timeout= to the wait" in capsys.readouterr().err) == (how != "neither")

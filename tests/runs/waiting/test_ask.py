import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chalkbus import Context, Message, Reject, SyncBus, SyncContext, ToolError, agent
from chalkbus.agents.agent import definition_of
from chalkbus.api.bus import state_of
from chalkbus.board.board import BusBoard, Scope
from chalkbus.runs.waiting.deadlock import DeadlockGuard
from chalkbus.worker.hosting.startup import subscribe_all
from tests.support.buses import hosting, letters, payloads, settled
from tests.support.waiting import until, wait_until


class Question(Message, topic="question"):
    n: int


class Twice(Message, topic="twice"):
    n: int


class Ping(Message, topic="ping"):
    ask_back: bool = True


class Pong(Message, topic="pong"):
    ask_back: bool = True


@agent
async def doubler(question: Question) -> Twice:
    if question.n == 13:
        raise Reject("unlucky")
    return Twice(n=2 * question.n)


async def error_of(job):
    with pytest.raises(ToolError) as caught:
        await job
    return caught.value


async def test_a_thousand_requests_all_return_and_the_dead_lettered_one_is_an_error(bus):
    async with hosting(bus, doubler):
        asks = (bus.ask(Question(n=n)) for n in range(1000))
        answers = await asyncio.gather(*asks, return_exceptions=True)
    error = answers.pop(13)
    assert answers == [Twice(n=2 * n) for n in range(1000) if n != 13]
    assert (error.code, error.message) == ("HANDLER_ERROR", "doubler could not answer: unlucky")
    assert error.details["dead_letter"] == (await letters(bus))[0].summary.id


@pytest.mark.every_server
async def test_an_answer_has_the_shape_that_the_agent_returned(bus):
    class Empty(Message, topic="empty"):
        def __len__(self):
            return 0

    @agent
    async def shapes(question: Question) -> list[Twice] | Empty | None:
        return [None, [], [Twice(n=1), Twice(n=2)], Empty()][question.n]

    async with hosting(bus, shapes):
        answers = [await bus.ask(Question(n=n)) for n in range(4)]
        wrong = await error_of(bus.ask(Question(n=3), reply=Twice))
    assert answers == [None, [], [Twice(n=1), Twice(n=2)], Empty()]
    assert "answer is no Twice: n: Field required" in wrong.message


async def test_with_nobody_to_answer_the_error_comes_at_once_and_nothing_is_published(bus, link):
    @agent
    async def listener(question: Question) -> None: ...

    async with hosting(bus, listener):
        assert "nobody answers 'question'" in (await error_of(bus.ask(Question(n=1)))).message
        await subscribe_all(link, [definition_of(doubler).declaration])
        absent = await error_of(bus.ask(Question(n=1)))
        misspelt = await error_of(bus.ask(Question(n=1), to="dubler"))
    assert (absent.code, absent.retryable) == ("NO_WORKER", True)
    assert "doubler, which is not running" in absent.message
    assert "no agent named dubler" in misspelt.message
    assert await payloads(bus, "question") == []


async def test_to_picks_one_of_two_agents(bus):
    @agent
    async def negator(question: Question) -> Twice:
        return Twice(n=-question.n)

    async with hosting(bus, doubler, negator):
        answers = [await bus.ask(Question(n=2), to=name) for name in ("doubler", "negator")]
    assert answers == [Twice(n=4), Twice(n=-2)]


async def test_a_question_whose_asker_has_gone_is_not_run(bus):
    release, ran = asyncio.Event(), []

    @agent(concurrency=1)
    async def slow(question: Question) -> Twice:
        ran.append(question.n)
        await release.wait()
        return Twice(n=0)

    async with hosting(bus, slow):
        await bus.publish(Question(n=1))
        error = await error_of(bus.ask(Question(n=2), timeout="50ms"))
        state_of(bus).connection.link.skew += 1000
        release.set()
        await settled(bus)
    assert (error.code, ran) == ("TIMEOUT", [1])
    assert [one.summary.reason for one in await letters(bus)] == ["expired"]


async def test_a_retry_reuses_the_answer_and_the_question_is_in_the_askers_trace(bus):
    traces = []

    @agent
    async def oracle(question: Question, ctx: Context) -> Twice:
        traces.append(ctx.envelope.trace_id)
        return Twice(n=len(traces))

    @agent(backoff=0)
    def asker(ping: Ping, ctx: SyncContext) -> Twice:
        first, second = ctx.ask(Question(n=1)), ctx.ask(Question(n=1))
        if ctx.attempt == 1:
            raise ValueError
        return Twice(n=10 * first.n + second.n)

    async with hosting(bus, oracle, asker):
        ping = await bus.publish(Ping())
        await settled(bus)
    assert (await payloads(bus, "twice"))[-1] == {"n": 12}
    assert traces == [ping.trace_id] * 2


def askers(concurrency, errors, barrier=None, **limits):
    async def relay(ctx, message, question):
        if message.ask_back:
            if barrier:
                await barrier.wait()
            try:
                await ctx.ask(question(ask_back=not barrier), timeout="1h")
            except ToolError as error:
                errors.append(error)
        return Twice(n=0)

    @agent(concurrency=concurrency, **limits)
    async def left(ping: Ping, ctx: Context) -> Twice:
        return await relay(ctx, ping, Pong)

    @agent(concurrency=concurrency, **limits)
    async def right(pong: Pong, ctx: Context) -> Twice:
        return await relay(ctx, pong, Ping)

    return left, right


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_question_that_comes_full_circle_fails_clearly(bus, concurrency):
    async with hosting(bus, *askers(concurrency, errors := [])):
        await bus.publish(Ping())
        await settled(bus)
    assert "agents ask each other" in errors[0].message


async def test_a_circle_is_found_though_the_first_asker_leaves_its_note_last(bus, monkeypatch):
    looked, judge, write = asyncio.Event(), DeadlockGuard._stuck, BusBoard.set

    async def judging(*args):
        verdict = await judge(*args)
        looked.set()
        return verdict

    async def writing(board, key, note, **options):
        if note["for"] == ["right"]:
            await looked.wait()
        await write(board, key, note, **options)

    monkeypatch.setattr(DeadlockGuard, "_stuck", judging)
    monkeypatch.setattr(BusBoard, "set", writing)
    async with hosting(bus, *askers(1, errors := [])):
        await bus.publish(Ping())
        await settled(bus)
    assert errors[0].code == "DEADLOCK"


@pytest.mark.every_server
@pytest.mark.parametrize(("slots", "limits"), [(1, {}), (16, {"max_running": 1})])
async def test_two_busy_agents_that_ask_each_other_at_once_do_not_hang(bus, slots, limits):
    async with hosting(bus, *askers(slots, errors := [], asyncio.Barrier(2), **limits)):
        await asyncio.gather(bus.publish(Ping()), bus.publish(Pong()))
        await settled(bus)
    assert errors[0].code == "DEADLOCK"
    assert "every handler of left and right waits" in errors[0].message


async def test_waiting_behind_a_busy_agent_is_no_deadlock(bus, monkeypatch):
    verdicts, judge = [], DeadlockGuard._stuck

    async def recording(*args):
        verdicts.append(await judge(*args))
        return verdicts[-1]

    monkeypatch.setattr(DeadlockGuard, "_stuck", recording)
    release, notes = (
        asyncio.Event(),
        BusBoard(state_of(bus).connection, Scope.of("asking", "asker")),
    )

    @agent(concurrency=1)
    async def slow(question: Question) -> Twice:
        await release.wait()
        return Twice(n=1)

    @agent(concurrency=2, max_attempts=1)
    async def asker(ping: Ping, ctx: Context) -> None:
        await ctx.ask(Question(n=1))

    async with hosting(bus, slow, asker):
        await asyncio.gather(bus.publish(Ping()), bus.publish(Ping()))
        await until(lambda: verdicts)
        release.set()
        await settled(bus)
    assert (await letters(bus), await notes.list()) == ([], {})


@pytest.mark.every_server
async def test_a_task_goes_from_waiting_to_running_to_done_or_failed(bus):
    started, release = asyncio.Event(), asyncio.Event()

    @agent
    async def slow(question: Question) -> Twice:
        started.set()
        await release.wait()
        return await doubler(question)

    good = await bus.submit(Question(n=2))
    assert (await bus.task(good)).status == "waiting"
    async with hosting(bus, slow):
        await started.wait()
        assert (await bus.task(good)).status == "running"
        bad = await bus.submit(Question(n=13))
        release.set()
        await settled(bus)
    done, failed = await bus.task(good), await bus.task(bad)
    assert (done.status, done.result) == ("done", Twice(n=4))
    assert (failed.status, failed.error) == ("failed", "slow could not answer: unlucky")
    assert await bus.task("unknown") is None


def test_the_blocking_bus_serves_several_threads(url, namespace, tmp_path):
    @agent
    def counter(question: Question, ctx: SyncContext) -> Twice:
        ctx.board.incr("asked")
        ctx.board.agent.set(str(question.n), ctx.board.get("factor"))
        return Twice(n=question.n * ctx.board.agent.list(str(question.n))[str(question.n)])

    stop = threading.Event()
    with (
        SyncBus.connect(url, namespace=namespace, project=tmp_path) as bus,
        ThreadPoolExecutor(5) as threads,
    ):
        with pytest.raises(ToolError, match="nobody answers"):
            bus.ask(Question(n=1))
        bus.board.set("factor", 3)
        task = bus.submit(Question(n=5))
        running = threads.submit(bus.run, counter, stop=stop)
        try:
            wait_until(lambda: bus.task(task).result == Twice(n=15))
            answers = list(threads.map(lambda n: bus.ask(Question(n=n)).n, range(20)))
        finally:
            stop.set()
        running.result()
        assert answers == [3 * n for n in range(20)]
        assert bus.board.list() == {"asked": 21, "factor": 3}

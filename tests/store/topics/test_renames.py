"""`was=`: an agent takes over all that it had under its old name."""

import asyncio
from collections import Counter

import pytest

from chalkbus import (
    BoardChanged,
    BoardMatched,
    ConfigError,
    Context,
    Message,
    Reject,
    Retry,
    agent,
    every,
    gather,
    join,
)
from chalkbus.agents.agent import definition_of
from chalkbus.store.dead_letters import dead
from chalkbus.store.delivery.leases import Lease
from chalkbus.store.inspection import status
from chalkbus.store.limits.limits import set_paused
from chalkbus.store.topics import subscriptions
from chalkbus.store.topics.renames import names
from chalkbus.store.topics.subscriptions import Subscription, load_schedules, retire
from chalkbus.tools.policy.access import Access
from chalkbus.tools.policy.checks import check_old_names
from chalkbus.worker.hosting.startup import subscribe_all
from tests.support.buses import hosting, letters, payloads, settled, subscription
from tests.support.leaks import TRANSIENT, lasting_keys
from tests.support.waiting import until

OLD, NEW = {"name": "old"}, {"name": "new", "was": "old"}


class Job(Message, topic="jobs", key="key"):
    n: int
    key: str = ""


class Extra(Message, topic="extras", key="key"):
    key: str


class Done(Message, topic="done"):
    n: int
    by: str = ""


def relay(**options):
    @agent(**options)
    async def work(job: Job) -> Done:
        return Done(n=job.n, by=options["name"])

    return work


async def publish(bus, numbers, **options):
    await asyncio.gather(*(bus.publish(Job(n=n), **options) for n in numbers))


async def outputs(bus):
    await settled(bus)
    return [one["n"] for one in await payloads(bus, "done")]


async def subscribe(link, *agents):
    await subscribe_all(link, [definition_of(one).declaration for one in agents])


async def agents_in_status(link):
    return {one.agent for one in (await status.snapshot(link)).subscriptions}


def has(link, key, count, command="ZCARD"):
    async def check():
        return await link.command(command, key) == count

    return check


@pytest.mark.every_server
async def test_unread_messages_retries_dead_letters_and_the_board_scope_pass_on(bus, link):
    keys = {}

    def worker(**options):
        @agent(**options, ordered=True)
        async def work(job: Job, ctx: Context) -> Done:
            assert keys.setdefault(job.n, ctx.idempotency_key) == ctx.idempotency_key
            if options == OLD and job.n in (1, 2):
                raise Reject("no") if job.n == 1 else Retry(after=0.3)
            ctx.board.agent.incr("count")
            return Done(n=job.n, by=str(await ctx.board.agent.get("count")))

        return work

    async with hosting(bus, worker(**OLD)):
        await publish(bus, range(10))
        await until(has(link, "keyed:old/jobs", 8, "HLEN"))
        await until(lambda: 2 in keys)
    await publish(bus, range(10, 20))
    await bus.publish(Job(n=20), to="old")
    await bus.publish(Job(n=21), to="new")
    await bus.publish(Job(n=-1), to="another")

    async with hosting(bus, worker(**NEW)):
        await settled(bus)
        (letter,) = await letters(bus, agent="new")
        assert letter.summary.agent == "new"
        assert (await subscription(bus, "new")).dead == 1
        assert await dead.redrive(link, [letter.summary.id]) == {}
        assert await outputs(bus) == [0, *range(2, 22), 1]
        assert (await bus.ask(Job(n=300), to="old", reply=Done)).by == "23"
    assert await agents_in_status(link) == {"new"}
    assert not await lasting_keys(link) & {*TRANSIENT, "dead-counts", "handovers"}


async def test_a_rolling_deploy_and_its_rollback_lose_and_double_nothing(bus, link):
    stops = {name: asyncio.Event() for name in ("old", "new", "back")}
    async with asyncio.TaskGroup() as group:
        group.create_task(bus.run(relay(**OLD), stop=stops["old"]))
        await until(has(link, "leases:old", 1))
        group.create_task(bus.run(relay(**NEW), stop=stops["new"]))
        await until(has(link, "starting:old", 1, "EXISTS"))
        await publish(bus, [0])
        await until(lambda: payloads(bus, "done"))
        await publish(bus, range(1, 100))
        stops["old"].set()
        await publish(bus, range(100, 200))
        await until(has(link, "leases:new", 1))
        group.create_task(bus.run(relay(**OLD), stop=stops["back"]))
        await until(has(link, "starting:new", 1, "EXISTS"))
        await publish(bus, range(200, 300))
        await settled(bus)
        stops["new"].set()
        await until(has(link, "leases:old", 1))
        await publish(bus, range(300, 400))
        assert sorted(await outputs(bus)) == [*range(400)]
        stops["back"].set()
    by = {one["n"]: one["by"] for one in await payloads(bus, "done")}
    assert (by[0], by[250], by[399]) == ("old", "new", "old")


async def test_a_waiting_run_keeps_its_journal_its_mail_and_its_turn(bus, link):
    steps = Counter()

    def worker(**options):
        @agent(**options, durable=True, ordered=True, waits_for=[Extra])
        async def work(job: Job, ctx: Context) -> Done:
            await ctx.once("step", lambda: steps.update([job.n]))
            if job.n == 0:
                await ctx.wait_for(Extra, key="late")
                await ctx.wait_for(Extra, key="early")
            return Done(n=job.n)

        return work

    async with hosting(bus, worker(**OLD)):
        await publish(bus, range(3))
        await bus.publish(Extra(key="early"))
        await until(has(link, "waits:old/jobs", 1))
        await until(has(link, "mail-index:old", 1))
    async with hosting(bus, worker(**NEW)):
        await bus.publish(Extra(key="late"))
        await until(has(link, "topic:done", 3, "XLEN"))
    assert await outputs(bus) == [0, 1, 2]
    assert steps == {0: 1, 1: 1, 2: 1}
    assert not await lasting_keys(link) & {*TRANSIENT, "once", "flows"}


async def test_a_join_and_a_gather_finish_their_rounds_and_keep_their_deadlines(bus, link):
    class Task(Message, topic="tasks"):
        n: int

    class Result(Message, topic="results"):
        n: int

    def patterns(**was):
        @join(within=1, name=f"pair{len(was)}", was=was.get("pair"))
        async def pair(job: Job, extra: Extra | None) -> Done:
            return Done(n=job.n, by=str(bool(extra)))

        def split(job: Job) -> list[Task]:
            return [Task(n=job.n)]

        @gather(split, within=60, name=f"all{len(was)}", was=was.get("all"))
        async def merge(results: list[Result]) -> Done:
            return Done(n=results[0].n, by="gathered")

        return pair, merge

    @agent
    async def solve(task: Task) -> Result:
        return Result(n=task.n)

    async with hosting(bus, *patterns()):
        for n in (1, 2):
            await bus.publish(Job(n=n, key=str(n)))
        await until(has(link, "delayed", 4, "XLEN"))
    await bus.publish(Extra(key="1"))
    async with hosting(bus, *patterns(pair="pair0", all="all0"), solve):
        await until(has(link, "topic:done", 4, "XLEN"))
    found = {(one["n"], one["by"]) for one in await payloads(bus, "done")}
    assert found == {(1, "True"), (2, "False"), (1, "gathered"), (2, "gathered")}


async def test_watches_conditions_and_a_schedule_with_its_waiting_run_pass_on(bus, link):
    seen = []

    def agents(suffix, was=None):
        @agent(watch="case:", name=f"watch{suffix}", was=was and "watch")
        async def watch(change: BoardChanged) -> None:
            seen.append(change.key)

        @agent(watch="case:{id}:", when=bool, name=f"match{suffix}", was=was and "match")
        async def match(matched: BoardMatched) -> None:
            seen.append(matched.fields["id"])

        @every("1h", durable=True, waits_for=[Extra], name=f"tick{suffix}", was=was and "tick")
        async def tick(ctx: Context) -> None:
            await ctx.once("begin", seen.append, "begun")
            await ctx.wait_for(Extra, key="go")
            seen.append("ended")

        return watch, match, tick

    async with hosting(bus, *agents("")):
        await until(has(link, "waits:tick/chalkbus.tick.tick", 1))
    due = (await load_schedules(link))["tick"]
    await bus.board.set("case:1:a", 1)
    async with hosting(bus, *agents("2", was=True)):
        await bus.board.set("case:2:a", 1)
        await bus.publish(Extra(key="go"))
        await until(lambda: "ended" in seen)
        await settled(bus)
    assert sorted(seen) == ["1", "2", "begun", "case:1:a", "case:2:a", "ended"]
    assert await load_schedules(link) == {"tick2": due}


@pytest.mark.parametrize("url", ["tls"], indirect=True)  # as the user with the least rights
async def test_a_debounced_burst_a_rate_and_a_pause_pass_on(bus, link):
    seen = []

    def worker(**options):
        @agent(**options, debounce="1h", rate="2/h")
        async def work(jobs: list[Job]) -> None:
            seen.append([job.n for job in jobs])

        return work

    async with hosting(bus, worker(**OLD)):
        await publish(bus, range(250))
        await until(has(link, "queue:old/jobs|k ", 250, "LLEN"))
    await link.command("LPUSH", "starts:old", round(link.now() * 1000))
    await link.command("EXPIRE", "starts:old", 3600)
    await set_paused(link, "old", True)
    link.skew = 3_601_000
    async with hosting(bus, worker(**NEW)):
        assert (await link.command("LLEN", "starts:new"), seen) == (1, [])
        assert await set_paused(link, "new", False)
        await until(lambda: seen)
    assert seen == [[*range(250)]]


@pytest.mark.parametrize("ran", [False, True])
async def test_was_may_be_added_after_the_new_name_was_deployed_without_it(bus, link, ran):
    await subscribe(link, relay(**OLD))
    await publish(bus, range(374))
    await subscribe(link, relay(name="new"))
    await publish(bus, range(374, 400))
    if ran:
        async with hosting(bus, relay(name="new")):
            await until(has(link, "topic:done", 26, "XLEN"))
    await publish(bus, range(400, 410))
    async with hosting(bus, relay(**NEW, ordered=True)):
        assert sorted(await outputs(bus)) == [*range(410)]
    assert await agents_in_status(link) == {"new"}


async def test_a_handover_that_is_cut_short_is_finished_by_the_next_worker(bus, link):
    await subscribe(link, relay(**OLD))
    await publish(bus, range(450))
    await (lease := Lease("old", ["jobs"], 60)).acquire(link)
    await lease.step(link, [], Counter(), 500, "")
    await lease.leave(link)
    await subscribe(link, relay(**NEW))
    assert await link.run("take_over", "new") == [b"more"]
    assert await subscriptions.subscribe(link, [Subscription("new", "jobs")]) == [
        ("new", "jobs", 0)
    ]
    assert await link.run("take_over", "new") == [b"more"]
    async with hosting(bus, relay(**OLD)):
        assert sorted(await outputs(bus)) == [*range(450)]


async def test_what_older_code_registers_again_under_the_old_name_gets_nothing(bus, link):
    await subscribe(link, relay(**OLD))
    async with hosting(bus, relay(**NEW)):
        await link.command("HSET", "subscriptions", "old/jobs", "")
        await publish(bus, range(3))
        assert len(await outputs(bus)) == 3
        read = ("GROUP", "old", "older", "STREAMS", f"{link.prefix}topic:jobs", ">")
        assert not await link._client.execute_command("XREADGROUP", *read)
        await names.sweep_names(link)
        assert await link.command("HKEYS", "subscriptions") == [b"new/jobs"]
    await retire(link, "new")
    assert not await link._client.xinfo_groups(f"{link.prefix}topic:jobs")


async def test_a_name_cannot_belong_to_two_agents(bus, link):
    with pytest.raises(ConfigError, match="old is still an agent"):
        await bus.run(relay(**OLD), relay(**NEW))
    with pytest.raises(ConfigError, match="old became new"):
        await bus.run(relay(**NEW), relay(name="third", was="old"))
    await subscribe(link, relay(**NEW))
    with pytest.raises(ConfigError, match="two names of one renamed agent"):
        await bus.run(relay(**OLD), relay(name="new"))
    with pytest.raises(ConfigError, match="its own name"):
        relay(name="new", was="new")


@pytest.mark.parametrize(
    ("policy", "errors"),
    [
        ({"callers": [{"name": "old"}]}, 1),
        ({"callers": [{"name": "old"}, {"name": "new"}]}, 0),
        ({"rate_limits": {"per_caller": {"ol*": "1/s", "*": "9/s"}}}, 1),
        ({"rate_limits": {"per_caller": {"*": "9/s"}}}, 0),
        ({"quotas": [{"caller": "old", "calls": 1}]}, 1),
        ({"rules": [{"rule": 'caller.name != "old"'}]}, 1),
        ({"rules": [{"rule": "!(caller.name in ['old', 'new'])"}]}, 0),
    ],
)
def test_a_policy_that_binds_only_the_old_name_is_an_error(policy, errors):
    assert len([*check_old_names(Access.model_validate(policy), {"old": "new"})]) == errors

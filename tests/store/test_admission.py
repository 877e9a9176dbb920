"""Drives claims under limits, with waits, signals and cancels, in seeded random orders."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from chalkbus.core.units import RateLimit
from chalkbus.store.delivery.apply import apply
from chalkbus.store.delivery.effects import Effects
from chalkbus.store.delivery.leases import Lease, renew, span
from chalkbus.store.limits.limits import Limits, set_paused
from chalkbus.store.redis.link import pairs
from chalkbus.store.runs import journals, writes
from chalkbus.store.topics.subscriptions import Subscription, subscribe
from tests.support.leaks import TRANSIENT, lasting_keys

HOUR = 3600  # the clock moves by whole hours and all else by halves, so real time decides nothing
RATE = RateLimit(4, 1.5 * HOUR)
POLICIES = {
    "none": (Limits(), False),
    "places": (Limits(max_running=3, per_key=2), False),
    "rate": (Limits(per_key=1, rate=RATE), False),
    "ordered": (Limits(max_running=2, per_key=1), True),
    "batch": (Limits(max_running=2, batch=3, max_wait=HOUR / 2), False),
    "ordered batch": (Limits(per_key=1, rate=RATE, batch=4), True),
    "debounce": (Limits(per_key=1, batch=5, debounce=HOUR / 2), False),
}


@dataclass(eq=False)
class Worker:
    lease: Lease
    held: dict = field(default_factory=dict)  # entry -> its trace, and its messages' numbers


class Scene:
    """What must hold whichever delivery Redis chooses. A message's trace is its number."""

    def __init__(self, link, limits, ordered, seed):
        self.link, self.limits, self.ordered = link, limits, ordered
        self.random, self.hour, self.paused, self.sent = random.Random(seed), 0, False, 0
        self.keys, self.workers, self.starts = [], [], []
        self.done, self.rejected, self.cancelled = [], set(), set()
        self.not_before, self.suspended = {}, set()  # both by entry
        self.members = {}  # of each delivery so far, by entry
        self.late = set()  # cancelled when their batch had begun

    async def join(self):
        lease = Lease("a", ["jobs"], 1.5 * HOUR, ordered=["jobs"] * self.ordered)
        await lease.acquire(self.link)
        self.workers.append(Worker(lease))

    async def apply(self, effects):
        self.sent += 1
        await apply(self.link, "sender", self.sent, [effects])

    async def publish(self):
        effects = Effects()
        for key in self.random.choices("aabc", k=self.random.randint(1, 6)):
            number = len(self.keys)
            effects.publish("jobs", ["payload", str(number), "key", key, "trace", trace(number)])
            self.keys.append(key)
        await self.apply(effects)

    async def work(self, verbs=("done", "done", "fail", "suspend", "dead_letter", "hold", "hold")):
        worker, want = self.random.choice(self.workers), self.random.randint(0, 4)
        plan = {
            entry: verb for entry in worker.held if (verb := self.random.choice(verbs)) != "hold"
        }
        arguments = [part for one in plan.items() for part in self.settlement(worker, *one)]
        reply = await worker.lease.step(self.link, arguments, Counter(), want, "", self.limits.text)
        for index, (entry, verb) in enumerate(plan.items()):
            own_trace, numbers = worker.held.pop(entry)
            assert (index in reply.refusals) == (own_trace in map(trace, self.cancelled))
            if index not in reply.refusals and verb == "done":
                self.done += numbers
            elif index not in reply.refusals and verb == "dead_letter" and len(numbers) == 1:
                self.rejected.update(numbers)
        ((_, last, claims),) = reply.found
        for claim in claims:
            self.accept(worker, *claim)
        assert len(claims) <= want * (not self.paused)
        will_step = not last or reply.sorting or (reply.due and reply.due <= self.link.now() + 1)
        if len(claims) < want and not will_step:
            assert not self.could_start(), "it rests although something could start"
        self.check_limits()

    def settlement(self, worker, entry, verb):
        effects, wait, own_trace = (
            Effects(),
            self.random.choice([0, 0.5, 1.5]),
            worker.held[entry][0],
        )
        details = {
            "done": [],
            "dead_letter": ["rejected", 1, "", ""],
            "fail": [int(wait * HOUR * 1000)],
        }
        details["suspend"] = [int((self.link.now() + wait * HOUR) * 1000), "", "wait"]
        if verb in ("fail", "suspend"):
            self.not_before[entry] = self.hour + wait
        if verb == "suspend":
            writes.open_journal(effects, f"run{entry}", own_trace)
            writes.forget(effects, f"run{entry}", ["r:wait"])
            self.suspended.add(entry)
        return [
            verb,
            "jobs",
            entry,
            span(own_trace, 1, 0, 0),
            *details[verb],
            len(effects),
            *effects,
        ]

    def accept(self, worker, entry, fields, *more):
        entry, members = entry.decode(), more[3] if len(more) > 3 else [(entry, fields)]
        numbers = [int(pairs(one)[b"payload"]) for _, one in members]
        assert self.members.setdefault(entry, numbers) == numbers
        assert len(numbers) <= (self.limits.batch or 1)
        assert not {*numbers} & {*self.done, *self.rejected, *self.running()}
        assert not {*numbers} & self.cancelled - (self.late if len(numbers) > 1 else set())
        assert self.not_before.pop(entry, 0) <= self.hour
        if entry not in self.suspended:
            self.starts.append(self.hour)
        self.suspended.discard(entry)
        if self.ordered:
            earlier = {n for n in range(numbers[0]) if self.keys[n] == self.keys[numbers[0]]}
            assert earlier <= {*self.done, *self.rejected, *self.cancelled}
        worker.held[entry] = pairs(fields)[b"trace"].decode(), numbers

    def deliveries(self):
        return [numbers for worker in self.workers for _, numbers in worker.held.values()]

    def running(self):
        return {number for numbers in self.deliveries() for number in numbers}

    def places(self):
        return Counter(self.keys[numbers[0]] for numbers in self.deliveries())

    def recent_starts(self):
        return sum(hour >= self.hour - 1 for hour in self.starts)

    def check_limits(self):
        assert self.places().total() <= (self.limits.max_running or 1000)
        assert max(self.places().values(), default=0) <= (self.limits.per_key or 1000)
        assert not self.limits.rate or self.recent_starts() <= RATE.calls

    def could_start(self):
        """Where messages are gathered or ordered, `drain` checks that none is left behind."""
        limits, places = self.limits, self.places()
        if self.paused or limits.batch or self.ordered or places.total() == limits.max_running:
            return []
        if limits.rate and self.recent_starts() == RATE.calls:
            return []
        waiting = {self.members[e][0] for e, hour in self.not_before.items() if hour > self.hour}
        gone = {*self.done, *self.rejected, *self.cancelled, *self.running(), *waiting}
        return [
            n
            for n, key in enumerate(self.keys)
            if n not in gone and places[key] < (limits.per_key or 1000)
        ]

    async def signal(self):
        for entry in sorted(self.suspended)[:2]:
            writes.signal(effects := Effects(), f"run{entry}", "wait", b"")
            await self.apply(effects)
            self.not_before.pop(entry, None)

    async def cancel(self):
        if self.keys and (number := self.random.randrange(len(self.keys))) not in self.done:
            self.cancelled.add(number)
            # A batch may have been formed without being claimed, behind another in its lane.
            if self.ordered or any(number in numbers for numbers in self.members.values()):
                self.late.add(number)
            await journals.cancel(self.link, trace(number))
            await self.link.run("reap", 0, 2**53, "")

    async def pause(self):
        self.paused = self.random.random() < 0.3
        await set_paused(self.link, "a", self.paused)

    async def an_hour_passes(self):
        self.hour += 1
        self.link.skew += HOUR * 1000
        await renew(self.link, [worker.lease for worker in self.workers])
        await self.link.run_and_set_clock("reap", 0, 0, "")

    async def replace_a_worker(self):
        worker = self.workers.pop(self.random.randrange(len(self.workers)))
        await worker.lease.leave(self.link, broken=self.random.random() < 0.5)
        await self.join()

    async def drain(self):
        self.paused = False
        await set_paused(self.link, "a", False)
        for _ in range(200):
            await self.an_hour_passes()
            for _ in range(6):
                await self.work(["done"])
            if await lasting_keys(self.link) & TRANSIENT <= {"lease", "leases"} and not self.left():
                return
        raise AssertionError(f"stuck: {self.left()} {await lasting_keys(self.link) & TRANSIENT}")

    def left(self):
        return set(range(len(self.keys))) - {*self.done, *self.rejected, *self.cancelled}


def trace(number):
    return f"{number:032x}"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("policy", POLICIES)
async def test_no_limit_is_passed_and_nothing_is_lost_doubled_or_stuck(link, policy, seed):
    await subscribe(link, [Subscription("a", "jobs")])
    scene = Scene(link, *POLICIES[policy], seed)
    for _ in range(3):
        await scene.join()
    rare = [scene.signal, scene.cancel, scene.pause, scene.an_hour_passes, scene.replace_a_worker]
    for action in scene.random.choices([*rare, scene.publish, *[scene.work] * 8], k=300):
        await action()
    await scene.drain()
    assert len(scene.done) == len({*scene.done}) > 10
    assert await link.command("XLEN", "dead") == len(scene.rejected)
    assert (await link.command("XPENDING", "topic:jobs", "a"))[0] == 0

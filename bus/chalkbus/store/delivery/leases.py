"""A worker's side of delivery: its lease, and the step that settles and claims."""

import os
import socket
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from chalkbus.core.errors import BusUnavailable
from chalkbus.core.messages import new_id
from chalkbus.store.delivery.effects import Refusal, milliseconds, read_refusals
from chalkbus.store.redis.link import Arg, Link


class LeaseLost(Exception):
    """The worker's messages belong to others now, and nothing of the step was written."""


class HeldByOtherName(Exception):
    """The agent was renamed, and its subscriptions are not under this name."""


class StepResult(NamedTuple):
    refusals: dict[int, Refusal]  # by position among the settlements
    due: float | None  # when a retry or a timer is next due, by Redis's clock
    # Per topic: its name, its last entry if nothing is left unread, and the claims of step.lua.
    found: list[tuple[bytes, bytes, list[Any]]]
    cancels: bytes  # changes with every cancel in the namespace
    sorting: bool  # whether there is more to sort into queues, which needs no free slot


def span(trace_id: str, attempt: int, started: float, seconds: float, note: str = "") -> str:
    """What `chalkbus trace` learns of one try."""
    timings = f"{trace_id}\t{attempt}\t{round(started * 1000)}\t{round(seconds * 1e6)}"
    return f"{timings}\t{' '.join(note[:200].split())}" if note else timings


def process_tag(pid: int) -> str:
    """The start of every token that a process on this machine takes."""
    return f"{''.join(socket.gethostname().split())}:{pid}:"


class Lease:
    """One token. A worker that loses it takes a new one.

    `ordered` and `unlimited` list such topics. `started` is when the worker did, by Redis's clock.
    """

    def __init__(
        self,
        agent: str,
        topics: Sequence[str],
        seconds: float,
        ordered: Collection[str] = (),
        unlimited: Collection[str] = (),
        started: float = 0,
    ) -> None:
        self.agent = agent
        self.token = process_tag(os.getpid()) + new_id()
        self._topics = topics
        self.ordered = ordered
        self.length = milliseconds(seconds)
        self._topic_args = [
            v for one in topics for v in (one, "o" * (one in ordered) + "u" * (one in unlimited))
        ]
        self._started = milliseconds(started)
        self._steps = 0
        self._rounds = 0  # the steps that have claimed something

    async def acquire(self, link: Link) -> bool:
        """Take the lease. False if Redis lacks one of the subscriptions."""
        reply = await link.run("acquire_lease", self.agent, self.token, self.length, *self._topics)
        if not reply:
            raise HeldByOtherName
        return bool(reply[0])

    async def leave(self, link: Link, *, broken: bool = False) -> None:
        """Hand back what it holds: at no cost, or as a loss if the worker is `broken`."""
        await link.run("leave", self.agent, self.token, int(broken), patience=1)

    def holder(self, topic: str, entry: str) -> str:
        """How a delivery under this lease is named in the board's queues."""
        return f"{self.agent} {self.token} {topic} {entry}"

    async def step(
        self,
        link: Link,
        settlements: list[Arg],
        counts: Counter[str],
        want: int,
        alone: str,
        limits: str = "",
    ) -> StepResult:
        """After `BusUnavailable` the step may have run: call again with the same arguments."""
        args: list[Arg] = [self.agent, self.token, self._steps + 1, want, self._rounds, alone]
        args += (limits, self._started)
        args += (len(self._topics), *self._topic_args, len(counts))
        for pair in counts.items():
            args += pair
        reply = await link.run_and_set_clock("step", *args, *settlements)
        if not reply:
            raise LeaseLost
        self._steps += 1
        _, refusals, due, found, cancels, sorting = reply
        self._rounds += any(claims for _, _, claims in found)
        return StepResult(
            read_refusals(refusals), due / 1000 or None, found, cancels, bool(sorting)
        )


async def renew(link: Link, leases: Sequence[Lease]) -> list[bool]:
    """Whether each is still held."""
    args: list[Arg] = []
    for one in leases:
        args += (one.agent, one.token, one.length)
    return [bool(held) for held in await link.run("renew", *args, patience=0)] if args else []


@dataclass
class Reaper:
    """Recovers the messages of dead workers. Call `reap` at least three times a lease.

    While Redis is away no lease can be renewed, so on its return all of them look lapsed. A reaper
    that has been out of touch therefore gives the workers one lease to come back.
    """

    link: Link
    lease: float
    agents: Sequence[str] = ()  # none means all
    _last: int | None = None
    _from: int = 0

    async def reap(self) -> list[tuple[str, int]]:
        """The agent of each lease that it ended, and how many messages that lease held."""
        # The script checks the window, since a request may sit in a stalled connection.
        until = 2**53 if self._last is None else self._last + milliseconds(self.lease * 0.6)
        try:
            # A supervisor takes no steps, and its schedules need the clock.
            now, reaped = await self.link.run_and_set_clock(
                "reap", self._from, until, "", *self.agents
            )
        except BusUnavailable:
            self._last = 0
            raise
        if now > until:
            self._from = now + milliseconds(self.lease)
        self._last = now
        return [(agent.decode(), taken) for agent, taken in reaped]


async def reap_process(link: Link, pid: int) -> None:
    """Recover at once what a process that is known to have died was holding."""
    await link.run("reap", 0, 0, process_tag(pid), patience=0)


async def expect_worker(link: Link, agent: str, seconds: float) -> None:
    """Let requests queue for a worker that is being started, in place of NO_WORKER."""
    await link.command("SET", f"starting:{agent}", 1, "PX", milliseconds(seconds), patience=0)


async def live_workers(link: Link, agent: str) -> int:
    count: int = await link.command("ZCOUNT", f"leases:{agent}", link.now() * 1000, "+inf")
    return count


class StreamWatcher:
    """Waits for work without claiming it: a cancelled XREADGROUP would strand an entry."""

    def __init__(self, link: Link, topics: Sequence[str]) -> None:
        self._link = link
        self._cursors = {f"{kind}:{t}": "0-0" for t in topics for kind in ("topic", "wake")}

    def seen(self, topic: str, entry: str) -> None:
        self._cursors[f"topic:{topic}"] = entry

    async def wait(self, timeout: float) -> bool:
        rows = await self._link.wait(self._cursors, timeout)
        self._cursors.update((key, entry) for key, entry, _ in rows if key.startswith("wake:"))
        return bool(rows)

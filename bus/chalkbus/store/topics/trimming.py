"""Drops finished messages and their records: by age, by number, by size, and for memory.

The last two only choose a cutoff time. Whatever is finished and older goes, from every topic and
from the records alike, so the oldest always go first.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from chalkbus.core.settings import Settings
from chalkbus.store.delivery.effects import milliseconds
from chalkbus.store.inspection.status import list_topics
from chalkbus.store.redis.link import Arg, Link, RedisRefused
from chalkbus.store.redis.memory import TRIM_ABOVE, Memory, read_memory

_UNLIMITED = 2**50
_RECORDS = ""  # stands for the trace records among the topics
_EVENTS = " "  # and this for what handlers have emitted
_VISITS = 10  # to one topic in a pass, so that the others still get their turn
_SEGMENTS = 256  # how finely `max_finished_bytes` is measured


class _Pass(NamedTuple):
    more: bool  # is left to do at once
    oldest: int | None  # the time of the oldest finished entry that it kept
    problem: RedisRefused | None


async def _catch_up(link: Link, script: str, *args: Arg) -> tuple[int, int]:
    """A busy topic is visited again at once: a new pass would cost a script for each idle one."""
    for _ in range(_VISITS):
        more, oldest = await link.run(script, *args, patience=0)
        if not more:
            break
    return more, oldest


async def _trim_all(link: Link, cutoff: int, retention: int, keep: int, max_backlog: int) -> _Pass:
    results, problem = [await _catch_up(link, "sweep", cutoff, retention, keep)], None
    for topic in await list_topics(link):
        try:
            args = (topic, cutoff, retention, keep, max_backlog)
            results.append(await _catch_up(link, "trim", *args))
        except RedisRefused as error:
            problem = error  # one topic's trouble must not keep the others from being trimmed
    oldest = min((oldest for _, oldest in results if oldest), default=None)
    return _Pass(any(more for more, _ in results), oldest, problem)


async def trim(link: Link, settings: Settings, cutoff: int = 0) -> bool:
    """One short pass over timers, topics, trace records and the board. True if more is left."""
    limits = (milliseconds(settings.retention), settings.max_finished, settings.max_backlog)
    done = await _trim_all(link, cutoff, *limits)
    (runs_left,) = await link.run("sweep_runs", limits[0], patience=0)
    if done.problem:
        raise done.problem
    return done.more or bool(runs_left)


async def make_room(link: Link, share: float = TRIM_ABOVE) -> Memory:
    """Drop what is finished until Redis uses at most this share of its limit, or none is left.

    Any process may call it, so it applies none of the caller's own limits.
    """
    cutoff, now = 1, round(link.now() * 1000)
    while (memory := await read_memory(link)).above(share):
        done = await _trim_all(link, cutoff, _UNLIMITED, _UNLIMITED, _UNLIMITED)
        if not done.more:
            if cutoff > now or (done.oldest is None and cutoff == 1):
                break
            start = min(max(cutoff, done.oldest or now), now)
            # The more there is to free, the longer the step: a publisher may be waiting.
            excess = 1 - share * memory.limit / memory.used if memory.limit else 0
            cutoff = start + int((now - start) * max(excess / 2, 1 / 16)) + 1
    return memory


async def keep_room(link: Link) -> float:
    """One round for `repeat`: makes room, and says how long to wait."""
    memory = await make_room(link)
    return 0.25 if memory.above(TRIM_ABOVE / 2) else 1 if memory.limit else 5


@dataclass
class _Stream:
    last: str = "0-0"  # the last entry that was measured
    segments: deque[tuple[int, int]] = field(default_factory=deque)  # its last entry's time, bytes


class SizeLimit:
    """Finds the cutoff for `max_finished_bytes`.

    Redis does not say what a range of a stream holds, so each entry is read once, after its
    subscribers. The sizes are only a cache: a new supervisor measures again.
    """

    def __init__(self, link: Link, limit: int) -> None:
        self._link = link
        self._limit = limit
        self._segment = limit // _SEGMENTS + 1
        self._streams: dict[str, _Stream] = {}
        self.cutoff = 0

    async def update(self) -> None:
        names = [_RECORDS, _EVENTS, *await list_topics(self._link)]
        self._streams = {name: self._streams.get(name) or _Stream() for name in names}
        for name, stream in self._streams.items():
            await self._measure(name, stream)
        kept = 0
        segments = (one for stream in self._streams.values() for one in stream.segments)
        for time, size in sorted(segments, reverse=True):
            if (kept := kept + size) > self._limit:
                self.cutoff = max(self.cutoff, time + 1)
                break

    async def _measure(self, name: str, stream: _Stream) -> None:
        segments, until = stream.segments, self._link.now() * 1000
        while True:
            first, last, size = await self._link.run(
                "measure", name, stream.last, self._segment, patience=0
            )
            while segments and segments[0][0] < max(first, self.cutoff):
                segments.popleft()
            if not size:
                return
            stream.last, time = last.decode(), int(last.partition(b"-")[0])
            if segments and segments[-1][1] < self._segment:
                size += segments.pop()[1]
            segments.append((time, size))
            if time >= until:
                return
            await asyncio.sleep(0.001)  # the workers' scripts go first

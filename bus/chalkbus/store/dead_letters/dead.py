"""Dead letters. They stay until someone redrives or drops them."""

import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from chalkbus.core.errors import BlobMissing, ChalkbusError
from chalkbus.core.messages import (
    Fields,
    FullEnvelope,
    decode,
    derived_trace_id,
    digest,
    entry_time,
)
from chalkbus.store.inspection import streams
from chalkbus.store.redis.link import Arg, Link
from chalkbus.store.topics.renames import names

_ID = re.compile(r"\d{1,19}-\d{1,19}", re.ASCII)
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_BATCH = re.compile(rb"(?P<size>\d{1,4}),(?P<id>\d+)")
_PAGE = 500
_CLEARED_AT_ONCE = 50
_CORRECTED_BYTES = 1_000_000  # of the corrections in one script
GONE = "there is no such dead letter"
_PART_OF_BATCH = (
    "it is one of a batch of {size} that has written, and a part would write again: redrive "
    "all {size} together, or use `chalkbus dlq redrive --fresh` to run a part anew"
)
_PROBLEMS = {
    "unknown": GONE,
    "retired": "its subscription has been retired",
    "no_payload": "it has no payload to deliver",
}


class UnknownDeadLetter(ChalkbusError):
    def __init__(self, letter_id: str) -> None:
        super().__init__(f"there is no dead letter '{letter_id}': see `chalkbus dlq list`")


class Summary(NamedTuple):
    id: str
    agent: str
    topic: str
    reason: str  # failed, rejected, invalid, crashed, missing, loop or expired
    attempts: int
    error: str
    trace_id: str


@dataclass
class Letter:
    summary: Summary
    traceback: str
    entry: str  # where the message stood in its topic
    fields: dict[bytes, bytes]  # the message, byte for byte
    run: str = ""  # the id of its journal, if it has one

    @property
    def envelope(self) -> FullEnvelope:
        return decode(self.summary.topic, self.entry, self.fields | {b"v": b"1"})


class Page(NamedTuple):
    letters: list[tuple[Summary, bytes]]  # each with the start of its payload
    last: str  # the id of the last letter that was looked at, if any was
    total: int  # of all dead letters, when this page was read


def _summary(row: list[bytes]) -> Summary:
    id, agent, topic, reason, attempts, error, trace, entry = (
        value.decode(errors="replace") for value in row
    )
    if not _TRACE_ID.fullmatch(trace):
        trace = derived_trace_id(topic, entry)
    return Summary(id, agent, topic, reason, int(attempts), error, trace)


def _spellings(text: str) -> set[bytes]:
    """How a payload may hold this text: as it is, or as JSON escapes it. Lua folds only ASCII."""
    cases = {text, text.lower(), text.upper(), text.capitalize()}
    escaped = {json.dumps(one, ensure_ascii=how)[1:-1] for one in cases for how in (True, False)}
    return {one.encode(errors="replace").lower() for one in cases | escaped}


async def pages(
    link: Link,
    between: tuple[str, str] = ("-", "+"),
    *,
    agent: str | None = None,
    topic: str | None = None,
    match: str | None = None,
    newest_first: bool = True,
) -> AsyncIterator[Page]:
    """`between` has bounds as XRANGE takes them. `match` is text that the payload must hold."""
    filters: list[Arg] = [agent or "", topic or "", *(_spellings(match) if match else ())]
    oldest, newest = between
    while True:
        bounds = (oldest, newest, int(newest_first), _PAGE)
        last, more, total, rows = await link.run("list_dead", *bounds, *filters)
        yield Page([(_summary(row[:-1]), row[-1]) for row in rows], last.decode(), total)
        if not more:
            return
        past = f"({last.decode()}"
        oldest, newest = (oldest, past) if newest_first else (past, newest)


async def scan(
    link: Link, *, agent: str | None = None, topic: str | None = None
) -> AsyncIterator[Summary]:
    """Dead letters, newest first."""
    async for page in pages(link, agent=agent, topic=topic):
        for letter, _ in page.letters:
            yield letter


async def load(link: Link, letter_id: str) -> Letter:
    if not (found := await load_all(link, [letter_id])):
        raise UnknownDeadLetter(letter_id)
    if payload := found[0].fields.get(b"payload"):
        with suppress(BlobMissing):  # its reference is shown instead
            found[0].fields[b"payload"] = await link.blobs.load(payload)
    return found[0]


async def with_its_batch(link: Link, letter: Letter) -> list[Letter]:
    """The letter among those that died with it as one batch, in their order."""
    if not (batch := letter.fields.get(b"batch")):
        return [letter]
    own = letter.summary
    alike = [
        one.id
        async for one in scan(link, agent=own.agent, topic=own.topic)
        if one.error == own.error and abs(entry_time(one.id) - entry_time(own.id)) < 10
    ]
    found = await load_all(link, alike[::-1], excerpt=100)
    ids = [one.summary.id for one in found if one.fields.get(b"batch") == batch]
    return [letter if id == own.id else await load(link, id) for id in ids]


async def load_all(link: Link, ids: list[str], *, excerpt: int = 0) -> list[Letter]:
    """Those that exist, in this order. `excerpt` cuts each of their fields to that many bytes."""
    valid = [id for id in ids if _ID.fullmatch(id)]
    found = [_letter(*one) for one in await streams.by_id(link, "dead", valid, excerpt=excerpt)]
    for old in {one.summary.agent for one in found}:
        first, new = await names.first_name(link, old), await names.current_name(link, old)
        for one in found:
            if one.summary.agent == old:
                topic = one.summary.topic
                if not one.run and first != new:
                    one.run = names.run_id(old, first, topic, one.envelope.id)
                one.summary = one.summary._replace(
                    agent=new, topic=names.renamed_topic(topic, old, new)
                )
    return found


def _letter(id: str, stored: dict[bytes, bytes]) -> Letter:
    shown = (b"agent", b"topic", b"reason", b"attempts", b"error", b"m:trace", b"entry")
    return Letter(
        _summary([id.encode(), *(stored.get(name, b"") for name in shown)]),
        stored[b"traceback"].decode(errors="replace"),
        stored[b"entry"].decode(),
        {name[2:]: value for name, value in stored.items() if name.startswith(b"m:")},
        stored.get(b"run", b"").decode(),
    )


async def has_steps(link: Link, letter: Letter) -> bool:
    """Whether its tries left results of `ctx.once` or `ctx.ask` for the next one to reuse."""
    fields = await link.command("HKEYS", f"once:{_run_of(letter)}")
    return any(name.startswith(b"r:") or len(name) == 32 for name in fields)


def _run_of(letter: Letter) -> str:
    """The first release did not store it."""
    return letter.run or digest(letter.summary.agent, letter.summary.topic, letter.envelope.id)


async def broken_batches(link: Link, ids: list[str]) -> dict[str, str]:
    """By id, why a letter may not be redriven with only these: it needs the rest of its batch."""
    batches = defaultdict[tuple[str, str, int, bytes], set[str]](set)
    for start in range(0, len(ids), _PAGE):
        for letter in await load_all(link, ids[start : start + _PAGE], excerpt=100):
            if batch := _BATCH.fullmatch(letter.fields.get(b"batch", b"")):
                own = letter.summary
                batches[own.agent, own.topic, int(batch["size"]), batch["id"]].add(own.id)
    return {
        id: _PART_OF_BATCH.format(size=size)
        for (_, _, size, _), members in batches.items()
        if len(members) < size
        for id in members
    }


async def redrive(
    link: Link,
    ids: list[str],
    *,
    corrected: Mapping[str, Fields] = {},
    fresh: bool = False,
    refused: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Deliver each again, to the agent that failed it. Returns why any could not be.

    `corrected` has, by id, fields that replace a letter's own. `fresh` forgets finished steps.
    A caller that redrives in several calls gives the `broken_batches` of them all as `refused`.
    """
    if refused is None:
        refused = {} if fresh else await broken_batches(link, ids)
    problems = {id: refused[id] for id in ids if id in refused}
    ids = [id for id in ids if id not in refused]
    found = await load_all(link, ids)
    for letter in found if fresh else ():
        await link.run("forget_steps", _run_of(letter))
    envelopes = {one.summary.id: one.envelope for one in found}
    letters: list[list[Arg]] = []
    for letter_id in ids:
        if not (envelope := envelopes.get(letter_id)):
            letters.append(["0-0", 0])
            continue
        fields: list[Arg] = [*corrected.get(letter_id, ())]
        if fields[:1] == [b"payload"] and isinstance(fields[1], bytes):
            fields[1] = await link.blobs.store(fields[1])
        # An entry written by hand has its id and trace from its position, which is about to change.
        fields += (b"id", envelope.id, b"trace", envelope.trace_id)
        letters.append([letter_id, len(fields), *fields])
    return problems | await _clear(link, "redrive", ids, letters)


async def drop(link: Link, ids: list[str]) -> dict[str, str]:
    """Delete each for good. Returns why any could not be."""
    return await _clear(link, "drop", ids, [[id if _ID.fullmatch(id) else "0-0", 0] for id in ids])


async def _clear(
    link: Link, action: str, ids: list[str], letters: list[list[Arg]]
) -> dict[str, str]:
    outcomes: list[bytes] = []
    while len(outcomes) < len(letters):  # the script takes as many as fit its page
        args: list[Arg] = []
        for letter in letters[len(outcomes) :][:_CLEARED_AT_ONCE]:
            args += letter
            if sum(len(value) for value in args if isinstance(value, bytes)) > _CORRECTED_BYTES:
                break
        outcomes += await link.run("clear_dead", action, *args, patience=0)
    return {
        id: _PROBLEMS[outcome.decode()]
        for id, outcome in zip(ids, outcomes, strict=True)
        if outcome != b"ok"
    }

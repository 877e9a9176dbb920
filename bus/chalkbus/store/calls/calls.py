"""The records of calls, their limits and the cache. begin_call.lua lists a record's states."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from chalkbus.core.calls import (
    ApprovalDecision,
    Caller,
    CallRequest,
    CallResult,
    connector_topic,
)
from chalkbus.core.messages import FullEnvelope, new_id
from chalkbus.store.delivery.effects import Effects, milliseconds
from chalkbus.store.redis.link import Arg, Link, pairs

Ending = Literal["done", "unknown", "over"]

NOTE = "note:"


class CallRecord:
    """A call that is remembered: a write, or one that waits or may be looked up."""

    def __init__(self, fields: dict[bytes, bytes]) -> None:
        self._fields = fields

    def __bool__(self) -> bool:
        return b"caller" in self._fields

    def _text(self, name: str) -> str:
        return self._fields.get(name.encode(), b"").decode()

    @property
    def state(self) -> str:
        return self._text("state")

    @property
    def tool(self) -> str:
        return self._text("tool")

    @property
    def run(self) -> str:
        """Differs each time that a call with this id starts afresh."""
        return self._text("run")

    @property
    def reply(self) -> str:
        """Where its caller may still be waiting, if the first release set it aside."""
        return self._text("reply")

    @property
    def parking(self) -> tuple[str, str]:
        """A field, and its value, that is new each time that a pipeline parks."""
        name = "timer" if self._text("timer") else "revision"
        return name, self._text(name)

    @property
    def time(self) -> float:
        return int(self._text("time")) / 1000

    @property
    def expires(self) -> float:
        return int(self._text("expires")) / 1000

    @property
    def caller(self) -> Caller:
        return Caller.model_validate_json(self._text("caller"))

    @property
    def result(self) -> CallResult:
        return CallResult.model_validate_json(self._text("result"))

    @property
    def request(self) -> CallRequest | None:
        """With the parameters as they were checked. It is kept while the call waits."""
        text = self._text("request")
        return CallRequest.model_validate_json(text) if text else None

    @property
    def decision(self) -> ApprovalDecision | None:
        text = self._text("decision")
        return ApprovalDecision.model_validate_json(text) if text else None

    @property
    def withdrawn(self) -> bool:
        """It was denied for being out of date, so a repeat of it is held anew."""
        return b"withdrawn" in self._fields

    @property
    def cancelled(self) -> bool:
        """True from the cancel on, even before its connector has ended the call."""
        error = self.result.error
        return b"cancelled" in self._fields or bool(error and error.code == "CANCELLED")

    @property
    def notes(self) -> dict[str, bytes]:
        named = ((name.decode(), value) for name, value in self._fields.items())
        return {name.removeprefix(NOTE): value for name, value in named if name.startswith(NOTE)}


class Limit(NamedTuple):
    """A rate counts over the last `period`. The other kinds are counters that last that long."""

    kind: Literal["rate", "trace", "quota"]
    key: str
    allowed: int
    amount: int
    period: float
    text: str  # for a refusal
    or_cache: bool = False


@dataclass
class Claim:
    """One try's bid to run a call."""

    call_id: str  # empty for a call that needs no record
    connector: str
    tool: str
    message_id: str
    longest: float  # seconds for which it may run
    ttl: float
    fingerprint: str = ""
    resume: bool = False
    late: bool = False  # its caller has stopped waiting
    repeatable: bool = False  # it may be sent again after an unknown outcome
    pausing: bool = False  # it will be held or queued before anything is sent
    pending: str = ""
    caller: str = ""
    flow: tuple[str, str] = ("", "")  # the trace and the tasks whose cancel stops it
    cache_key: str = ""
    cache_age: float = 0.0
    limits: Sequence[Limit] = ()
    nonce: str = field(default_factory=new_id)


class Verdict(NamedTuple):
    """begin_call.lua names the kinds."""

    kind: str
    record: CallRecord = CallRecord({})
    body: bytes = b""
    limit: Limit | None = None
    wait: float = 0.0


async def begin(link: Link, claim: Claim) -> Verdict:
    args: list[Arg] = [claim.call_id, claim.fingerprint]
    args += (connector_topic(claim.connector), claim.message_id, claim.nonce)
    args += (milliseconds(claim.longest), milliseconds(claim.ttl))
    args += map(int, (claim.resume, claim.late, claim.repeatable, claim.pausing))
    args += (claim.pending, claim.caller, *claim.flow, claim.tool)
    args += (claim.cache_key, milliseconds(claim.cache_age))
    for one in claim.limits:
        args += (one.kind, one.key, one.allowed, one.amount, milliseconds(one.period))
    kind, *rest = await link.run("begin_call", *args)
    if kind == b"limited":
        return Verdict("limited", limit=claim.limits[rest[0]], wait=rest[1] / 1000)
    if rest and isinstance(rest[0], list):
        return Verdict(kind.decode(), CallRecord(await link.blobs.load_values(pairs(rest[0]))))
    return Verdict(kind.decode(), body=await link.blobs.load(rest[0]) if rest else b"")


def need_claim(effects: Effects, claim: Claim) -> None:
    """Refuses with "taken" unless this try still owns the call."""
    effects.add(b"own_call", claim.call_id, claim.nonce)


def set_aside(effects: Effects, call_id: str, state: str, **fields: Arg) -> None:
    """For a call whose run has pinned the record."""
    flat = (part for pair in fields.items() for part in pair)
    effects.command("HSET", f"call:{call_id}", "state", state, *flat)
    effects.command("PERSIST", f"call:{call_id}")  # a note of the first release gives it a TTL


def hold(effects: Effects, call_id: str, now: float, until: float) -> None:
    """The first release needs the field `timer` to decide a call."""
    effects.command("HSET", f"call:{call_id}", "expires", milliseconds(until), "timer", "")
    effects.command("ZREMRANGEBYSCORE", "approvals", "-inf", milliseconds(now))
    effects.command("ZADD", "approvals", milliseconds(until), call_id)


def close_on_cancel(effects: Effects, run: str, call_id: str, request: FullEnvelope) -> None:
    """Follows `hold`. Once the request's flow is cancelled, nobody can decide the call."""
    effects.add(b"close_on_cancel", run, call_id, request.id, request.trace_id, request.tasks)


def finish(effects: Effects, call_id: str, ending: Ending, result: str, ttl: float) -> None:
    effects.command("HSET", f"call:{call_id}", "state", ending, "result", result)
    effects.command("HDEL", f"call:{call_id}", "request")
    effects.expire(f"call:{call_id}", ttl)


def withdraw(effects: Effects, call_id: str) -> None:
    effects.command("HSET", f"call:{call_id}", "withdrawn", 1)


def await_news(
    effects: Effects, run: str, step: str, call_id: str, seen: bytes, pipeline: str = ""
) -> None:
    """Signal a run's wait with the call's result, once that is no longer the one `seen`."""
    effects.add(b"await_call", run, step, call_id, seen, pipeline)


def send_news(effects: Effects, call_id: str, result: str) -> None:
    effects.add(b"call_news", call_id, result)


def note(effects: Effects, call_id: str, name: str, value: bytes | str) -> None:
    effects.add(b"note_call", call_id, NOTE + name, value)


def forget_notes(effects: Effects, call_id: str, *names: str) -> None:
    effects.command("HDEL", f"call:{call_id}", *(NOTE + name for name in names))


def forget(effects: Effects, call_id: str) -> None:
    """So that a step that is sent again, under the same id, really runs."""
    effects.command("DEL", f"call:{call_id}")
    effects.command("DEL", f"task:{call_id}")


def refund(effects: Effects, limit: Limit) -> None:
    effects.command("DECRBY", limit.key, limit.amount)
    effects.command("PEXPIRE", limit.key, milliseconds(limit.period))


async def read(link: Link, call_id: str) -> CallRecord | None:
    stored = pairs(await link.command("HGETALL", f"call:{call_id}"))
    return CallRecord(await link.blobs.load_values(stored)) or None


async def held(link: Link) -> list[str]:
    """The ids of the calls that wait for a decision."""
    ids = await link.command("ZRANGEBYSCORE", "approvals", f"({link.now() * 1000:.0f}", "+inf")
    return [one.decode() for one in ids]


async def decide(
    link: Link,
    record: CallRecord,
    decision: ApprovalDecision,
    pending: CallResult,
    effects: Effects,
) -> bool:
    """False unless the call is still held as it was when `record` was read."""
    id, result = pending.call_id, pending.model_dump_json()
    fields = ("state", "queued", "decision", decision.model_dump_json(), "result", result)
    effects.command("HSET", f"call:{id}", *fields)
    send_news(effects, id, result)
    return await signal(link, id, "approvals", ("run", record.run), effects)


async def signal(
    link: Link, call_id: str, index: str, guard: tuple[str, str], effects: Effects
) -> bool:
    args: list[Arg] = [call_id, new_id(), index, *guard, len(effects), *effects]
    return bool((await link.run("signal_call", *args))[0])


async def clear(link: Link, call_id: str, effects: Effects) -> bool:
    return bool((await link.run("clear_call", call_id, len(effects), *effects, patience=0))[0])


def save_cached(effects: Effects, key: str, data: bytes, now: float, ttl: float) -> None:
    effects.command("HSET", key, "at", int(now * 1000), "data", data)
    effects.command("PEXPIRE", key, milliseconds(ttl))


async def read_cached(link: Link, key: str, age: float) -> bytes | None:
    """The last good result, unless it is older than `age`."""
    at, data = await link.command("HMGET", key, "at", "data")
    return await link.blobs.load(data) if at and link.now() - int(at) / 1000 < age else None

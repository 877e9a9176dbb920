"""A call that waits is a suspended run of its connector. News of a record is its signal."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from chalkbus.core.calls import CallResult
from chalkbus.core.messages import digest
from chalkbus.runs.waiting.waits import NEVER, Wait
from chalkbus.store.calls import calls
from chalkbus.store.delivery.effects import Effects, Refusal
from chalkbus.store.runs import writes
from chalkbus.tools.execution import replies, reports
from chalkbus.tools.execution.call import ASIDE, WAITING, ActiveCall
from chalkbus.tools.execution.executor import Busy
from chalkbus.tools.policy.access import Approval

# A process of the first release sends no signal. So a wait also looks at the record after this
# many seconds, and then each time after four times as long.
_LOOK_AGAIN = 15.0
_CANCELLED = b"cancelled"


class News:
    """Follows one call: the connector's own, or a step of it."""

    def __init__(self, call: ActiveCall, call_id: str) -> None:
        self.count = 0  # of the waits so far
        self._call = call
        self._id = call_id
        self._is_own = call_id == call.request.call_id
        self._looks = 0

    @property
    def step(self) -> str:
        """The name of the latest wait."""
        return digest(self._id, self.count)

    async def next(
        self,
        what: str,
        seen: bytes,
        start: Callable[[Effects], Awaitable[None]] | None = None,
        until: float = NEVER,
    ) -> bytes:
        """Word other than `seen`, or nothing when it is time to look. A replay skips `start`."""
        call, run = self._call, self._call.run
        self.count += 1

        def watch(effects: Effects, deadline: float) -> None:
            pipeline = "" if self._is_own else call.request.call_id
            calls.await_news(effects, run.id, self.step, self._id, seen, pipeline)
            if self._is_own and call.can_be_cancelled:
                writes.await_cancel(effects, run.id, self.step, run.envelope)

        timeout = min(_LOOK_AGAIN * 4 ** min(self._looks, 12), until - run.connection.link.now())
        wait = Wait(self.step, what, timeout, watch=watch, prompt=not self._is_own)
        if start:
            wait.start = lambda effects, *_: start(effects)
            wait.refused = lambda refusal: _refused(call, refusal)
        body = await run.waits.wait(wait)
        self._looks += not body
        return body


def take_record(effects: Effects, call: ActiveCall, stage: bytes) -> None:
    """From here on the call goes on in this run, and its record lasts as long."""
    assert call.claim
    run, retention = call.run, call.connection.settings.retention
    calls.need_claim(effects, call.claim)
    writes.pin(effects, run.id, f"call:{call.request.call_id}", retention)
    writes.put(effects, run.id, {ASIDE: stage})
    call.aside = stage


def _refused(call: ActiveCall, refusal: Refusal) -> NoReturn:
    call.aside = call.run.journal.fields.get(ASIDE)
    if refusal.kind == "taken":
        raise Busy
    raise RuntimeError(f"the call could not be set aside: {refusal.kind} {refusal.detail}")


async def set_aside(call: ActiveCall, approval: Approval | None) -> None:
    """Tell the caller that the call is held, or else accepted."""
    effects, request, now = Effects(), call.request, call.connection.link.now()
    result = CallResult.unfinished("held" if approval else "pending", **call.ids)
    state, body = "held" if approval else "queued", result.model_dump_json()
    take_record(effects, call, WAITING)
    calls.set_aside(effects, request.call_id, state, result=body, request=request.model_dump_json())
    if approval:
        calls.hold(effects, request.call_id, now, now + approval.expires)
        calls.close_on_cancel(effects, call.run.id, request.call_id, call.run.envelope)
        reports.announce_held(effects, call, now + approval.expires)
    reports.add_audit(effects, call, result)
    replies.tell(effects, call, body)
    if refusal := await call.run.journal.write(effects):
        _refused(call, refusal)
    call.claim = None


async def await_decision(call: ActiveCall) -> calls.CallRecord | None:
    """The record of a call that was set aside, once it is not held, has expired or is cancelled."""
    link, id = call.connection.link, call.request.call_id
    news, what = News(call, id), f"approval of call {id} to {call.request.tool}"
    while (record := await calls.read(link, id)) and record.state == "held":
        if link.now() >= record.expires:
            break
        seen = record.result.model_dump_json().encode()
        if await news.next(what, seen, until=record.expires) == _CANCELLED:
            break
    return record

"""Approving or denying held calls, and clearing calls whose outcome is unknown."""

import asyncio
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, Field

from chalkbus.core.calls import ApprovalDecision, AuditRecord, Caller, CallResult, ToolError
from chalkbus.core.messages import digest
from chalkbus.store.calls import audit, calls
from chalkbus.store.calls.calls import CallRecord
from chalkbus.store.delivery.effects import Effects
from chalkbus.store.redis.link import Link
from chalkbus.tools.policy.access import FILE, Access
from chalkbus.tools.policy.policy import approval_for, is_admin


class HeldCall(BaseModel):
    id: str
    revision: str = Field(description="Changes if the call is held again under the same id.")
    tool: str
    params: dict[str, Any]  # exactly what will be sent, and so not masked
    caller: str
    user: str | None
    pipeline: str | None
    trace_id: str
    time: float
    expires: float


def revision_of(record: CallRecord) -> str:
    """An idempotency key keeps its call id, and may come again with other arguments."""
    return digest(record.run)[:8]


async def held_calls(link: Link, only: Callable[[CallRecord], bool] = bool) -> list[HeldCall]:
    """The calls that wait for a decision, oldest first."""
    records = await asyncio.gather(*(calls.read(link, id) for id in await calls.held(link)))
    found = [
        HeldCall(
            id=request.call_id,
            revision=revision_of(record),
            tool=request.tool,
            params=request.params,
            caller=request.caller.name,
            user=request.caller.user,
            pipeline=request.step.pipeline if request.step else None,
            trace_id=record.result.trace_id,
            time=record.time,
            expires=record.expires,
        )
        for record in records
        if record and record.state == "held" and (request := record.request) and only(record)
    ]
    return sorted(found, key=lambda one: one.time)


async def decide(
    link: Link,
    access: Access,
    call_id: str,
    verdict: Literal["approved", "denied"],
    *,
    by: Caller,
    reason: str = "",
    revision: str | None = None,
    withdraw: bool = False,
) -> ApprovalDecision:
    """Approve or deny a held call. With `revision`, only if it is still the one that was shown.

    A denial stands for the call's repeats too, unless it is made with `withdraw`.
    Raises PERMISSION_DENIED, UNKNOWN_CALL, CONFLICT, APPROVAL_EXPIRED or ALREADY_DECIDED.
    """
    check_decider(access, by)
    record = await _read(link, call_id)
    own = by.kind != "operator" and by.name == record.caller.name
    if own and (verdict == "approved" or not is_admin(access, by)):
        raise ToolError("PERMISSION_DENIED", f"{by.name} cannot decide its own call")
    if not may_decide(access, by, record):
        message = f"{by.name} is not among the approvers of this call ({FILE})"
        raise ToolError("PERMISSION_DENIED", message)
    shown = revision_of(record) if revision is None else revision
    if record.state == "held" and shown == revision_of(record):
        decision = ApprovalDecision(
            verdict=verdict, by=by.name, reason=reason[:1000], time=link.now()
        )
        pending = CallResult.unfinished("pending", call_id, record.result.trace_id)
        effects = audited(link, call_id, record, verdict, by, decision.reason)
        if withdraw:
            calls.withdraw(effects, call_id)
        if await calls.decide(link, record, decision, pending, effects):
            return decision
        record = await _read(link, call_id)
    if shown != revision_of(record):
        message = f"call {call_id} was sent again since it was shown: look at its arguments again"
        raise ToolError("CONFLICT", message)
    earlier = record.decision
    if earlier and earlier.by:
        message = f"call {call_id} was already {earlier.verdict} by {earlier.by}"
        raise ToolError("ALREADY_DECIDED", message)
    if record.cancelled:
        raise ToolError("ALREADY_DECIDED", f"call {call_id} was cancelled")
    if earlier or record.state == "held":
        raise ToolError("APPROVAL_EXPIRED", f"call {call_id} was not decided in time")
    raise ToolError("UNKNOWN_CALL", f"call {call_id} was never held")


def check_decider(access: Access, by: Caller) -> None:
    """Raises PERMISSION_DENIED unless there are calls that this caller may decide."""
    if not (is_admin(access, by) or any(by.name in one.approvers for one in access.approvals)):
        raise ToolError("PERMISSION_DENIED", f"{by.name} is not an admin or an approver ({FILE})")


def may_decide(access: Access, by: Caller, record: CallRecord) -> bool:
    """The entry that holds a call under the present policy names its approvers."""
    if is_admin(access, by):
        return True
    if record.request:
        entries = [one] if (one := approval_for(access, record.request)) else []
    else:  # it has ended, so an approver is only told who decided it
        entries = [one for one in access.approvals if fnmatchcase(record.tool, one.tool)]
    return by.name != record.caller.name and any(by.name in one.approvers for one in entries)


async def clear_unknown(link: Link, access: Access, call_id: str, *, by: Caller) -> None:
    """Forget an unknown outcome, once a person has looked, so that a repeat runs."""
    record = await read_as_admin(link, access, call_id, by)
    if not await calls.clear(link, call_id, audited(link, call_id, record, "cleared", by, "")):
        message = f"the outcome of call {call_id} is not unknown: it is {record.result.status}"
        raise ToolError("ALREADY_DECIDED", message)


async def read_as_admin(link: Link, access: Access, call_id: str, by: Caller) -> CallRecord:
    if not is_admin(access, by):
        raise ToolError("PERMISSION_DENIED", f"{by.name} is not an admin ({FILE})")
    return await _read(link, call_id)


async def _read(link: Link, call_id: str) -> CallRecord:
    if not (record := await calls.read(link, call_id)):
        raise ToolError("UNKNOWN_CALL", f"no call has the id '{call_id[:100]}', or it has expired")
    return record


def audited(
    link: Link, call_id: str, record: CallRecord, outcome: str, by: Caller, reason: str
) -> Effects:
    effects, caller = Effects(), record.caller
    entry = AuditRecord(
        time=round(link.now(), 3),
        call_id=call_id,
        trace_id=record.result.trace_id,
        caller=caller.name,
        user=caller.user,
        session=caller.session,
        tool=record.tool,
        outcome=outcome,
        decided_by=by.name,
        reason=reason or None,
    )
    audit.add(effects, entry)
    return effects

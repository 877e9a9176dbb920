"""The effects of runs and tasks: the arguments of lib/run_effects.lua. `run` is a run's id."""

from collections.abc import Iterable, Mapping
from itertools import chain

from chalkbus.core.messages import FullEnvelope
from chalkbus.store.delivery.effects import Effects, milliseconds
from chalkbus.store.redis.link import Arg


def open_journal(effects: Effects, run: str, trace_id: str) -> None:
    """Tie the journal to the committing delivery. It must come before any other effect here."""
    effects.add(b"open_journal", run, trace_id)


def checkpoint(
    effects: Effects, run: str, step: str, value: bytes, notes: bytes, span: str
) -> None:
    """Refuses with "stored" when the step has a result already."""
    effects += (b"checkpoint", b"5", run, step, value, span, notes)


def step_span(effects: Effects, line: str) -> None:
    """Record a step for its trace. inspection/spans.py makes the line, and reads it."""
    effects.add(b"step_span", line)


def put(effects: Effects, run: str, fields: Mapping[str, bytes]) -> None:
    for name, value in fields.items():
        effects.command("HSETNX" if name.startswith("r:") else "HSET", f"once:{run}", name, value)


def forget(effects: Effects, run: str, names: Iterable[str]) -> None:
    for name in names:
        effects.command("HDEL", f"once:{run}", name)


def pin(effects: Effects, run: str, key: str, ttl: float) -> None:
    """Keep a key for as long as the run lasts, and for `ttl` after that."""
    effects.add(b"pin", run, key, milliseconds(ttl))


def signal(effects: Effects, run: str, step: str, body: bytes | str) -> None:
    """Give a wait its result, unless it has one, and wake its run."""
    effects.add(b"signal", run, step, body)


def listen(effects: Effects, run: str, step: str, inbox: str, prefix: str) -> None:
    """Have the wait's result sent to this inbox. Its ticket is the prefix and the step."""
    effects.add(b"listen", run, step, f"{inbox}/{prefix}")


def unregister(effects: Effects, run: str, step: str) -> None:
    effects.add(b"unregister", run, step)


def await_task(effects: Effects, run: str, task_id: str) -> None:
    """Signal the step named `task_id` with that task's answer, now or when it comes."""
    effects.add(b"await_task", run, task_id)


def await_mail(
    effects: Effects, deadline: float, *, run: str, step: str, agent: str, match: str, since: str
) -> None:
    effects.add(b"await_mail", run, step, agent, match, f"{since} {milliseconds(deadline)}")


def await_cancel(effects: Effects, run: str, step: str, envelope: FullEnvelope) -> None:
    effects.add(b"await_cancel", run, step, envelope.trace_id, envelope.tasks)


def keep_mail(effects: Effects, run: str, agent: str, since: int) -> None:
    """Keep the agent's mail from `since`, in milliseconds, for as long as the run lasts."""
    effects.add(b"keep_mail", run, agent, since)


def file_mail(effects: Effects, agent: str, match: str, place: str, payload: bytes) -> None:
    effects.add(b"file_mail", agent, match, place, payload)


def leave_lane(effects: Effects) -> None:
    """The next message with this one's key may start. Only a worker's step knows this effect."""
    effects.add(b"leave_lane")


def emit(
    effects: Effects,
    run: str,
    scope: str,
    source: tuple[str, str, str],
    event: tuple[str, bytes],
    ttl: float,
    most: int,
) -> None:
    """`source` is the trace, the agent and the tasks. `event` is the type and the payload."""
    effects.add(b"emit", run, scope, *source, *event, milliseconds(ttl), most)


def confirm_events(effects: Effects, run: str, scope: str) -> None:
    effects.command("HDEL", f"unconfirmed:{run}", scope)


def reset_events(effects: Effects, run: str, scopes: Iterable[str]) -> None:
    effects.add(b"reset_events", run, *scopes)


def need_new_task(effects: Effects, task_id: str) -> None:
    """Refuses with "duplicate", and the task's trace id, when it exists."""
    effects.add(b"new_task", task_id)


def open_task(effects: Effects, task_id: str, ttl: float, **fields: Arg) -> None:
    """Make the message that was just added one whose status can be looked up."""
    effects.add(b"open_task", task_id, milliseconds(ttl), *chain(*fields.items()))


def extend_task(effects: Effects, task_id: str, deadline: float) -> None:
    """Its asker, which has pinned it, waits for it again."""
    effects.command("HSET", f"task:{task_id}", "deadline", milliseconds(deadline))


def reply(effects: Effects, request: FullEnvelope, body: bytes | str) -> None:
    """Send `body` to whoever waits on the request, if anyone does."""
    if request.reply:
        effects.add(b"reply", request.reply, body, request.run)


def answer(
    effects: Effects, question: FullEnvelope, body: bytes | str, *, unless_answerer: bool = False
) -> None:
    """Reply and end the task. `unless_answerer` leaves that to an agent that answers the topic."""
    effects.add(b"answer", question.reply, body, question.run, int(unless_answerer))

"""`ctx.wait_for`. An agent files each message that it may wait for, and its runs take them."""

from functools import partial
from typing import TypeVar

from chalkbus.core.errors import ConfigError
from chalkbus.core.messages import Message, digest, entry_order, load_message
from chalkbus.runs.run import Run
from chalkbus.runs.waiting.waits import Wait
from chalkbus.store.delivery import progress
from chalkbus.store.delivery.effects import Effects
from chalkbus.store.runs import journals, writes

M = TypeVar("M", bound=Message)


def keep_mail(run: Run) -> None:
    """Begin a run: what is published after its message is kept for it, also over a redrive."""
    if "since" not in run.journal.fields:
        run.journal.open()
        run.journal.put("since", (place := _place(run)).encode())
        writes.keep_mail(run.journal.pending, run.id, run.first_name, int(place[:15]))


async def file_mail(run: Run, message: Message) -> None:
    agent, effects = run.first_name, Effects()
    key = getattr(message, message.__key__) if message.__key__ else None
    matches = [
        _match(agent, kind, key) for kind in run.declaration.waits_for if isinstance(message, kind)
    ]
    for match in matches:
        writes.file_mail(effects, agent, match, _place(run), run.host.fields[b"payload"])
    await run.write(effects)
    for match in matches:
        await journals.offer_mail(run.connection.link, agent, match)


def let_next_be_filed(run: Run) -> None:
    """Awaited messages are filed one at a time for each key. The runs that they start are not."""
    if run.declaration.is_awaited(run.envelope.topic):
        writes.leave_lane(effects := Effects())
        run.write(effects)


async def wait_for(run: Run, kind: type[M], key: object, timeout: float | None) -> M | None:
    run.check_durable("wait_for")
    agent, name, link = run.declaration.agent, kind.__name__, run.connection.link
    if kind not in run.declaration.waits_for:
        raise ConfigError(
            f"{agent} ({run.declaration.place}) waits for {name}: add it to waits_for="
        )
    if (key is None) != (kind.__key__ is None):
        cure = f"pass the {kind.__key__} as key=" if kind.__key__ else "its class names no key="
        raise ConfigError(f"{agent} ({run.declaration.place}) waits for {name}: {cure}")
    match, since = _match(run.first_name, kind, key), run.journal.fields["since"].decode()
    step = run.journal.find(run.branches.current(), ("wait", match), b"", "always").step
    step = step[:16]  # with the run's id it then fits a small hash of Redis, in half the room

    async def late(deadline: float) -> bool:
        own = str(key) if kind.__key__ else ""
        return not await progress.key_caught_up(link, agent, kind.__topic__, own, deadline)

    what = name if key is None else f"{name} with the key '{str(key)[:100]}'"
    watch = partial(
        writes.await_mail, run=run.id, step=step, agent=run.first_name, match=match, since=since
    )
    body = await run.waits.wait(Wait(step, what, timeout, watch=watch, late=late))
    return load_message(kind, body) if body else None


def _match(agent: str, kind: type[Message], key: object) -> str:
    return digest(agent, kind.__topic__, kind.__name__, str(key) if kind.__key__ else "")[:24]


def _place(run: Run) -> str:
    """Sorts the messages of all the agent's topics in the order of their publishing."""
    time, sequence = entry_order(run.host.entry)
    order = run.host.fields.get(b"order", b"")[:15]
    return f"{time:015d}-{int(order) if order.isdigit() else 0:015d}-{sequence:06d}"

"""Calls a handler (async or not, a generator or not), and publishes what it returns."""

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from chalkbus.agents.context import Context
from chalkbus.agents.middleware import active, run_through
from chalkbus.agents.signature import Signature
from chalkbus.agents.sync_context import SyncContext
from chalkbus.core.errors import Reject
from chalkbus.core.messages import Message
from chalkbus.core.tracing import adopt_spans
from chalkbus.core.user_code.logs import log_fields
from chalkbus.core.user_code.resources import provide
from chalkbus.core.user_code.threads import run_in_thread
from chalkbus.runs.answers import pack_answer
from chalkbus.runs.run import Run
from chalkbus.runs.waiting.mail import file_mail, keep_mail, let_next_be_filed
from chalkbus.store.runs import writes
from chalkbus.store.runs.tasks import read_task

Handler = Callable[[Any, Run], Coroutine[Any, Any, None]]
# Takes the function's arguments, and the message that middleware is shown.
Invoker = Callable[[dict[str, Any], Run, Message], Awaitable[Any]]
# The id of a gather's sub-task: the gather, the round and the place. A result has it as its parent.
SUB_TASK = re.compile(r"([0-9a-f]{8})\.([0-9a-f]{24})\.(\d{1,9})", re.ASCII)

_SEVERAL = (list, tuple)


class Undeliverable(Reject):
    """A rejection by the bus itself. `kind` becomes the dead letter's reason."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def invoker(function: Callable[..., Any], signature: Signature, concurrency: int) -> Invoker:
    """Something that calls `function` inside the middleware, with its context and resources."""
    context, needs = signature.context, signature.needs
    call = _as_async(function)
    # A plain wrapper over an `async def` runs on a thread, but the body runs on the loop.
    blocks = not _is_async(function) and (
        signature.sync_context or not _is_async(inspect.unwrap(function))
    )

    def invoke(arguments: dict[str, Any], run: Run, message: Message) -> Awaitable[Any]:
        # Both of these last until the try ends, since its context variables are its own.
        agent, envelope = run.declaration.agent, run.envelope
        log_fields.set({"agent": agent, "trace_id": envelope.trace_id})
        adopt_spans(envelope.trace_id, envelope.id, agent)
        layers = active.get()
        if needs:
            arguments = arguments | provide(needs)
        if not (context or layers):
            return call(**arguments)
        run.slots, ctx = concurrency, Context(run)
        if context:
            view = SyncContext(ctx, asyncio.get_running_loop()) if blocks else ctx
            arguments = arguments | {context: view}
        if not layers:
            return call(**arguments)
        return run_through(layers, message, ctx, partial(call, **arguments))

    return invoke


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _as_async(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """What a generator yields becomes a list. Blocking code runs on a thread."""
    if inspect.iscoroutinefunction(function) and not hasattr(function, "__wrapped__"):
        return function

    def blocking(arguments: dict[str, Any]) -> Any:
        result = function(**arguments)
        return list(result) if isinstance(result, Iterator) else result

    is_async = _is_async(function)

    async def call(**arguments: Any) -> Any:
        result = function(**arguments) if is_async else await run_in_thread(blocking, arguments)
        while inspect.isawaitable(result):
            result = await result
        if isinstance(result, AsyncIterator):
            return [item async for item in result]
        return list(result) if isinstance(result, Iterator) else result

    return call


def publish_result(result: Any, run: Run) -> Message | list[Message] | None:
    """Publish what a handler returned: nothing, a message, or several."""
    if result is None:
        return None
    if not isinstance(result, _SEVERAL):
        run.publish(result)
        return result  # type: ignore[no-any-return]
    messages = [message for message in result if message is not None]
    for message in messages:
        run.publish(message)
    return messages


def message_handler(invoke: Invoker, parameter: str | None) -> Handler:
    """The handler of `@agent` and `@every`. `parameter` takes the message, if any does."""

    async def handle(message: Message, run: Run) -> None:
        if run.envelope.reply and run.declaration.answers:
            await check_question(run)
        result = await invoke({parameter: message} if parameter else {}, run, message)
        answer = publish_result(result, run)
        if run.envelope.reply:
            send_answer(answer, run)

    return handle


def batch_handler(invoke: Invoker, parameter: str) -> Handler:
    """The handler of an agent that takes a list. A result for each message answers each asker."""

    async def handle(messages: Any, run: Run) -> None:
        if run.envelope.reply and run.declaration.answers:
            await check_question(run)
        result = await invoke({parameter: messages}, run, messages)
        _publish_batch_result(result, run)
        if not isinstance(result, _SEVERAL):
            result = [result] * len(messages)
        for index, member in enumerate(run.members):
            if member.reply:
                answer = result[index] if len(result) == len(messages) else None
                body = pack_answer(run.declaration.agent, answer)
                writes.answer(
                    run.effects, member, body, unless_answerer=not run.declaration.answers
                )

    return handle


def _publish_batch_result(result: Any, run: Run) -> None:
    """The item for a gather's sub-task continues that sub-task, which makes it its result."""
    one_each = isinstance(result, _SEVERAL) and len(result) == len(run.members)
    if not (one_each and any(map(SUB_TASK.fullmatch, [one.id for one in run.members]))):
        publish_result(result, run)
        return
    for message, member in zip(result, run.members, strict=True):
        if message is not None:
            run.publish(message, cause=member if SUB_TASK.fullmatch(member.id) else None)


def with_mail(handler: Handler) -> Handler:
    """For an agent with `waits_for`. It files those messages, and runs on the others."""

    async def handle(message: Message, run: Run) -> None:
        if isinstance(message, run.declaration.waits_for) and "since" not in run.journal.fields:
            await file_mail(run, message)
        if type(message) not in run.declaration.only_awaited:
            let_next_be_filed(run)
            keep_mail(run)
            await handler(message, run)
        elif run.envelope.reply:
            send_answer(None, run, is_answerer=False)

    return handle


def send_answer(
    answer: Message | list[Message] | None, run: Run, *, is_answerer: bool = True
) -> None:
    """A task whose topic nobody answers is done when its first agent has finished it."""
    body = pack_answer(run.declaration.agent, answer)
    unless_answerer = not (is_answerer and run.declaration.answers)
    writes.answer(run.effects, run.envelope, body, unless_answerer=unless_answerer)


async def check_question(run: Run) -> None:
    """Refuse a question if this agent is itself waiting on it, or its asker has timed out."""
    agent, askers = run.declaration.agent, run.envelope.askers.split(">")
    if agent in askers:
        raise Undeliverable("loop", f"agents ask each other: {' -> '.join([*askers, agent])}")
    link = run.connection.link
    if not 0 < run.envelope.deadline < link.now() or (
        run.declaration.durable and run.journal.has_waited
    ):
        return
    task = await read_task(link, run.envelope.reply.partition("/")[2])
    if not task or task.deadline < link.now():  # a retry of the asker extends it
        raise Undeliverable("expired", "its asker had stopped waiting before it could run")

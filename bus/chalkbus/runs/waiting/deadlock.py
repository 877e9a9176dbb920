"""Finds agents that wait for each other's answers with no slot left to give one.

A handler whose question is slow notes on the board whom it waits for, and then reads the others'
notes. It gives up only if no worker has claimed its question. Another handler's note may come
later, so it keeps looking, and doubles the pause each time.
"""

import asyncio
import os
from collections import Counter
from contextlib import suppress
from typing import Any

from chalkbus.board.board import BusBoard, Scope
from chalkbus.core.calls import ToolError
from chalkbus.core.errors import ChalkbusError
from chalkbus.publishing.connection import Connection
from chalkbus.store.delivery import progress
from chalkbus.store.delivery.leases import process_tag
from chalkbus.store.limits.limits import max_running
from chalkbus.store.runs.tasks import read_task

PATIENCE = 0.5  # seconds; a question that is answered sooner costs nothing here


class DeadlockGuard:
    """One try of a handler, which holds one of its worker's `slots` while it asks."""

    def __init__(self, connection: Connection, agent: str, delivery: str, slots: int) -> None:
        self._connection = connection
        self._agent = agent
        self._note = {"v": 1, "process": process_tag(os.getpid()), "in": delivery, "slots": slots}

    async def wait(
        self, replies: asyncio.Queue[bytes], task_id: str, topic: str, to: str | None, ttl: float
    ) -> bytes:
        """The first reply. Raises `ToolError` once it is certain that none can come."""
        pause = PATIENCE
        if (reply := await _reply_within(replies, pause)) is not None:
            return reply
        link, notes = self._connection.link, self._notes(self._agent)
        awaited = [to] if to else await progress.answerers(link, topic)
        try:
            await notes.set(task_id, self._note | {"for": awaited}, ttl=ttl)
            while reply is None:
                if await self._unclaimed(task_id) and (stuck := await self._stuck(awaited)):
                    raise ToolError("DEADLOCK", _explain(self._agent, stuck), retryable=True)
                pause *= 2
                reply = await _reply_within(replies, pause)
            return reply
        finally:
            with suppress(ChalkbusError):  # it expires anyway
                await notes.delete(task_id)

    def _notes(self, agent: str) -> BusBoard:
        return BusBoard(self._connection, Scope.of("asking", agent))

    async def _unclaimed(self, task_id: str) -> bool:
        task = await read_task(self._connection.link, task_id)
        return task is not None and task.state == "waiting"

    async def _stuck(self, awaited: list[str]) -> list[str]:
        """Every agent that the answer depends on, if none of them has a slot that can move."""
        reached = list(awaited)
        for agent in reached:
            notes = list((await self._notes(agent).list()).values())
            tokens = await progress.live_tokens(self._connection.link, agent)
            # A note may outlive its process, so only those of live workers count.
            workers = Counter(f"{token.rpartition(':')[0]}:" for token in tokens)
            notes = [note for note in notes if note["process"] in workers]
            allowed = await max_running(self._connection.link, agent)
            at_limit = allowed is not None and len({note["in"] for note in notes}) >= allowed
            if not notes or not (at_limit or all(_full(notes, *one) for one in workers.items())):
                return []
            reached += sorted({name for note in notes for name in note["for"]} - {*reached})
        return reached


async def _reply_within(replies: asyncio.Queue[bytes], seconds: float) -> bytes | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await replies.get()
    return None


def _full(notes: list[Any], process: str, workers: int) -> bool:
    slots = {note["in"]: note["slots"] for note in notes if note["process"] == process}
    return bool(slots) and len(slots) >= workers * max(slots.values())


def _explain(asker: str, stuck: list[str]) -> str:
    return (
        f"agents ask each other: {asker} waits for {stuck[0]}, and every handler of "
        f"{' and '.join(sorted(stuck))} waits for an answer from among them; "
        "publish in one direction in place of asking"
    )

"""One reader per process for all the replies that it waits on."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from chalkbus.core.background import detached_task, stop_tasks
from chalkbus.core.errors import ChalkbusError
from chalkbus.core.messages import new_id
from chalkbus.store.redis.link import Link
from chalkbus.store.runs import inboxes

_TRIM_EVERY = 200


class Inbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.name = new_id()
        self._waiting: dict[str, asyncio.Queue[bytes]] = {}
        self._listeners = count()
        self._reader: asyncio.Task[None] | None = None

    def new_prefix(self) -> str:
        """Sets one listener's tickets apart from those of all others in the process."""
        return f"{next(self._listeners):x}:"

    @contextmanager
    def expect(self, ticket: str, prefix: str = "") -> Iterator[tuple[str, asyncio.Queue[bytes]]]:
        """The address to put in a request, and the queue on which its replies arrive.

        The queue also gets what is sent to the ticket with `prefix` before it.
        """
        if self._reader is None:
            self._reader = detached_task(self._read())
        self._waiting[ticket] = self._waiting[prefix + ticket] = replies = asyncio.Queue[bytes]()
        try:
            yield f"{self.name}/{ticket}", replies
        finally:
            # A try that was given up may end after the next one has taken over its ticket.
            for name in (ticket, prefix + ticket):
                if self._waiting.get(name) is replies:
                    del self._waiting[name]

    async def close(self) -> None:
        if self._reader:
            # It has nothing to clean up, so a cancellation that is lost may be repeated at once.
            await stop_tasks(self._reader, grace=0.02)
            with suppress(ChalkbusError):  # it expires anyway
                await inboxes.delete_inbox(self._link, self.name)

    async def _read(self) -> None:
        after, untrimmed = "0-0", 0
        while True:
            try:
                for entry, ticket, body in await inboxes.read_inbox(self._link, self.name, after):
                    after, untrimmed = entry, untrimmed + 1
                    if replies := self._waiting.get(ticket):
                        replies.put_nowait(body)
                await asyncio.sleep(0)  # the askers go first
                if untrimmed >= _TRIM_EVERY:
                    await inboxes.trim_inbox(self._link, self.name, after)
                    untrimmed = 0
            except ChalkbusError:
                # Replies wait in the stream, and each asker has its own deadline.
                await asyncio.sleep(0.1)

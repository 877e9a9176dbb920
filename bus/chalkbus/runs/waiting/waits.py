"""The one way to wait. A signal gives the result, and a durable run is suspended meanwhile."""

import asyncio
import heapq
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from chalkbus.core.background import detached_task
from chalkbus.runs.branches import StepLog
from chalkbus.store.delivery.effects import Effects, Refusal, milliseconds
from chalkbus.store.runs import journals, writes

if TYPE_CHECKING:
    from chalkbus.runs.run import Run

NEVER = 9e9  # the deadline of a wait that has none, in seconds since the epoch
_OTHER_WORK = 10.0  # seconds for which work outside a step keeps a waiting run in memory
_TICKS = 6  # turns of the event loop in which a result reaches the code that awaits it


@dataclass
class Wait:
    """`step` names it on every try. `what` says to people what it waits for.

    start    adds the effects that begin it, given the reply address and the deadline
    refused  gives the wait's result if those are refused, or raises
    watch    adds the effects that have it signalled. They are repeated on each try
    late     says whether a result may still be on its way, when the deadline has passed
    guard    awaits the result in its place
    """

    step: str
    what: str
    timeout: float | None
    start: Callable[[Effects, str, float], Awaitable[None]] | None = None
    refused: Callable[[Refusal], bytes] | None = None
    watch: Callable[[Effects, float], None] | None = None
    late: Callable[[float], Awaitable[bool]] | None = None
    guard: Callable[[asyncio.Queue[bytes]], Awaitable[bytes]] | None = None
    prompt: bool = False  # whether the result mostly comes within moments
    keeps_slot: bool = False  # whether it counts as running, so that the agent's limits bound it
    until: float = field(default=NEVER, init=False)
    ended: float = field(default=0, init=False)  # when the result came

    @property
    def fields(self) -> list[str]:
        return [f"r:{self.step}", f"w:{self.step}"]


class Waits:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._durable = run.declaration.durable
        self._waiting: dict[asyncio.Task[Any], tuple[Wait, StepLog | None]] = {}
        # Other runs, and other tries of this one, have waits with the same names.
        self._prefix = run.connection.inbox.new_prefix()
        self._changed = 0.0  # when a wait last began or ended
        self._watcher: asyncio.Task[None] | None = None
        self._results: list[tuple[int, int, asyncio.Future[None]]] = []
        self._releasing = False
        self.last_result = 0.0  # when the latest wait ended, by Redis's clock

    async def wait(self, wait: Wait) -> bytes:
        """The result, which is empty if the deadline passed."""
        run, journal = self._run, self._run.journal
        if self._durable:
            journal.keep_provisional()
            await run.commit_so_far()
        wait.until = float(journal.fields.get(f"w:{wait.step}", NEVER))
        result = journal.fields.get(f"r:{wait.step}") or await self._await_result(wait)
        when, _, body = (await run.connection.link.blobs.load(result)).partition(b" ")
        wait.ended = int(when) / 1000
        self.last_result = max(self.last_result, wait.ended)
        if self._durable and run.branches.tasks:
            await self._in_order(int(when))
        return body

    def close(self) -> None:
        """The try is over. A thread's wait has no other way to hear of it."""
        for task in (*self._waiting, self._watcher):
            if task and task is not asyncio.current_task():
                task.cancel()

    async def _await_result(self, wait: Wait) -> bytes:
        run, journal, link = self._run, self._run.journal, self._run.connection.link
        effects, begun = Effects(), journal.fields.get(f"w:{wait.step}")
        deadline = NEVER if wait.timeout is None else min(link.now() + wait.timeout, NEVER)
        wait.until = deadline = float(begun or round(deadline, 3))
        if not (wait.start or wait.watch):
            return await self._sleep(wait, is_new=not begun)
        with run.connection.inbox.expect(wait.step, self._prefix) as (address, replies):
            if wait.start and not begun:
                await wait.start(effects, address, deadline)
            if self._durable and not begun:
                writes.put(effects, run.id, {f"w:{wait.step}": repr(deadline).encode()})
            if wait.watch:
                wait.watch(effects, deadline)
            writes.listen(effects, run.id, wait.step, run.connection.inbox.name, self._prefix)
            run.check_open()
            try:
                if refusal := await journal.write(effects):
                    assert wait.refused
                    return self._store(wait, wait.refused(refusal))
                result = await self._listen(wait, replies)
            except asyncio.CancelledError:
                if not run.closed:  # it lost a race, and must not take a later wait's message
                    writes.unregister(journal.pending, run.id, wait.step)
                    journal.flush()
                raise
        # A process of the first release replies to the inbox, and sends no signal.
        return result if result[:1].isdigit() else self._store(wait, result)

    def _store(self, wait: Wait, body: bytes, when: float = 0) -> bytes:
        result = b"%d %b" % (milliseconds(when or self._run.connection.link.now()), body)
        self._run.journal.put(f"r:{wait.step}", result)
        return result

    async def _sleep(self, wait: Wait, *, is_new: bool) -> bytes:
        if is_new:
            self._run.journal.put(f"w:{wait.step}", repr(wait.until).encode())
            self._run.journal.flush()
        await self._park(wait, asyncio.Queue())
        return b"%d " % milliseconds(wait.until)

    async def _listen(self, wait: Wait, replies: asyncio.Queue[bytes]) -> bytes:
        run, deadline, link = self._run, wait.until, self._run.connection.link
        while (result := await self._park(wait, replies)) is None:
            if not self._durable:
                return b"0 "
            if wait.late and await wait.late(deadline):
                wait.until = link.now() + min(max((link.now() - deadline) / 4, 0.05), 5)
                continue
            effects = Effects()
            writes.signal(effects, run.id, wait.step, b"")
            run.check_open()
            await run.journal.write(effects)
            return await journals.read_field(link, run.id, f"r:{wait.step}") or b"0 "
        return result

    async def _park(self, wait: Wait, replies: asyncio.Queue[bytes]) -> bytes | None:
        """None once `wait.until` has passed."""
        task, left = asyncio.current_task(), wait.until - self._run.connection.link.now()
        assert task
        if not replies.empty():
            return replies.get_nowait()
        if left <= 0 and self._durable:
            return None
        self._waiting[task] = (wait, self._run.branches.current().step)
        self._changed = time.monotonic()
        if self._durable and not self._watcher:
            self._watcher = detached_task(self._suspend_when_idle())
        try:
            async with asyncio.timeout(left):
                return await (wait.guard(replies) if wait.guard else replies.get())
        except TimeoutError:
            return None
        finally:
            del self._waiting[task]
            self._changed = time.monotonic()

    async def _in_order(self, when: int) -> None:
        """Hand results over singly and oldest first, so that a replay decides a race alike."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._results, (when, self._run.branches.root.count("result"), turn))
        if not self._releasing:
            self._releasing = True
            self._release(_TICKS)
        await turn

    def _release(self, ticks: int) -> None:
        if not ticks:
            if not self._results:
                self._releasing = False
                return
            if not (turn := heapq.heappop(self._results)[2]).done():
                turn.set_result(None)
        asyncio.get_running_loop().call_soon(self._release, (ticks or _TICKS + 1) - 1)

    async def _suspend_when_idle(self) -> None:
        run, pause = self._run, 0.002
        while self._waiting:
            for _ in range(_TICKS):
                await asyncio.sleep(0)
            if self._is_idle():
                if run.has_uncommitted:
                    await run.commit_so_far()
                    continue
                if run.branches.has_timeout():
                    run.log.warning(
                        "a timeout of asyncio cannot fire while the run is suspended: "
                        "pass timeout= to the wait itself"
                    )
                waits = [wait for wait, _ in self._waiting.values()]
                what = ", ".join(dict.fromkeys(wait.what for wait in waits))
                if run.envelope.tasks:  # its task's events may be those of other agents
                    run.events.pin(run.journal.pending)
                run.suspend(min(one.until for one in waits), what, [one.step for one in waits])
                return
            await asyncio.sleep(pause := min(pause * 1.5, 0.1))
        self._watcher = None

    def _is_idle(self) -> bool:
        run, waits = self._run, self._waiting.values()
        if not waits or self._releasing or any(wait.keeps_slot for wait, _ in waits):
            return False
        # A replay costs more the longer the journal is, so a longer stay in memory pays.
        linger = min(0.02 + len(run.journal.fields) / 20_000, 0.5)
        quiet, soon = time.monotonic() - self._changed, run.connection.link.now() + linger
        if any((wait.prompt and quiet < linger) or wait.until < soon for wait, _ in waits):
            return False
        waiting_steps = {log for _, step in waits if step for log in step.with_outer()}
        if not run.steps_running <= waiting_steps:
            self._changed = time.monotonic()
            return False
        return quiet > _OTHER_WORK or not run.branches.others_work(set(self._waiting))

"""A worker's time under one lease. Whatever finished during a round trip is settled in the next."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from chalkbus.agents.agent import Definition
from chalkbus.board.conflicts import ConflictQueue
from chalkbus.core.background import race
from chalkbus.core.calls import connector_topic
from chalkbus.core.errors import BusUnavailable, ChalkbusError
from chalkbus.core.telemetry import get_logger, observe
from chalkbus.publishing.connection import Connection
from chalkbus.store.delivery.effects import Effects, Refusal
from chalkbus.store.delivery.leases import Lease, StepResult, StreamWatcher
from chalkbus.store.redis.link import Arg
from chalkbus.store.runs.journals import find_cancelled
from chalkbus.worker.batches import Batch, delivery_class
from chalkbus.worker.delivery import Delivery
from chalkbus.worker.quarantine import Quarantine
from chalkbus.worker.slots import Slots
from chalkbus.worker.uploads import Uploads

# One script holds Redis while it runs, so what it claims and settles is bounded.
_BATCH = 500
_BATCH_BYTES = 2 * 1024 * 1024
_BATCH_ARGUMENTS = 3800  # more would have to be packed, which costs: see fit_arguments
_HEARTBEAT = 0.4  # seconds between steps while handlers run, which is how a cancel is heard of


@dataclass(slots=True)
class _Write:
    """Effects of a try that is still running."""

    delivery: Delivery
    effects: Effects
    commit: bool
    done: asyncio.Future[Refusal | None]


class ClaimLoop:
    def __init__(self, connection: Connection, agent: Definition, started: float) -> None:
        declaration, options = agent.declaration, agent.options
        topics = list(declaration.reads)
        # Awaited messages with one key are filed in the order in which they were published.
        ordered = [one for one in topics if options.ordered or declaration.is_awaited(one)]
        unlimited = [one for one in topics if not declaration.is_limited(one)]
        self.connection = connection
        self.agent = agent
        self.lease = Lease(
            agent.name, topics, connection.settings.lease, ordered, unlimited, started
        )
        self.slots = Slots(options.timeout, self._wait_in_queue, self._finish)
        self.steps = 0
        self.claimed = 0
        self.due: float | None = None  # of the next retry or timer, by Redis's clock
        self.quiet = asyncio.Event()  # it holds nothing, and found nothing to claim
        self._loop = asyncio.get_running_loop()
        self._log = get_logger(agent=agent.name)
        self._watcher = StreamWatcher(connection.link, topics)
        self._held: dict[tuple[str, str], Delivery] = {}
        self._writes: list[_Write] = []
        self._finished: list[Delivery] = []
        self._quarantine = Quarantine()
        self._conflicts = ConflictQueue(connection.link)
        self._uploads = Uploads(connection.link.blobs, self._log)
        self._draining = False
        self._may_have_work = True  # there may be something to claim
        self._must_step = False
        self._cancels = b""  # the version up to which running handlers have been checked
        self._work = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._heartbeat: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Work until drained. Raises `LeaseLost`."""
        try:
            await race(self._settle_and_claim(), self._watch())
        finally:
            self.slots.close()
            self._uploads.close()
            for pending in (self._timer, self._heartbeat, *(one.done for one in self._writes)):
                if pending:
                    pending.cancel()

    def drain(self) -> None:
        """Finish what is running, and claim no more."""
        self._draining = True
        self._work.set()

    def look_for_work(self) -> None:
        self._may_have_work = True
        self.quiet.clear()
        self._caught_up.clear()
        self._work.set()

    def check_lease(self) -> None:
        """Take a step even with no free slot: the lease seems lost, and a step will tell."""
        self._must_step = True
        self._work.set()

    def write(
        self, delivery: Delivery, effects: Effects, commit: bool
    ) -> asyncio.Future[Refusal | None]:
        one = _Write(delivery, effects, commit, self._loop.create_future())
        if self.connection.link.blobs.url:
            self._uploads.before(delivery, effects, partial(self._queue, one), one.done.cancel)
        else:
            self._writes.append(one)
            self._work.set()
        return one.done

    def end_early(self, delivery: Delivery) -> None:
        self.slots.interrupt(delivery)
        self._finish(delivery)

    def _finish(self, delivery: Delivery) -> None:
        if self.connection.link.blobs.url:
            self._uploads.before(delivery, delivery.effects, partial(self._queue, delivery))
        else:
            self._finished.append(delivery)
            self._work.set()

    def _queue(self, one: _Write | Delivery) -> None:
        if isinstance(one, _Write):
            self._writes.append(one)
        else:
            self._finished.append(one)
        self._work.set()

    async def _settle_and_claim(self) -> None:
        quarantine = self._quarantine
        while True:
            self._work.clear()
            writes, batch = self._next_batch()
            active = len(self._held) - len(batch) - len(quarantine.waiting)
            if self._draining and not batch and not active:
                return
            starting = None if active else quarantine.next(draining=self._draining)
            closed = self._draining or quarantine
            want = 0 if closed else min(self.agent.options.concurrency - active, _BATCH)
            if batch or writes or starting or self._must_step or (want and self._may_have_work):
                await self._step(writes, batch, want)
                if starting:
                    self.slots.start(starting)
                if not self._finished:
                    # Handlers that need no waiting finish now, and join the next step together.
                    await asyncio.sleep(0)
            else:
                await self._rest()

    async def _rest(self) -> None:
        if not self._may_have_work:
            self._caught_up.set()
            if not self._held:
                self.quiet.set()
        if self._held and not self._heartbeat:
            self._heartbeat = self._loop.call_later(_HEARTBEAT, self._beat)
        await self._work.wait()

    def _beat(self) -> None:
        self._heartbeat = None
        if self._held:
            self.check_lease()

    def _next_batch(self) -> tuple[list[_Write], list[Delivery]]:
        """A delivery is never settled ahead of its own writes."""
        room, arguments, count = _BATCH_BYTES, _BATCH_ARGUMENTS, 0
        while count < len(self._writes) and room > 0 and arguments > 0:
            effects = self._writes[count].effects
            room, arguments, count = room - effects.size, arguments - len(effects) - 5, count + 1
        writes, self._writes = self._writes[:count], self._writes[count:]
        batch = []
        for one in () if self._writes else self._finished:
            if room <= 0 or arguments <= 0:
                break
            batch.append(one)
            room -= one.run.size if one.run else 0
            arguments -= len(one.effects) + 5
        del self._finished[: len(batch)]
        return writes, batch

    async def _step(self, writes: list[_Write], batch: list[Delivery], want: int) -> None:
        settlements: list[Arg] = []
        for write in writes:
            one, verb = write.delivery, b"commit" if write.commit else b"write"
            span = one.span() if write.commit else one.envelope.trace_id
            settlements += (verb, one.topic, one.entry, span, len(write.effects))
            settlements += write.effects
        for one in batch:
            settlements += one.settlement(self.lease)
        counts = Counter[str]()
        if timed := [one.seconds for one in batch if one.run]:
            observe(counts, "handler_seconds", self.agent.name, timed)

        self._may_have_work = self._must_step = False
        try:
            step = await self._send(settlements, counts, want, self._quarantine.name)
        except BaseException:
            self._writes += writes
            raise
        self.steps += 1

        ended = self._answer_writes(writes, step.refusals)
        for index, delivery in enumerate(batch, len(writes)):
            if index in step.refusals:
                ended.setdefault(delivery, step.refusals[index])
            else:
                del self._held[delivery.topic, delivery.entry]
                delivery.run = None  # the two refer to each other, which is work for the collector
                if delivery.conflict:
                    delivery.conflict.settled()
        for delivery, refusal in ended.items():
            await self._end_refused(delivery, refusal)
        if step.cancels != self._cancels:
            await self._interrupt_cancelled(step.cancels)
        self._accept(step)

    def _answer_writes(
        self, writes: list[_Write], refusals: dict[int, Refusal]
    ) -> dict[Delivery, Refusal]:
        """Returns the tries that a refusal has ended."""
        ended: dict[Delivery, Refusal] = {}
        for index, write in enumerate(writes):
            delivery, done, refusal = write.delivery, write.done, refusals.get(index)
            if refusal and (write.commit or refusal.kind in ("cancelled", "skipped")):
                ended.setdefault(delivery, refusal)
                delivery.abandon()
                self.slots.interrupt(delivery)
                self._uploads.cancel(delivery)
                done.cancel()
            elif not done.done():
                done.set_result(refusal)
        for one in self._writes if ended else ():
            if one.delivery in ended:
                one.done.cancel()
        if ended:
            self._writes = [one for one in self._writes if one.delivery not in ended]
            self._finished = [one for one in self._finished if one not in ended]
        return ended

    async def _end_refused(self, delivery: Delivery, refusal: Refusal) -> None:
        if conflict := delivery.conflict:
            conflict.settled()
        if refusal.kind != "cancelled":
            (self._admit if delivery.refused(refusal) else self._finish)(delivery)
            return
        del self._held[delivery.topic, delivery.entry]
        self._may_have_work = True
        if conflict:
            effects = Effects()
            conflict.leave_queues(effects, self.lease.holder(delivery.topic, delivery.entry))
            await self.connection.apply(effects)

    async def _interrupt_cancelled(self, version: bytes) -> None:
        # A connector ends its own calls, since a write that was sent must be reported.
        tools = connector_topic("")
        running = [one for one in self.slots.running() if not one.topic.startswith(tools)]
        with suppress(BusUnavailable):  # the next step brings the version again
            flows = [(one.envelope.trace_id, one.envelope.tasks) for one in running]
            found = await find_cancelled(self.connection.link, flows) if flows else []
            for delivery, cancelled in zip(running, found, strict=True):
                if cancelled and not delivery.verdict:
                    delivery.cancel()
            # One that is about to start has no envelope yet, and is checked after the next step.
            if not self.slots.queued:
                self._cancels = version

    async def _send(
        self, settlements: list[Arg], counts: Counter[str], want: int, alone: str
    ) -> StepResult:
        failures, limits = 0, self.agent.limits()
        while True:
            try:
                step = await self.lease.step(
                    self.connection.link, settlements, counts, want, alone, limits
                )
            except BusUnavailable as error:
                failures += 1
                if failures == 3:
                    self._log.warning("waiting for Redis", error=str(error))
                await asyncio.sleep(
                    min(0.01 * 2 ** min(failures, 5), 0.25) * random.uniform(0.5, 1)
                )
            else:
                if failures >= 3:
                    self._log.info("Redis is back")
                return step

    def _accept(self, step: StepResult) -> None:
        for name, last, claims in step.found:
            topic = name.decode()
            if last:
                self._watcher.seen(topic, last.decode())
            else:
                self._may_have_work = True
            kind = delivery_class(self.agent, topic)
            for claim in claims:
                delivery = (
                    Batch(self, topic, claim) if len(claim) > 5 else kind(self, topic, *claim)
                )
                # After a lost reply, the claims include what is running here already.
                if (
                    not self._draining
                    and self._held.setdefault((topic, delivery.entry), delivery) is delivery
                ):
                    self.claimed += 1
                    self._admit(delivery)
        self._must_step |= step.sorting and not self._draining
        if step.due != self.due or not self._timer:
            self._set_timer(step.due)

    def _admit(self, delivery: Delivery) -> None:
        if delivery.quarantined:
            self._quarantine.waiting.append(delivery)
        else:
            self.slots.start(delivery)

    def _set_timer(self, due: float | None) -> None:
        def ring() -> None:
            self._timer = None
            self.look_for_work()

        if self._timer:
            self._timer.cancel()
        self.due, self._timer = due, None
        if due is not None and due <= self.connection.link.now():
            self._may_have_work = True
        elif due is not None:
            delay = due - self.connection.link.now() + 0.001
            self._timer = self._loop.call_later(delay, ring)

    async def _watch(self) -> None:
        """While nothing is left to claim, wait for something new."""
        silences = 0
        while True:
            await self._caught_up.wait()
            try:
                silences += 1
                if not await self._watcher.wait(3) and silences < 5:
                    continue
            except ChalkbusError:
                await asyncio.sleep(0.1)  # a step finds out what it means, and reports it
            silences = 0
            self.look_for_work()

    async def _wait_in_queue(self, delivery: Delivery) -> None:
        assert delivery.conflict
        holder = self.lease.holder(delivery.topic, delivery.entry)
        await self._conflicts.wait(delivery.conflict, holder)

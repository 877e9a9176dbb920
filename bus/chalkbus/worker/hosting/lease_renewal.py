"""Renews leases from a thread of its own, so that a handler may block the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from chalkbus.core.background import race, stop_tasks
from chalkbus.core.errors import ChalkbusError
from chalkbus.core.telemetry import get_logger
from chalkbus.publishing.connection import Connection
from chalkbus.store.delivery.leases import Reaper, renew
from chalkbus.store.redis.link import Link
from chalkbus.store.topics.trimming import keep_room
from chalkbus.worker.hosting.worker import Worker

_HUNG_AFTER = 60.0  # seconds past a handler's timeout


async def reap(reaper: Reaper) -> None:
    for agent, recovered in await reaper.reap():
        get_logger(agent=agent).warning("a worker's lease lapsed", recovered=recovered)


async def _keep_room(link: Link) -> None:
    """Workers write past `maxmemory`, so they cannot count on a supervisor to make room."""
    pause = 0.25
    while True:
        await asyncio.sleep(pause)
        with suppress(ChalkbusError):  # the workers report an outage
            pause = await keep_room(link)


@contextmanager
def renew_leases(
    connection: Connection, workers: Sequence[Worker], hung: Callable[[], None]
) -> Iterator[None]:
    """`hung` is called, from the thread, once the loop is blocked far past a timeout."""
    main, own, done = asyncio.get_running_loop(), asyncio.new_event_loop(), asyncio.Event()
    lease = connection.settings.lease

    async def attempt(link: Link, reaper: Reaper) -> bool:
        """False if Redis was out of reach, which the workers report."""
        claim_loops = [claim_loop for worker in workers if (claim_loop := worker.claim_loop)]
        overdue = max((claim_loop.slots.overdue() for claim_loop in claim_loops), default=0)
        if overdue > _HUNG_AFTER:
            hung()
        if overdue:
            return True  # let the leases lapse, so that the messages move on
        try:
            async with asyncio.timeout(lease):
                held = await renew(link, [claim_loop.lease for claim_loop in claim_loops])
                for claim_loop, is_held in zip(claim_loops, held, strict=True):
                    if not is_held:
                        main.call_soon_threadsafe(claim_loop.check_lease)
                await reap(reaper)
        except (ChalkbusError, TimeoutError):
            return False
        return True

    async def renew_forever(link: Link, attempts: set[asyncio.Task[bool]]) -> None:
        reaper = Reaper(link, lease, [worker.agent.name for worker in workers])
        while True:
            link.skew = connection.link.skew
            attempts.add(latest := own.create_task(attempt(link, reaper)))
            latest.add_done_callback(attempts.discard)
            # A stalled connection must not cost the lease, so the next attempt does not wait for
            # this one. Nor is this one cancelled, since it may only be slow.
            if (await asyncio.wait([latest], timeout=lease / 4))[0]:
                await asyncio.sleep(lease / 4 if latest.result() else min(lease / 4, 0.25))

    async def run() -> None:
        link, attempts = (
            Link(connection.link.url, connection.link.namespace),
            set[asyncio.Task[bool]](),
        )
        try:
            await race(renew_forever(link, attempts), _keep_room(link), done.wait())
        finally:
            # A cluster's interrupted TLS connection would still be closing when this loop ends.
            if attempts:
                await asyncio.wait(attempts, timeout=0.5)
            await stop_tasks(*attempts)
            await link.close()

    thread = threading.Thread(
        target=own.run_until_complete, args=(run(),), name="leases", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        own.call_soon_threadsafe(done.set)
        thread.join()
        own.close()

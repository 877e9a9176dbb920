"""Hosting agents in the test's own process, and reading back what they did."""

import asyncio
import json
from contextlib import asynccontextmanager

from chalkbus.agents.agent import Agent, definition_of
from chalkbus.api.bus import state_of
from chalkbus.store.dead_letters import dead
from chalkbus.store.delivery.leases import live_workers
from chalkbus.store.inspection import status
from chalkbus.store.topics.subscriptions import load_schedules
from chalkbus.store.topics.trimming import trim
from tests.support.waiting import until


@asynccontextmanager
async def hosting(bus, *agents):
    """Runs the agents from the moment that each has its lease and schedule. Drains at the end."""
    link, stop = state_of(bus).connection.link, asyncio.Event()
    declared = [definition_of(one).declaration for one in agents if isinstance(one, Agent)]
    before = {one.agent: await live_workers(link, one.agent) for one in declared}
    scheduled = {one.agent for one in declared if one.schedule}
    running = asyncio.create_task(bus.run(*agents, stop=stop))

    async def ready():
        return running.done() or (
            all([await live_workers(link, n) > k for n, k in before.items()])
            and (not scheduled or scheduled <= (await load_schedules(link)).keys())
        )

    try:
        await until(ready)
        yield running
    finally:
        stop.set()
        await running


async def payloads(bus, topic):
    entries = status.read_entries(state_of(bus).connection.link, topic)
    return [json.loads(fields[b"payload"]) async for _, fields in entries]


async def letters(bus, **filters):
    """Dead letters in full, oldest first."""
    link = state_of(bus).connection.link
    return [await dead.load(link, one.id) async for one in dead.scan(link, **filters)][::-1]


async def subscription(bus, agent):
    found = (await status.snapshot(state_of(bus).connection.link)).subscriptions
    return next(one for one in found if one.agent == agent)


async def settled(bus):
    """Waits until no subscription has anything unfinished."""
    seen = []

    async def quiet():
        # A snapshot is not atomic, so a message may pass from an unread row to a read one.
        state = await status.snapshot(state_of(bus).connection.link)
        busy = any(one.backlog for one in state.subscriptions) or any(
            topic.delayed for topic in state.topics
        )
        seen.append(None if busy else state.counters)
        return not busy and seen[-2:] == [state.counters] * 2

    await until(quiet)


async def tidied(bus):
    """Does the supervisor's trimming, until none is left to do."""

    async def done():
        return not await trim(state_of(bus).connection.link, state_of(bus).connection.settings)

    await until(done)

"""Counts the breaches of each guarantee, from what is in Redis and in the bank's ledger."""

import asyncio
import json
import time
from collections import Counter, defaultdict

from benchmarks.faults.flow import CUSTOMERS, is_rejected
from benchmarks.faults.runs import MAX_RUNNING
from chalkbus.api.bus import state_of
from chalkbus.store.dead_letters import dead
from chalkbus.store.inspection import status
from tests.support.buses import letters, payloads
from tests.support.leaks import BOUNDED, TRANSIENT, lasting_keys

PATIENCE = 60  # seconds with no progress, after which what is unfinished counts as stuck
_OF_RUNS = {"once", "waiters", "unconfirmed", "pins", "mail-readers", "case-log"}
_MAY_STAY = BOUNDED - TRANSIENT - _OF_RUNS | {"lease", "leases"}


async def drain(link, *, waiting=True):
    """Waits for as long as messages get finished. Returns how many never were."""
    seen, since = None, time.monotonic()
    while time.monotonic() - since < PATIENCE:
        state = await status.snapshot(link)
        left = sum(one.backlog + one.waiting * waiting for one in state.subscriptions)
        left += sum(one.delayed for one in state.topics)
        # A snapshot is not atomic, so only two in a row show that nothing is on its way.
        if (left, state.counters) != seen:
            since = since if seen and left == seen[0] else time.monotonic()
            seen = (left, state.counters)
        elif not left:
            break
        await asyncio.sleep(0.2)
    return left


async def verify(bus, messages, load, ledger, primaries_killed=()):
    """What happened, and the number of breaches of each guarantee."""
    link, stuck = state_of(bus).connection.link, await drain(state_of(bus).connection.link)
    # Three faults that happen to hit one message make it look like the cause. It is not lost.
    blamed = [one for one in await letters(bus) if one.summary.reason == "crashed"]
    if blamed:
        await dead.redrive(link, [one.summary.id for one in blamed])
        stuck = await drain(link)
    overtaken = {number_of(one) % CUSTOMERS for one in blamed if one.summary.agent == "number"}

    shipped = await payloads(bus, "shipped")
    dead_letters = [one for one in await letters(bus, agent="ship") if is_rejected_order(one)]
    ends = Counter([one["n"] for one in shipped] + [number_of(one) for one in dead_letters])
    expected = dict.fromkeys(["number", "pack", "watch"], messages)
    expected["ship"] = sum(not is_rejected(n) for n in range(messages))
    durable = ["settle", "approve", "price", "limited", "batched", "debounced"]
    expected |= dict.fromkeys(durable, len(load.invoices))
    commits = {agent: await bus.board.get(f"commits:{agent}", 0) for agent in expected}
    state = await status.snapshot(link)
    outcomes = sum((Counter(one.outcomes) for one in state.subscriptions), Counter())
    seen = {
        "shipped": len(shipped),
        "rejected": len(dead_letters),
        "recovered": outcomes["lost"],
        "retried": outcomes["failed"] + outcomes["postponed"],
        "blamed_and_redriven": len(blamed),
        "trimmed": sum(one.published - one.stored for one in state.topics),
    }
    breaches = {
        "lost": sum(n not in ends for n in range(messages)),
        "duplicated": ends.total() - len(ends),
        "stuck": stuck,
        "out_of_order": sum(
            one["turn"] != one["n"] // CUSTOMERS and one["n"] % CUSTOMERS not in overtaken
            for one in shipped
        ),
        "wrong_board_writes": sum(abs(commits[agent] - expected[agent]) for agent in expected),
        "wrong_dead_letters": len(await letters(bus)) - len(dead_letters),
        "leaked_keys": len(await lasting_keys(link) - _MAY_STAY),
    }
    more_seen, more_breaches = await _verify_runs(bus, load, ledger, primaries_killed)
    for name, count in more_breaches.items():
        breaches[name] = breaches.get(name, 0) + count
    return seen | more_seen | {"suspended": outcomes["suspended"]}, breaches


async def _verify_runs(bus, load, ledger, primaries_killed):
    settled, closed = await payloads(bus, "settled"), await payloads(bus, "closed")
    ends = [Counter(one["n"] for one in found) for found in (settled, closed)]
    payments = defaultdict(list)
    for line in ledger.read_text().splitlines() if ledger.exists() else ():
        n, when = line.split()
        payments[int(n)].append(float(when))
    # A primary that dies may take the record of a call with it: see the guarantees.
    repeated = [times[0] for times in payments.values() if len(times) > 1]
    excused = sum(any(abs(at - killed) < 1 for killed in primaries_killed) for at in repeated)
    tasks = [await bus.task(id) for id in load.cancelled]
    seen = {
        "runs": len(settled),
        "most_running": load.most_running,
        "cancelled": len(tasks),
        "outcome_unknown": sum(not one["paid"] for one in settled),
        "repeated_after_lost_record": excused,
    }
    return seen, {
        "lost": sum(n not in found for found in ends for n in load.invoices),
        "duplicated": sum(found.total() - len(found) for found in ends),
        "wrong_replays": sum(not one["consistent"] for one in settled),
        "wrong_tool_writes": len(repeated)
        - excused
        + sum(one["paid"] and one["n"] not in payments for one in settled),
        "over_limit": max(0, load.most_running - MAX_RUNNING),
        "not_cancelled": sum(not task or task.status != "cancelled" for task in tasks),
    }


def is_rejected_order(letter):
    """A dead letter has no payload if its entry was already gone from the topic."""
    return b"payload" in letter.fields and is_rejected(number_of(letter))


def number_of(letter):
    return json.loads(letter.fields[b"payload"])["n"]

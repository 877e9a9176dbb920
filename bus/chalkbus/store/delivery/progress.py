"""How far a subscription has got, and who would take its next message."""

from collections.abc import Collection

from chalkbus.core.messages import entry_time
from chalkbus.store.redis.link import Link, pairs


async def caught_up(link: Link, agent: str, topics: Collection[str], moment: float) -> bool:
    """Whether the agent has finished everything that these topics were given until `moment`."""
    # An entry goes from unread to pending and never back, so looking in that order misses none.
    if await _has_unread(link, agent, topics, moment):
        return False
    for topic in topics:
        pending, oldest, *_ = await link.command("XPENDING", f"topic:{topic}", agent)
        if pending and entry_time(oldest.decode()) <= moment:
            return False
    return True


async def key_caught_up(link: Link, agent: str, topic: str, key: str, moment: float) -> bool:
    """Whether all that an ordered topic was given for `key` until `moment` has left its lane."""
    if await _has_unread(link, agent, [topic], moment):
        return False
    for lane in {key, ""}:  # another program may leave the key out of the envelope
        head = await link.command("LINDEX", f"lane:{agent}/{topic}|{lane}", 0)
        if head and entry_time(head.decode()) <= moment:
            return False
    return True


async def _has_unread(link: Link, agent: str, topics: Collection[str], moment: float) -> bool:
    now = link.now()
    return any(
        name.decode() == agent and unread and now - waited / 1000 <= moment
        for _, _, _, readers in await link.run("inspect", *topics)
        for name, unread, _, _, _, waited, *_ in readers
    )


async def answerers(link: Link, topic: str) -> list[str]:
    """The agents that those who ask on this topic hear from."""
    roles = pairs(await link.command("HGETALL", "subscriptions"))
    names = (name.decode().partition("/") for name, role in roles.items() if role == b"answers")
    return sorted(agent for agent, _, read in names if read == topic)


async def live_tokens(link: Link, agent: str) -> list[str]:
    tokens = await link.command("ZRANGEBYSCORE", f"leases:{agent}", link.now() * 1000, "+inf")
    return [token.decode() for token in tokens]

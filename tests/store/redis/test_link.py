"""What a link asks of a server."""

import asyncio
import gc
import random
import re

import pytest
import redis

from chalkbus import Bus, ConfigError, agent
from chalkbus.api.bus import state_of
from chalkbus.store.delivery.effects import Effects
from chalkbus.store.redis.channel import Channel
from chalkbus.worker.hosting.lease_renewal import renew_leases
from tests.faults.shared import Done, Job
from tests.support.buses import hosting, payloads, settled
from tests.support.servers import RedisServer, conda_program

MOST_ARGUMENTS = 3999  # on ElastiCache Serverless


@pytest.fixture
def lengths(monkeypatch):
    """The number of arguments of each command that is sent."""
    seen, execute = [], Channel.execute

    def counting(self, *command):
        seen.append(len(command))
        return execute(self, *command)

    monkeypatch.setattr(Channel, "execute", counting)
    return seen


async def test_no_command_has_more_arguments_than_a_hosted_server_allows(bus, lengths):
    @agent(concurrency=1000)
    async def spread(job: Job) -> list[Done]:
        return [Done(n=n, by=0) for n in range(1000 if job.n == 0 else 1)]

    await asyncio.gather(*(bus.publish(Job(n=n)) for n in range(1000)))
    async with hosting(bus, spread):
        await settled(bus)
    assert len(await payloads(bus, "done")) == 1999
    assert 3900 < max(lengths) <= MOST_ARGUMENTS


@pytest.mark.every_server
async def test_arguments_arrive_unchanged_on_both_sides_of_the_limit(link):
    draw = random.Random(1)
    awkward = [b"", b"\r\n", b"$3\r\nabc\r\n", b"\x00\xff", "价".encode(), b"*1"]
    for count in (1325, 1326, 1327, 1328, 1329, 1330, 2500):
        values = [
            draw.choice(awkward) + draw.randbytes(draw.randrange(3)) for _ in range(count * 2)
        ]
        for padding in range(3):
            effects = Effects()
            effects.command("RPUSH", "list", *values, *values[: count + padding])
            await link.run("apply", f"{count}-{padding}", 1, len(effects), *effects)
            assert await link.command("LRANGE", "list", 0, -1) == values + values[: count + padding]
            await link.command("DEL", "list")


async def test_redis_6_is_refused_with_its_version(request, tmp_path):
    if not request.config.getoption("all_servers"):
        pytest.skip("runs with --all-servers")
    with (
        RedisServer(tmp_path, program=conda_program("redis6")) as server,
        pytest.raises(ConfigError, match=r"is version 6\.2\.\d+: chalkbus needs Redis 7\.0"),
    ):
        async with Bus.connect(server.url, project=tmp_path):
            pass


async def test_a_reply_that_was_on_its_way_does_not_undo_a_move_of_the_clock(link):
    before, asking = link.now(), asyncio.create_task(link.run_and_set_clock("hello"))
    await asyncio.sleep(0)
    link.skew += 86400_000
    await asking
    assert link.now() - before > 80000


@pytest.mark.parametrize("url", ["tls"], indirect=True)
async def test_a_renewal_that_is_cut_short_leaves_no_socket_open(bus, url, recwarn):
    with redis.Redis.from_url(re.sub("//.*@", "//", url)) as admin:
        admin.client_pause(1000)
    with renew_leases(state_of(bus).connection, [], lambda: None):
        pass
    gc.collect()
    assert [str(one.message) for one in recwarn if one.category is ResourceWarning] == []

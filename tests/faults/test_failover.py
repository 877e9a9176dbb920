"""A primary that is lost under load, and a replica that takes its place."""

import asyncio
import signal

import pytest

from tests.faults.scene import RELAY, publish_all, scene_on, try_publishing
from tests.support import deployments
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("wait_replicas", "end"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["dies", "hangs"]
)
@pytest.mark.slow
async def test_a_sentinel_failover_loses_only_what_no_replica_confirmed(
    tmp_path, wait_replicas, end
):
    with (
        deployments.watched(tmp_path) as servers,
        # Once the replica is promoted, this one confirms its writes.
        RedisServer(tmp_path / "next", "--replicaof", "127.0.0.1", str(servers.replica.port)),
    ):
        primary, replica, sentinel = servers
        async with scene_on(servers.url, tmp_path, wait_replicas=wait_replicas) as scene:
            scene.define(RELAY)
            scene.workers(1)
            await publish_all(scene.bus, range(1000))
            await asyncio.to_thread(deployments.wait_for_replica, primary, replica)

            # The replica is cut off, so these reach the primary alone.
            replica.client.config_set("masterauth", "wrong")
            primary.client.client_kill_filter(_type="replica")
            lost = await try_publishing(scene.bus, range(1000, 1100))
            assert len(lost) == (0 if wait_replicas else 100)
            primary.process.send_signal(end)
            sentinel.client.sentinel_set("bus", "down-after-milliseconds", 1000)
            await publish_all(scene.bus, {*range(1000, 2000)} - {*lost})
            await scene.link.run("hello")  # rides out a connection that still leads to the old one

            await scene.ends_with({*range(2000)} - {*lost})
            assert (await scene.link.info())["tcp_port"] == replica.port


@pytest.mark.slow
async def test_a_cluster_replica_takes_over_a_dead_primary_and_work_resumes(tmp_path):
    with (
        deployments.cluster(tmp_path) as nodes,
        deployments.cluster_node(tmp_path / "replica") as replica,
    ):
        slot = nodes[0].client.cluster("KEYSLOT", "{chalkbus}:")
        primary = nodes[slot * 3 // deployments.SLOTS]
        for node in nodes:
            deployments.meet(replica, node)
        primary_id = primary.client.cluster("MYID")
        await until(lambda: primary_id.decode() in str(replica.client.cluster("NODES")))
        replica.client.cluster("REPLICATE", primary_id)
        await until(lambda: replica.client.info().get("master_link_status") == "up")

        async with scene_on(deployments.cluster_url(nodes), tmp_path) as scene:
            scene.define(RELAY)
            scene.workers(1)
            await publish_all(scene.bus, range(500))
            await asyncio.to_thread(deployments.wait_for_replica, primary, replica)
            primary.kill()
            publishing = asyncio.create_task(publish_all(scene.bus, range(500, 1000)))
            replica.client.cluster("FAILOVER", "TAKEOVER")
            await publishing

            await scene.ends_with(range(1000))
            assert (await scene.link.info())["tcp_port"] == replica.port


async def test_connections_to_a_demoted_primary_are_given_up_for_the_new_one(tmp_path):
    """A hosted Redis fails over like this: the name moves, and open connections stay."""
    with (
        RedisServer(tmp_path / "old", "--repl-diskless-sync-delay", "0") as old,
        RedisServer(tmp_path / "new", "--replicaof", "127.0.0.1", str(old.port)) as new,
        Proxy(old.port) as name,
    ):
        deployments.wait_for_streaming(old, new)
        async with scene_on(name.url, tmp_path, wait_replicas=1) as scene:
            scene.define(RELAY)
            scene.workers(1)
            await publish_all(scene.bus, range(10))
            old.client.execute_command("FAILOVER")
            await until(lambda: old.client.info()["master_failover_state"] == "no-failover")
            name.port = new.port
            await publish_all(scene.bus, range(10, 20))
            await scene.ends_with(range(20))

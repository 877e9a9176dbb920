"""Redis's own ways of moving data between servers, under load."""

import asyncio
from collections import Counter

import pytest

from chalkbus import Bus, BusUnavailable, ChalkbusError, agent
from chalkbus.api.bus import state_of
from tests.faults.scene import publish_all
from tests.faults.shared import Done, Job, done
from tests.support import deployments
from tests.support.buses import hosting, payloads, settled
from tests.support.ports import unused_port
from tests.support.servers import RedisServer
from tests.support.waiting import until


@agent(concurrency=100)
async def relay(job: Job) -> Done:
    return done(job)


async def counted(bus, topic):
    return Counter(one["n"] for one in await payloads(bus, topic))


async def test_a_cluster_moves_the_namespace_under_load_and_nothing_is_lost_or_doubled(tmp_path):
    with deployments.cluster(tmp_path) as nodes:
        slot = nodes[0].client.cluster("KEYSLOT", "{moving}:")
        owner = slot * 3 // deployments.SLOTS
        source, target = nodes[owner], nodes[owner - 1]
        source_id, target_id = (one.client.cluster("MYID") for one in (source, target))

        def redirected():
            return target.client.info("errorstats").get("errorstat_TRYAGAIN", {}).get("count", 0)

        url = deployments.cluster_url(nodes)
        async with (
            Bus.connect(url, namespace="moving", project=tmp_path) as bus,
            hosting(bus, relay),
        ):
            await publish_all(bus, range(200))
            publishing = asyncio.create_task(publish_all(bus, range(200, 600)))
            target.client.cluster("SETSLOT", slot, "IMPORTING", source_id)
            source.client.cluster("SETSLOT", slot, "MIGRATING", target_id)
            while keys := source.client.cluster("GETKEYSINSLOT", slot, 100):
                source.client.migrate("127.0.0.1", target.port, keys, 0, 30_000)
                await asyncio.sleep(0)
            await until(lambda: redirected() or publishing.done())
            for node in (target, source, nodes[owner - 2]):
                node.client.cluster("SETSLOT", slot, "NODE", target_id)
            await publishing
            await settled(bus)

            assert redirected()
            assert await counted(bus, "jobs") == await counted(bus, "done") == Counter(range(600))
            assert (await state_of(bus).connection.link.info())["tcp_port"] == target.port


@pytest.mark.parametrize("url", ["real", "cluster"], indirect=True)
@pytest.mark.settings(wait_replicas=1)
async def test_a_publish_that_too_few_replicas_confirm_says_so(bus):
    with pytest.raises(BusUnavailable, match="written, but only 0 of 1 replicas"):
        await bus.publish(Job(n=1))
    assert await counted(bus, "jobs") == {1: 1}


@pytest.mark.parametrize("url", ["real", "cluster", "sentinel"], indirect=True)
async def test_the_number_of_connections_does_not_grow_with_concurrency(bus, link):
    before = (await link.info())["connected_clients"]
    assert await asyncio.gather(*(bus.board.get(str(n), n) for n in range(120))) == [*range(120)]
    assert (await link.info())["connected_clients"] <= before + 4


async def test_a_cluster_behind_a_plain_url_is_named_as_such(cluster_url, tmp_path):
    problems = []
    for node in cluster_url.partition("//")[2].split(","):
        try:
            async with Bus.connect(f"redis://{node}", project=tmp_path):
                pass
        except ChalkbusError as error:
            problems.append(str(error))
    assert len(problems) == 2
    assert all("write redis+cluster://" in problem for problem in problems)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda url: url.replace("word", "wrong"), "refused the credentials"),
        (lambda url: url.partition("?")[0], "certificate verify failed"),
        (lambda url: url, "no permissions to access|No permissions to access"),
    ],
    ids=["wrong password", "unknown authority", "another's namespace"],
)
async def test_a_secured_server_refuses_with_the_reason(tls_url, tmp_path, change, problem):
    with pytest.raises(ChalkbusError, match=problem) as caught:
        async with Bus.connect(change(tls_url), namespace="foreign", project=tmp_path):
            pass
    assert "p%40ss" not in str(caught.value)
    async with Bus.connect(tls_url, namespace="test-own", project=tmp_path) as bus:
        assert await bus.board.get("absent") is None


async def relays_a_message(url, folder):
    async with Bus.connect(url, project=folder) as bus, hosting(bus, relay):
        await bus.publish(Job(n=1))
        await settled(bus)
        return await counted(bus, "done") == {1: 1}


async def test_a_cluster_takes_tls_and_a_user_with_the_least_rights(tmp_path):
    port = unused_port()
    options = [*deployments.tls_options(tmp_path, port), "--tls-cluster", "yes"]
    with deployments.cluster_node(tmp_path / "node", *options) as node:
        rights = f"on >secret ~{{chalkbus}}:* {deployments.ACL} {deployments.CLUSTER_ACL}"
        node.client.execute_command("ACL", "SETUSER", "bus", *rights.split())
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, deployments.SLOTS - 1)
        await until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok")
        url = f"rediss+cluster://bus:secret@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
        assert await relays_a_message(url, tmp_path)


async def test_a_sentinel_takes_tls_and_a_password_of_its_own(tmp_path):
    primary, sentinel = unused_port(), unused_port()
    config = f"""
        requirepass other
        tls-replication yes
        sentinel monitor bus 127.0.0.1 {primary} 1
        sentinel auth-pass bus secret
    """
    with (
        RedisServer(
            tmp_path / "a", *deployments.tls_options(tmp_path, primary), "--requirepass", "secret"
        ),
        RedisServer(tmp_path / "b", *deployments.tls_options(tmp_path, sentinel), sentinel=config),
    ):
        query = f"sentinel_password=other&ssl_ca_certs={tmp_path}/ca.pem"
        url = f"rediss+sentinel://:secret@127.0.0.1:{sentinel}/bus/2?{query}"
        assert await relays_a_message(url, tmp_path)

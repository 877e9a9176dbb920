"""A worker's /healthz, and what startup says about the server."""

import json
import time

import pytest

from chalkbus import Bus, Message, agent
from chalkbus.api.bus import state_of
from chalkbus.store.redis.safety import server_warnings
from chalkbus.worker.hosting.worker import Worker
from tests.support.buses import hosting, settled
from tests.support.ports import unused_port
from tests.support.scraping import get
from tests.support.servers import RedisServer
from tests.support.waiting import until, wait_until

OK, BLOCKED = (200, "ok\n"), (503, "the event loop is blocked\n")
IDLE = """
    from chalkbus import DeadLetter, agent

    @agent
    def idle(_: DeadLetter) -> None: ...
"""


class Job(Message, topic="job", external=True):
    pass


@agent
async def idle(_: Job) -> None: ...


@pytest.fixture
async def probed(url, namespace, tmp_path):
    """A bus whose workers serve liveness, and a function that probes it."""
    port = unused_port()
    settings = {"namespace": namespace, "project": tmp_path, "lease": 1, "health_port": port}
    async with Bus.connect(url, **settings) as bus:
        yield bus, lambda: get(f"http://127.0.0.1:{port}/healthz")


async def test_a_worker_whose_loop_is_blocked_outside_a_handler_fails_until_it_moves(probed):
    bus, probe = probed
    async with hosting(bus, idle):
        await until(lambda: probe() == OK)
        await settled(bus)
        wait_until(lambda: probe() == BLOCKED)
        await until(lambda: probe() == OK)


async def test_a_handler_may_block_the_loop_until_its_timeout(probed):
    bus, probe = probed
    failed_after = []

    @agent(timeout=1, max_attempts=1)
    async def blocking(_: Job) -> None:
        began = time.monotonic()
        wait_until(lambda: probe() == BLOCKED)
        failed_after.append(time.monotonic() - began)

    async with hosting(bus, blocking):
        await bus.publish(Job())
        await until(lambda: failed_after)
    assert failed_after[0] >= 2  # the timeout and a lease


async def test_a_worker_is_not_healthy_before_it_has_a_lease(probed, monkeypatch):
    bus, probe = probed
    seen = []

    async def starting(*_):
        seen.append(probe())

    monkeypatch.setattr(Worker, "run", starting)
    await bus.run(idle)
    assert seen == [(503, "starting\n")]


def test_the_workers_of_up_do_not_compete_for_the_port(project, url):
    project.write("agents/idle.py", IDLE)
    taken = url.rpartition(":")[2]

    assert project.start("up", "--health-port", taken).stop() == 0


def test_run_warns_of_an_unsafe_server_and_stays_healthy_without_it(project, tmp_path):
    project.write("agents/idle.py", IDLE)
    options = ("--appendonly", "no", "--maxmemory-policy", "volatile-lru")
    with RedisServer(tmp_path / "redis", *options) as server:
        worker = project.start("run", "idle", "--redis-url", server.url, "--health-port", 0)

    assert "warning: Redis may evict keys (volatile-lru)" in worker.output
    assert "warning: Redis has no append-only file" in worker.output
    assert get(worker.wait_for("serving liveness")["health"]) == OK


async def test_a_program_that_hosts_agents_is_warned_too(tmp_path, capsys):
    with RedisServer(tmp_path, "--maxmemory-policy", "allkeys-lru") as server:
        async with Bus.connect(server.url, project=tmp_path) as bus, hosting(bus, idle):
            first = json.loads(capsys.readouterr().err.split("\n")[0])
            server.client.execute_command("ACL", "SETUSER", "default", "-info")
            assert await server_warnings(state_of(bus).connection.link) == []

    assert first["level"] == "warning"
    assert first["event"].endswith("set maxmemory-policy noeviction")


@pytest.mark.every_server
async def test_a_safe_server_gets_no_warning(link):
    assert await server_warnings(link) == []

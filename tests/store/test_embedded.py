"""The server that a project gets when it names none."""

import json
import os
import socket
from urllib.parse import urlsplit

import pytest
import redis

from chalkbus import BusUnavailable
from chalkbus.store.redis import embedded
from tests.support.ports import unused_port
from tests.support.projects import Project
from tests.support.waiting import wait_until

FAILING = """
    from chalkbus import Message, agent

    class Job(Message, topic="job"):
        n: int

    @agent(max_attempts=1)
    async def worker(job: Job) -> None:
        raise ValueError(f"no {job.n}")
"""


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path / "project") as project:
        project.write("agents/worker.py", FAILING)
        yield project


def server_listens(project):
    url = json.loads((project.root / ".chalkbus/server.json").read_text())["url"]
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


@pytest.mark.usefixtures("real_url")
def test_commands_share_a_server_whose_data_outlasts_the_last_of_them(project):
    project.run("publish", "job", '{"n": 1}')
    assert not server_listens(project)

    worker = project.start("run", "worker")
    wait_until(lambda: project.rows("dlq", "list"))
    assert server_listens(project)
    assert worker.stop() == 0
    assert not server_listens(project)

    assert [row["error"] for row in project.rows("dlq", "list")] == ["ValueError: no 1"]


def test_with_no_redis_installed_only_a_lone_publish_is_refused(project, tmp_path):
    project.variables["PATH"] = tmp_path
    assert "would vanish" in project.fails("publish", "job", '{"n": 1}')

    worker = project.start("run", "worker")
    project.run("publish", "job", '{"n": 2}')
    assert wait_until(lambda: project.rows("dlq", "list"))[0]["error"] == "ValueError: no 2"
    assert worker.output.count("keeps nothing on disk") == 1

    worker.kill()
    wait_until(lambda: not server_listens(project))


@pytest.mark.usefixtures("real_url")
def test_a_server_that_is_too_old_is_passed_over_for_the_next_on_the_path(project, tmp_path):
    old = tmp_path / "redis-server"
    old.write_text("#!/bin/sh\necho 'Redis server v=6.2.14 sha=00000000:0 bits=64'\n")
    old.chmod(0o755)
    project.variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    assert "it is Redis 6.2.14" in project.run("publish", "job", '{"n": 1}').stderr
    assert json.loads((project.root / ".chalkbus/server.json").read_text())["durable"]


@pytest.fixture
def taken_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.usefixtures("real_url")
@pytest.mark.parametrize("durable", [True, False])
def test_a_server_whose_port_was_taken_starts_on_another(
    tmp_path, monkeypatch, taken_port, durable
):
    free = unused_port()
    monkeypatch.setattr(embedded, "_free_port", iter([taken_port, free]).__next__)
    if not durable:
        monkeypatch.setenv("PATH", str(tmp_path))
    with embedded.embedded_server(tmp_path) as server, redis.from_url(server.url) as client:
        assert client.ping()
        assert (urlsplit(server.url).port, server.durable) == (free, durable)


@pytest.mark.usefixtures("real_url")
def test_a_server_that_cannot_read_its_data_is_tried_once_and_names_its_log(tmp_path, monkeypatch):
    (tmp_path / ".chalkbus").mkdir()
    (tmp_path / ".chalkbus/appendonly.aof").write_text("*damaged")
    monkeypatch.setattr(embedded, "_free_port", iter([unused_port()]).__next__)
    with pytest.raises(BusUnavailable, match=r"server\.log"), embedded.embedded_server(tmp_path):
        pass

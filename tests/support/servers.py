"""Redis servers on loopback."""

import shutil
import subprocess
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.ports import unused_port
from tests.support.waiting import wait_until

CONDA_SERVERS = {
    "redis8": ("redis-server=8", "redis-server"),
    "valkey": ("valkey-server", "valkey-server"),
}
_TOO_OLD = {"redis6": ("redis-server=6.2", "redis-server")}


def redis_program():
    found = shutil.which("redis-server") or shutil.which("valkey-server")
    return found or pytest.skip("needs redis-server or valkey-server on PATH")


def conda_program(name):
    """A server from conda-forge, which micromamba installs under .venv on first use."""
    package, program = (CONDA_SERVERS | _TOO_OLD)[name]
    prefix = Path(__file__).parents[2] / ".venv" / "servers" / name
    if not (prefix / "bin" / program).exists():
        micromamba = shutil.which("micromamba") or pytest.fail("--all-servers needs micromamba")
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([micromamba, "create", *options, "--prefix", prefix, package], check=True)
    return prefix / "bin" / program


class RedisServer:
    """A real server that keeps its append-only file in `folder`. Use it in a `with`.

    With `sentinel`, the text of a configuration file, it is a sentinel.
    """

    def __init__(self, folder, *options, sentinel=None, program=None):
        self.folder = folder
        self.port = unused_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0))
        mode = ["--save", "", "--appendonly", "yes"]
        if sentinel:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "sentinel.conf").write_text(sentinel)
            mode = [str(folder / "sentinel.conf"), "--sentinel"]
        self._command = [program or redis_program(), *mode, "--bind", "127.0.0.1"]
        self._command += ["--port", str(self.port), "--logfile", "log", *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.process = subprocess.Popen(self._command, cwd=self.folder)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.RedisError:
            return False

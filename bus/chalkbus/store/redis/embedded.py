"""The server that a project gets when it names no `redis_url`.

Commands share it through three file locks in `.chalkbus/`, which the kernel releases however a
process ends:

    gate    held while one process joins or leaves
    users   held, shared, by every command that uses the server
    alive   held by the server and by its monitor, a process that outlives the command that
            started it, and stops the server if the last user is killed
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from chalkbus.core.errors import BusUnavailable

IN_MEMORY = (
    "no redis-server 7 or later, or valkey-server, on PATH: "
    "using fakeredis, which keeps nothing on disk"
)
_START_TIMEOUT = 120  # a large append-only file takes a while to load


@dataclass
class Embedded:
    url: str
    durable: bool
    started: bool  # by this process, so nobody else was using it


@contextmanager
def embedded_server(root: Path) -> Iterator[Embedded]:
    """Join the project's server, starting it if need be. The last one to leave stops it."""
    folder = root / ".chalkbus"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise BusUnavailable(
            f"cannot keep the embedded server in {folder}: {error.strerror}; set redis_url"
        ) from None
    with (folder / "users").open("w") as users:
        try:
            with _gate(folder):
                fcntl.flock(users, fcntl.LOCK_SH)
                started = _is_unlocked(folder / "alive")
                if started:
                    _start(folder)
                state = json.loads((folder / "server.json").read_text())
            yield Embedded(state["url"], state["durable"], started)
        finally:
            with suppress(FileNotFoundError), _gate(folder):
                fcntl.flock(users, fcntl.LOCK_UN)
                if _is_unlocked(folder / "users") and not _is_unlocked(folder / "alive"):
                    _stop(folder)


@contextmanager
def _gate(folder: Path) -> Iterator[None]:
    with (folder / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        yield


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_unlocked(path: Path) -> bool:
    with path.open("w") as file:
        return _try_lock(file)


def _find_program() -> str | None:
    """The first server on PATH that is recent enough."""
    from chalkbus.core.telemetry import get_logger  # the monitor runs this file, and logs nothing

    found = (
        shutil.which(name, path=folder)
        for name in ("redis-server", "valkey-server")
        for folder in dict.fromkeys(map(os.path.realpath, os.get_exec_path()))
    )
    for program in filter(None, found):
        banner = subprocess.run([program, "--version"], capture_output=True, check=False).stdout
        version = re.search(rb"\bv=((\d+)[\d.]*)", banner)
        if not version or int(version[2]) >= 7:
            return program
        get_logger().warning(
            f"not using {program}: it is Redis {version[1].decode()}, and chalkbus needs 7.0"
        )
    return None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _start(folder: Path) -> None:
    program, log = _find_program(), folder / "server.log"
    # Another process may take the port before the server binds it.
    for _ in range(3):
        if _start_monitor(folder, program, _free_port()):
            return
        if b"Address already in use" not in log.read_bytes():
            break
    raise BusUnavailable(f"the embedded server did not start: see {log}")


def _start_monitor(folder: Path, program: str | None, port: int) -> bool:
    """Whether the server came to answer."""
    password = secrets.token_hex(16)
    with (folder / "alive").open("w") as alive, (folder / "server.log").open("w") as log:
        fcntl.flock(alive, fcntl.LOCK_EX)
        monitor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(alive.fileno())],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"SERVER": json.dumps([program, port, password])},
            pass_fds=[alive.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=monitor.wait, daemon=True).start()
    url = f"redis://:{password}@127.0.0.1:{port}"
    state = {"url": url, "durable": bool(program), "pid": monitor.pid}
    (folder / "server.json").write_text(json.dumps(state))

    give_up = time.monotonic() + _START_TIMEOUT
    while not _answers(port, password):
        if monitor.returncode is not None or time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True


def _answers(port: int, password: str) -> bool:
    request = f"*2\r\n$4\r\nAUTH\r\n${len(password)}\r\n{password}\r\n*1\r\n$4\r\nPING\r\n"
    with (
        suppress(OSError),
        socket.create_connection(("127.0.0.1", port), timeout=5) as connection,
        connection.makefile("rb") as replies,
    ):
        connection.sendall(request.encode())
        return (replies.readline(), replies.readline()) == (b"+OK\r\n", b"+PONG\r\n")
    return False


def _stop(folder: Path) -> None:
    # `alive` is held, so the monitor's process group still exists and its id has not been reused.
    os.killpg(json.loads((folder / "server.json").read_text())["pid"], signal.SIGTERM)
    with (folder / "alive").open("w") as alive:
        fcntl.flock(alive, fcntl.LOCK_EX)


def _monitor(alive: int) -> None:
    program, port, password = json.loads(os.environ["SERVER"])
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    server = None
    if program:
        server = subprocess.Popen([program, "-"], stdin=subprocess.PIPE, pass_fds=[alive])
        assert server.stdin
        with server.stdin as config:
            config.write(
                f"bind 127.0.0.1\nport {port}\nrequirepass {password}\n"
                'appendonly yes\nsave ""\nmaxmemory-policy noeviction\n'.encode()
            )
    else:
        from chalkbus.store.redis.fake import serve_fake

        serve_fake(port, password)

    # The gate stays locked from the moment that no user is left until this process has gone.
    with Path("gate").open("w") as gate, Path("users").open("w") as users:
        while not stopping.wait(0.5) and (server is None or server.poll() is None):
            if _try_lock(gate):
                if _try_lock(users):
                    break
                fcntl.flock(gate, fcntl.LOCK_UN)
        if server:
            server.terminate()
            server.wait()
        os._exit(0)


if __name__ == "__main__":
    _monitor(int(sys.argv[1]))

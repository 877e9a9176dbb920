"""PostgreSQL and MariaDB servers on loopback, each in a folder that is deleted afterwards."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pymysql
import pytest

from tests.support.ports import unused_port

PASSWORD = "test-password"


def _program(name):
    # Debian keeps the servers off a normal user's PATH.
    folders = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found or pytest.skip(f"needs {name} on PATH")


@contextmanager
def unprivileged_home():
    """A folder, and the arguments that run a program as its owner, for servers that refuse root."""
    with tempfile.TemporaryDirectory(prefix="chalkbus-db-") as folder:
        account = {"cwd": folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            account |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        yield Path(folder), account


@contextmanager
def _serving(command, home, account, connect, stop):
    log = home / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **account) as server,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    connection = connect()
                    break
                except (psycopg.OperationalError, pymysql.OperationalError):
                    assert server.poll() is None, log.read_text()
                    assert time.monotonic() < deadline, log.read_text()
                    time.sleep(0.05)
            with connection:
                yield connection
        finally:
            server.send_signal(stop)


@contextmanager
def postgres():
    """Yields the URL of an empty database, and an administrator's connection to it."""
    initdb, server, port = _program("initdb"), _program("postgres"), unused_port()
    with unprivileged_home() as (home, account):
        (home / "password").write_text(PASSWORD)
        setup = ["-D", "data", "-U", "app", "-A", "password", "--pwfile=password", "--no-sync"]
        setup += ["-E", "UTF8", "--no-locale"]
        subprocess.run([initdb, *setup], check=True, capture_output=True, **account)
        command = [server, "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        url = f"postgresql://app:{PASSWORD}@127.0.0.1:{port}/postgres"

        def connect():
            return psycopg.connect(url, autocommit=True)

        with _serving(command, home, account, connect, signal.SIGQUIT) as connection:
            yield url, connection


@contextmanager
def mariadb():
    """Yields the URL of an empty database, and an administrator's connection to it."""
    server, port = _program("mariadbd"), unused_port()
    install = _program("mariadb-install-db")
    with unprivileged_home() as (home, account):
        shared = ["--no-defaults", f"--datadir={home}/data", "--innodb-log-file-size=4M"]
        shared += ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync", "--skip-name-resolve"]
        subprocess.run(
            [install, *shared, "--skip-test-db"], check=True, capture_output=True, **account
        )
        (home / "setup.sql").write_text(
            "CREATE DATABASE shop CHARACTER SET utf8mb4;\n"
            f"GRANT ALL ON *.* TO app@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )
        command = [server, *shared, "--bind-address=127.0.0.1", f"--port={port}"]
        command += [f"--socket={home}/socket", f"--init-file={home}/setup.sql"]

        def connect():
            login = {"user": "app", "password": PASSWORD, "database": "shop"}
            return pymysql.connect(host="127.0.0.1", port=port, autocommit=True, **login)

        with _serving(command, home, account, connect, signal.SIGKILL) as connection:
            yield f"mariadb://app:{PASSWORD}@127.0.0.1:{port}/shop", connection

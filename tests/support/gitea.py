"""A real Gitea on loopback, with one administrator. It takes a few seconds to start."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from tests.support.databases import unprivileged_home
from tests.support.ports import unused_port
from tests.support.waiting import wait_until

USER = "ada"

_SETTINGS = """
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[oauth2]
ENABLED = false
JWT_SIGNING_ALGORITHM = HS256
[actions]
ENABLED = false
[cron.update_checker]
ENABLED = false
[attachment]
ALLOWED_TYPES = */*
[webhook]
ALLOWED_HOST_LIST = loopback
"""


class Gitea(NamedTuple):
    url: str
    token: str  # sent as "Authorization: token TOKEN"
    api: httpx.Client  # signed in as USER, with paths relative to /api/v1


def _program():
    """The one on PATH, or conda-forge's, which micromamba installs under .venv on first use."""
    prefix = Path(__file__).parents[2] / ".venv" / "servers" / "gitea"
    if found := shutil.which("gitea") or shutil.which("gitea", path=prefix / "bin"):
        return found
    micromamba = shutil.which("micromamba") or pytest.skip("needs gitea or micromamba on PATH")
    options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([micromamba, "create", *options, "--prefix", prefix, "gitea"], check=True)
    return prefix / "bin" / "gitea"


@contextmanager
def gitea():
    program, port = _program(), unused_port()
    url = f"http://127.0.0.1:{port}"
    with unprivileged_home() as (home, account):
        # A copy, since the server's account may have no access to the checkout.
        command = [shutil.copy(program, home), "--work-path", home, "--config", home / "app.ini"]
        (home / "app.ini").write_text(_SETTINGS.format(port=port))
        (home / "app.ini").chmod(0o666)  # it adds its secrets to the file
        account["env"] = {"HOME": str(home), "USER": "gitea", "PATH": "/usr/local/bin:/usr/bin"}

        def run(*arguments):
            done = subprocess.run([*command, *arguments], capture_output=True, text=True, **account)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        run("migrate")
        login = ["--username", USER, "--email", f"{USER}@example.com", "--random-password"]
        login += ["--admin", "--must-change-password=false", "--access-token"]
        created = run("admin", "user", "create", *login, "--access-token-scopes", "all")
        token = next(line for line in created.splitlines() if "token was" in line).split()[-1]
        headers = {"Authorization": f"token {token}"}
        with (
            (home / "output").open("w") as log,
            subprocess.Popen([*command, "web"], stdout=log, stderr=log, **account) as server,
            httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=60) as api,
        ):

            def answers():
                assert server.poll() is None, (home / "output").read_text()
                try:
                    return api.get("/user").is_success
                except httpx.TransportError:
                    return False

            try:
                wait_until(answers, 120)
                yield Gitea(url, token, api)
            finally:
                server.kill()

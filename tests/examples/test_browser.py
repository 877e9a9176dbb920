"""examples/browser, with Playwright's MCP server and a real Chromium."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.ports import unused_port
from tests.support.projects import Process

EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"


@pytest.fixture
def portal(project):
    if not (shutil.which("npm") and shutil.which("chromium")):
        pytest.skip("needs npm and chromium on PATH")
    root, port = project.root, str(unused_port())
    shutil.copytree(EXAMPLE, root, dirs_exist_ok=True)
    for file in root.glob("connectors/*.yaml"):
        file.write_text(file.read_text().replace("8398", port))
    config = json.loads((root / "playwright.json").read_text())
    config["browser"]["launchOptions"]["chromiumSandbox"] = False  # it does not start as root
    project.write("playwright.json", json.dumps(config))
    project.variables["CHROMIUM"] = shutil.which("chromium")
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline"]
    subprocess.run(install, cwd=root, check=True, timeout=120)
    process = Process([sys.executable, "portal.py", port], root, None, root / "portal.log")
    yield process
    process.kill()


@pytest.mark.slow
def test_two_sessions_fill_in_the_form_at_once_and_a_repeat_files_nothing(project, portal):
    project.start("up")
    claims = [{"employee": "Ada", "amount": "12.50"}, {"employee": "李'雷", "amount": "7"}]

    def call(tool, params, session, *more):
        arguments = [tool, json.dumps(params), "--session", session, "--timeout", "80s", *more]
        return json.loads(project.run("tools", "call", *arguments).stdout)["data"]

    def file(number):
        name = f"claim-{number}"
        page = call("file_claim", claims[number], name, "--idempotency-key", name)
        return re.search(r"Receipt (R-\d)", page)[1]

    with ThreadPoolExecutor() as pool:
        receipts = list(pool.map(file, (0, 1)))
    assert sorted(receipts) == ["R-1", "R-2"]
    assert file(0) == receipts[0]
    filed = [json.loads(line) for line in portal.output.splitlines() if line.startswith("{")]
    assert sorted(filed, key=lambda claim: claim["employee"]) == claims

    blocks = call("browser_take_screenshot", {"scale": "css"}, "claim-0")
    assert [one["data"][:5] for one in blocks if one["type"] == "image"] == ["iVBOR"]

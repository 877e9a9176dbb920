"""examples/node, as its README runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ports import unused_port
from tests.support.projects import Process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"


@pytest.fixture
def example(project):
    if not shutil.which("npm"):
        pytest.skip("needs node and npm on PATH")
    ignored = shutil.ignore_patterns("node_modules", ".chalkbus", ".env")
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=ignored)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    project.variables |= {"SCORER_PORT": unused_port(), "PATH": path}
    return project


def test_a_lead_that_came_while_the_service_was_down_is_scored_after_a_redrive(example, tmp_path):
    example.start("run", "scoring", "scorer")
    (sent,) = example.rows("publish", "lead.created", '{"email": "好@a.example", "employees": 120}')
    wait_until(lambda: example.rows("dlq", "list"))
    service = Process(
        ["node", "service/server.js"], example.root, example.environment, tmp_path / "node.log"
    )
    try:
        service.wait_for("listening")
        example.run("dlq", "redrive", "--all")
        (scored,) = wait_until(lambda: example.rows("tail", "lead.scored", "--no-follow"))
    finally:
        service.kill()
    assert scored["payload"] == {"email": "好@a.example", "score": 24}
    (request,) = service.events("scoring")
    assert (request["id"], request["attempt"]) == (sent["id"], "1")
    assert sent["trace_id"] in request["traceparent"]


def test_the_generated_types_catch_a_renamed_field(example):
    def npm(*arguments, fails=False):
        options = {"cwd": example.root / "service", "env": example.environment, "timeout": 120}
        done = subprocess.run(["npm", *arguments], capture_output=True, text=True, **options)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout

    npm("install", "--ignore-scripts", "--no-audit", "--prefer-offline")
    npm("run", "types")
    npm("run", "check")
    messages = example.root / "agents" / "messages.py"
    messages.write_text(messages.read_text().replace("employees", "staff"))
    npm("run", "types")
    assert "'employees' does not exist" in npm("run", "check", fails=True)

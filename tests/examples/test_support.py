"""examples/support in a browser, with real processes."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from chalkbus.testing import TestBus, load
from tests.support.models import ScriptedModel
from tests.support.ports import unused_port
from tests.support.projects import Process
from tests.support.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "support"
COMPLAINT = "My <b>kettle</b> arrived broken 坏了"
CHAT = [
    COMPLAINT,
    "I am sorry to hear that, and will try to put it right.",
    "What is your order number? It looks like A1001.",
    "It is A1001",
    "Thank you. Let me look that up.",
    "I found your kettle for $49. I am asking a colleague "
    "to approve a full refund, so please bear with me.",
    "Your refund was approved and sent. It will reach you in three days.",
]


@pytest.fixture
def shop(project):
    ignored = shutil.ignore_patterns("shop.db", ".chalkbus", ".env")
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=ignored)
    port = unused_port()
    url = f"http://127.0.0.1:{port}"
    project.settings |= {"allowed_origins": url, "lease": "2s"}
    project.variables |= {"WEB_KEY": "web-key", "SUPPORT_MODEL": None}
    project.start("run", "shop")
    project.variables["GATEWAY_URL"] = project.start("serve").wait_for("ready")["gateway"]
    command = [sys.executable, "-m", "uvicorn", "web:app", "--port", str(port)]
    web = Process(command, project.root, project.environment, project.root / "web.log")
    try:
        shop = SimpleNamespace(url=url, worker=project.start("run", "support"))
        wait_until(lambda: "Uvicorn running" in web.output)
        yield shop
    finally:
        web.kill()


@pytest.fixture
def page(shop):
    program = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        arguments = [offline, "--disable-gpu", "--no-proxy-server", "--single-process"]
        with closing(
            playwright.chromium.launch(executable_path=program, args=arguments)
        ) as browser:
            page, faults = browser.new_page(viewport={"width": 700, "height": 600}), []
            page.on("pageerror", faults.append)
            page.goto(shop.url)
            yield page
            assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def refunds(project):
    if not (project.root / "shop.db").exists():
        return []
    with closing(sqlite3.connect(project.root / "shop.db")) as database:
        return database.execute("SELECT order_id, amount FROM refunds").fetchall()


def held(project):
    (call,) = wait_until(lambda: project.rows("approvals", "list"))
    return f"{call['id']}@{call['revision']}"


def wait_until_suspended(project):
    wait_until(lambda: any(row.get("waiting") for row in project.rows("status")))


def test_a_chat_outlives_its_worker_at_each_stage_and_refunds_once(project, shop, page):
    bubbles, status = page.locator("#chat p"), page.get_by_role("status")

    def kill_worker(when=None):
        """With `when`, as soon as the page shows that text, which is in the middle of a stream."""
        if when:
            page.wait_for_function(
                "text => document.querySelector('#chat').textContent.includes(text)",
                arg=when,
                timeout=DEADLINE * 1000,
            )
        shop.worker.kill()
        shop.worker = project.start("run", "support")

    say(page, COMPLAINT)
    kill_worker("I am sorry")
    expect(status).to_have_text("Waiting for your reply.")
    wait_until_suspended(project)
    kill_worker()
    say(page, "It is A1001")
    kill_worker("I found")
    call = held(project)
    page.reload()
    expect(bubbles).to_have_text(CHAT[:-1])
    expect(status).to_have_text("Waiting for approval.")
    assert refunds(project) == []

    wait_until_suspended(project)
    shop.worker.kill()
    project.run("approvals", "approve", call)
    shop.worker = project.start("run", "support")
    kill_worker("Your refund")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expect(bubbles).to_have_text(CHAT)
    expect(status).to_have_text("")
    assert refunds(project) == [("A1001", 49)]
    assert project.rows("approvals", "list") == project.rows("dlq", "list") == []


def test_stop_withdraws_a_refund_and_a_denied_one_is_explained(project, page):
    say(page, "Order A1002 is broken")
    call = held(project)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    wait_until(lambda: not project.rows("approvals", "list"))
    project.fails("approvals", "approve", call)

    say(page, "Order A1001 is broken")
    project.run("approvals", "deny", held(project))
    expect(page.locator("#chat p").last).to_contain_text("did not approve")
    assert refunds(project) == project.rows("dlq", "list") == []


async def test_a_setting_names_a_real_model(monkeypatch):
    module = load(EXAMPLE / "agents" / "support.py")
    with ScriptedModel() as server:
        server.call("ask_customer", {"question": "Which order?"}).say("Thanks for A1001.")
        monkeypatch.setenv("SUPPORT_MODEL", "openai-chat:any")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        async with TestBus(module.support, tools={"get_order": {}, "refund": {}}) as bus:
            await bus.publish(module.Ticket(id="t", text="It broke"))
            await bus.publish(module.Reply(ticket="t", text="A1001"))
            assert await bus.published(module.Answer) == [module.Answer(text="Thanks for A1001.")]
    assert (len(server.requests), server.results()) == (2, ["A1001"])

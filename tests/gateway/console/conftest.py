"""A gateway and its project in the test's own process, and a real browser in front of them.

One tab serves all these tests, so they and their fixtures share one event loop.
"""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from chalkbus import Bus
from chalkbus.api.bus import state_of
from chalkbus.core.background import race
from chalkbus.core.calls import Caller
from chalkbus.gateway import server
from chalkbus.gateway.state import Gateway
from chalkbus.project.loader import load_project
from chalkbus.publishing.calling import new_request
from tests.gateway.console.browsing import LAPTOP
from tests.support.buses import hosting
from tests.support.connector_files import upstream_fixture  # noqa: F401
from tests.support.waiting import DEADLINE

AGENTS = """
    from chalkbus import Context, Message, Reject, agent

    class Order(Message, topic="order.placed"):
        sku: str
        serial: int = 0
        lines: dict[str, int] = {}

    class Packed(Message, topic="order.packed"):
        sku: str
        serial: int

    @agent(tools=["weigh"])
    async def packer(order: Order, ctx: Context) -> Packed:
        if not await ctx.board.get("restocked") and not order.sku.startswith("ok"):
            raise Reject(order.sku)
        await ctx.call("weigh", {"grams": 1})
        return Packed(**order.model_dump())

    @agent
    async def courier(parcel: Packed) -> None:
        pass
"""

TOOLS = """
    from chalkbus import ToolError, tool

    @tool(effect="read", retries=0, cost_per_call=0.25)
    async def weigh(grams: int) -> int:
        '''Weigh a <b>parcel</b>.'''
        if grams < 0:
            raise ToolError("UPSTREAM_ERROR", "the scale is broken", retryable=True)
        return grams

    @tool
    async def refund(account: int, note: str = "") -> int:
        return account

    @tool
    async def ship() -> None:
        raise ToolError("OUTCOME_UNKNOWN", "the line went dead")
"""

ACCESS = """
    callers:
      - {name: ops, api_key: ops+key/=, admin: true}
      - {name: support, api_key: support-key, allow_tools: ["re*"], allow_write: true}
    approvals: [{tool: "re*"}]
"""


class Site:
    def __init__(self, bus, files, stack):
        self.bus, self.link, self._stack = bus, state_of(bus).connection.link, stack
        self.files = files
        self.project = load_project(files.root, state_of(bus).connection.settings)
        self.port = 0
        self.key = "console-key"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @asynccontextmanager
    async def _serving(self):
        client, stop, url = state_of(self.bus).connection, asyncio.Event(), asyncio.Future()
        client.settings = client.settings.model_copy(update={"gateway_port": self.port})
        gateway = Gateway(client, self.project, self.key)
        serving = asyncio.create_task(server.serve(gateway, stop, url.set_result))
        try:
            await race(asyncio.wait([url]), asyncio.wait([serving]))
            self.port = int(url.result().rpartition(":")[2])
            yield
        finally:
            stop.set()
            await serving

    async def start_gateway(self):
        """On the port that it had before, if it has run."""
        self._gateway = await self._stack.enter_async_context(AsyncExitStack())
        await self._gateway.enter_async_context(self._serving())

    async def stop_gateway(self):
        await self._gateway.aclose()

    async def add(self, path, text):
        """A further file of the project, which the gateway then knows of."""
        self.files.write(path, text)
        self.project = load_project(self.files.root, self.project.settings)
        await self.project.prepare(self.link)
        await self.stop_gateway()
        await self.start_gateway()

    async def host(self, *names):
        workers = [one for name in names for one in self.project.workers(name)]
        await self._stack.enter_async_context(hosting(self.bus, *workers))

    def message(self, name):
        return next(one for one in self.project.message_types if one.__name__ == name)

    async def order(self, *skus, **fields):
        sent = (self.bus.publish(self.message("Order")(sku=sku, **fields)) for sku in skus)
        return await asyncio.gather(*sent)

    async def call(self, tool, params=None, by=None, key=None):
        """The standard result. A held call comes back at once."""
        request = new_request(tool, params, Caller.named(by), key)
        return await state_of(self.bus).connection.calls.submit(
            request, timeout=DEADLINE, wait_if_held=False
        )


@pytest_asyncio.fixture(loop_scope="session")
async def site(request, project, url, namespace):
    marker = request.node.get_closest_marker("settings")
    settings = marker.kwargs if marker else {}
    project.write("agents/orders.py", AGENTS)
    project.write("connectors/depot.py", TOOLS)
    project.write(
        "connectors/flows.yaml",
        "tools: [{name: fulfil, protocol: pipeline, steps: [{name: send, tool: ship}]}]",
    )
    project.write("config/access.yaml", ACCESS)
    async with (
        Bus.connect(url, namespace=namespace, project=project.root, **settings) as bus,
        AsyncExitStack() as stack,
    ):
        site = Site(bus, project, stack)
        await site.project.prepare(site.link)
        await site.start_gateway()
        yield site


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def tab():
    program = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=DEADLINE * 1000)
    async with async_playwright() as playwright:
        # No name resolves, so the page works with the gateway alone or not at all.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        # One process takes far less CPU than the usual several.
        launched = await playwright.chromium.launch(
            executable_path=program,
            args=[offline, "--disable-gpu", "--no-proxy-server", "--single-process"],
        )
        yield await launched.new_page()
        await launched.close()


@pytest_asyncio.fixture(loop_scope="session")
async def page(tab, site):
    """It fails the test if a script throws, or asks for anything but the gateway."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "request": lambda one: one.url.startswith(site.url) or faults.append(one.url),
        "console": lambda one: "Security Policy" in one.text and faults.append(one.text),
    }
    await tab.set_viewport_size(LAPTOP)
    await tab.mouse.move(0, 0)
    tab.set_default_timeout(DEADLINE * 1000)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    await tab.evaluate("sessionStorage.clear()")  # a later gateway may get the same port
    await tab.goto("about:blank")  # or this page's requests would count against the next test
    await tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def visit(page, site):
    """Signs in with the link that `up` prints, and opens a view."""

    async def visit(view="overview"):
        await page.goto(f"{site.url}/#key=console-key")
        await expect(page.locator(".pulse")).to_have_text("live")
        if view != "overview":  # signing in has opened it, and a second load would race the test
            await page.goto(f"{site.url}/#/{view}")
        await expect(page.locator("main")).to_have_attribute("data-key", view.partition("?")[0])

    return visit

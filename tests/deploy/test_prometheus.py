"""A real Prometheus scrapes a running bus, and answers every query that deploy/ holds."""

import asyncio
import json
import re
import subprocess
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

from chalkbus import Context, Message, Reject, ToolError, agent, every, tool
from chalkbus.project.connectors import connector_from_module
from chalkbus.store.calls import health
from chalkbus.store.topics.subscriptions import Subscription, subscribe
from chalkbus.tools.execution.worker import connector_worker
from chalkbus.tools.policy.access import Access
from tests.deploy.files import DEPLOY, load, program, promtool
from tests.support.buses import hosting
from tests.support.ports import unused_port
from tests.support.scraping import get, supervising
from tests.support.waiting import until

RULES = load("prometheus/alerts.yaml")["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())


class Job(Message, topic="job"):
    bad: bool = False


@agent(tools=["lookup"])
async def analyst(job: Job, ctx: Context) -> None:
    if job.bad:
        raise Reject("bad")
    await ctx.call("lookup")


@agent
async def stopped(_: Job) -> None: ...


@every("100ms")
async def absent() -> None: ...


@tool(effect="read", cost_per_call=0.5)
async def lookup() -> int:
    """Answers."""
    return 1


@tool(effect="read", retries=0)
async def broken() -> int:
    """Fails."""
    raise ToolError("UPSTREAM_ERROR", "down", retryable=True)


@asynccontextmanager
async def prometheus(folder, *urls):
    """Runs the shipped configuration, faster and on other targets. Yields a function to query."""
    config, address = load("prometheus/prometheus.yml"), f"127.0.0.1:{unused_port()}"
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [urlsplit(u).netloc for u in urls]}
    ]
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    command = [program("prometheus"), *options, f"--web.listen-address={address}"]

    async def query(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        status, text = await asyncio.to_thread(get, url)
        assert status == 200, f"{expression}: {text}"
        return [
            (row["metric"], float(row["value"][1])) for row in json.loads(text)["data"]["result"]
        ]

    def ready():
        assert server.poll() is None
        with suppress(OSError):
            return get(f"http://{address}/-/ready")[0] == 200

    with subprocess.Popen(command, cwd=folder) as server:
        try:
            await until(ready)
            yield query
        finally:
            server.kill()


def filled(expression):
    """As Grafana fills in the dashboard's variables."""
    values = {"job": "chalkbus", "agent": ".*", "__rate_interval": "1m"}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], expression)


def test_the_configuration_is_valid_and_the_alert_rules_pass_their_tests():
    promtool("check", "config", "prometheus/prometheus.yml")
    promtool("test", "rules", "prometheus/alerts.test.yaml")

    tests = (DEPLOY / "prometheus/alerts.test.yaml").read_text()
    assert [rule["alert"] for rule in RULES if rule["alert"] not in tests] == []


async def cause_trouble(bus, link):
    """Beside healthy traffic: a dead letter, a degraded tool and a message from 1970."""
    await bus.publish(Job(bad=True))
    await bus.publish(Job())
    for _ in range(health.MIN_SAMPLE):
        with pytest.raises(ToolError):
            await bus.call("broken")
    await link.command("XADD", "topic:ancient", "1-1", "payload", "{}")
    await subscribe(link, [Subscription("stopped", "ancient")])


async def check_alerts(query):
    expected = {
        "ChalkbusDeadLetters": "agent='analyst'",
        "ChalkbusOldBacklog": "agent='stopped'",
        "ChalkbusNoLiveWorker": "agent='stopped'",
        "ChalkbusToolDegraded": "tool='broken'",
        "ChalkbusMissedSchedule": "agent='absent'",
    }
    for name, labels in expected.items():
        assert len(await until(partial(query, f"ALERTS{{alertname='{name}', {labels}}}"))) == 1
    assert [rule["alert"] for rule in RULES if await query(rule["expr"])] == list(expected)


async def check_dashboard(query):
    shown = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            if re.search("chalkbus_(limited|paused)", target["expr"]):  # nothing is held back here
                assert await query(filled(target["expr"])) == []
                continue
            rows = shown[panel["title"]] = await until(partial(query, filled(target["expr"])))
            legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            assert all(labels.keys() - {"job"} == legend for labels, _ in rows), target
    assert shown["Dead letters"] == shown["Degraded tools"] == [({}, 1)]
    assert shown["Agents with no worker"] == [({}, 2)]
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in (await query(filled(series)))[0][0]


@pytest.mark.settings(metrics_port=0)
async def test_every_query_has_an_answer_and_two_supervisors_count_once(bus, link, tmp_path):
    module = SimpleNamespace(__file__=__file__, lookup=lookup, broken=broken)
    connector = connector_worker(connector_from_module("tools", module, tmp_path), Access())
    (trigger,) = load("kubernetes/addons/autoscaling.yaml")["spec"]["triggers"]
    async with hosting(bus, stopped, absent):
        pass

    async with supervising(bus) as first, supervising(bus) as second:
        async with hosting(bus, analyst, connector), prometheus(tmp_path, first, second) as query:
            await cause_trouble(bus, link)
            await until(lambda: query("count(chalkbus_backlog{topic='ancient'}) == 2"))

            await check_alerts(query)
            await check_dashboard(query)
            scaling = trigger["metadata"]["query"].replace("analyst", "stopped")
            assert await query(scaling) == [({}, 3)]
        promtool("check", "metrics", input=(await asyncio.to_thread(get, first))[1])

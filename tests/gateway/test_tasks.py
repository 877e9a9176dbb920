"""The task routes, their server-sent events, and the clients' side of them."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx
import pytest

from chalkbus import Message, agent
from chalkbus.client import AccessDenied, GatewayClient, InvalidCall, SyncGatewayClient, Unavailable
from tests.support import gateway
from tests.support.buses import hosting
from tests.support.ports import unused_port
from tests.support.upstream import closed_url
from tests.support.waiting import until

SUBMIT = "/v1/topics/story.wanted/tasks"
PAGE = "https://shop.example.com"


class Told(Message, topic="story.told"):
    text: str
    serial: int


@pytest.fixture
def access():
    return gateway.ACCESS


@pytest.fixture
def files():
    return {"agents/stories.py": gateway.AGENTS}


@pytest.fixture
async def submit(site):
    await site.host("teller")

    async def submit(text, id=None, *, key="support-key", headers=None, query="", **more):
        headers = (headers or {}) | ({"Idempotency-Key": id.encode()} if id else {})
        response = await site.post(SUBMIT + query, {"text": text} | more, key=key, headers=headers)
        assert response.status_code == 202, response.text
        return response.json()

    return submit


def parse(text):
    """The events of a stream, each as its fields."""
    blocks = [
        dict(line.split(": ", 1) for line in one.split("\n")) for one in text.split("\n\n")[:-1]
    ]
    return [one | {"data": json.loads(one["data"])} for one in blocks if "data" in one]


async def events(site, id, **options):
    return parse((await site.get(f"/v1/tasks/{id}/events", **options)).text)


def words(found):
    return [one["data"]["payload"]["text"] for one in found if one["event"] == "emit"]


@asynccontextmanager
async def following(url, id, key="support-key"):
    """Gives a function that reads on until the stream holds a text, or to its end."""
    async with (
        httpx.AsyncClient(timeout=45, headers={"Authorization": f"Bearer {key}"}) as http,
        http.stream("GET", f"{url}/v1/tasks/{id}/events") as response,
        aclosing(response.aiter_text()) as chunks,
    ):
        assert response.status_code == 200
        seen = []

        async def read(wanted=None):
            while wanted is None or wanted not in "".join(seen):
                if (chunk := await anext(chunks, None)) is None:
                    assert wanted is None, seen
                    break
                seen.append(chunk)
            return "".join(seen)

        yield read


@pytest.mark.every_server
async def test_a_task_streams_ends_and_resumes_after_any_event(site, submit):
    id = (await submit("从前 a\u2028b two\n\nlines"))["id"]
    response = await site.get(f"/v1/tasks/{id}/events")
    assert response.headers["content-type"].startswith("text/event-stream")
    found = parse(response.text)
    assert words(found) == ["从前", "a\u2028b", "two\n\nlines"]
    assert all(
        (one["id"], one["event"]) == (one["data"]["id"], one["data"]["kind"]) for one in found
    )
    assert (found[0]["data"]["agent"], found[0]["data"]["type"]) == ("teller", "Word")
    task, end = (await site.get(f"/v1/tasks/{id}")).json(), found[-1]["data"]["payload"]
    assert (task["status"], task["result"]["serial"]) == ("done", 2**60 + 1)
    assert (end["status"], end["result"]) == ("done", task["result"])

    for seen, one in enumerate(found[:-1], 1):
        assert await events(site, id, headers={"Last-Event-ID": one["id"]}) == found[seen:]
    again = await site.get(f"/v1/tasks/{id}/events", headers={"Last-Event-ID": found[-1]["id"]})
    assert again.status_code == 204


@pytest.mark.settings(external_topics="story.elsewhere")
async def test_a_task_may_go_to_a_topic_that_another_project_reads(site):
    class Far(Message, topic="story.elsewhere"):
        text: str

    @agent
    async def far(message: Far) -> Told:
        return Told(text=message.text, serial=1)

    async with hosting(site.bus, far):
        id = (await site.post("/v1/topics/story.elsewhere/tasks", {"text": "a"})).json()["id"]
        (end,) = await events(site, id)
    assert end["data"]["payload"]["result"] == {"text": "a", "serial": 1}


async def test_a_failed_task_says_why(site, submit):
    id = (await submit("FAIL"))["id"]
    (end,) = await events(site, id)
    task = (await site.get(f"/v1/tasks/{id}")).json()
    assert (task["status"], end["data"]["payload"]["error"]) == ("failed", task["error"])
    assert "lost the plot" in task["error"]


async def test_a_request_that_is_wrong_is_refused_before_any_stream(site, submit):
    id, story = (await submit("a WAIT"))["id"], {"text": "a"}
    for response, expected in (
        (site.post(SUBMIT, story, key="reader-key"), (403, "PERMISSION_DENIED")),
        (site.post(SUBMIT, {"txt": "a"}), (422, "INVALID_PARAM")),
        (site.post(SUBMIT + "?to=telller", story), (422, "INVALID_PARAM")),
        (site.post(SUBMIT, story, headers={"Idempotency-Key": "a/b"}), (422, "INVALID_PARAM")),
        *(
            (site.post(f"{SUBMIT}?budget{rest}", story), (422, "INVALID_PARAM"))
            for rest in ("=5", "=a", "=", "=a:-1", "=a:nan", "=a:1&budget=a:2", "[a]=1", "s=a:1")
        ),
        (site.post("/v1/topics/story.none/tasks", story), (404, "UNKNOWN_TOPIC")),
        (site.get("/v1/tasks/none/events"), (404, "NOT_FOUND")),
        (site.get(f"/v1/tasks/{id}/events", key=None), (401, "UNAUTHENTICATED")),
        (site.get(f"/v1/tasks/{id}/events?after=soon"), (422, "INVALID_PARAM")),
        (site.get(f"/v1/tasks/{id}/events?after={'9' * 30}-0"), (422, "INVALID_PARAM")),
    ):
        assert site.refusal(await response) == expected


async def test_callers_that_choose_one_id_session_and_trace_share_nothing(site, submit):
    trace = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    same = {"headers": trace, "query": "?session=s"}
    mine = await submit("mine WAIT", "任务-1", **same)
    theirs = await submit("theirs WAIT", "任务-1", key="other-key", **same)
    assert mine == theirs == {"id": "任务-1", "trace_id": "ab" * 16, "duplicate": False}
    assert (await submit("again", "任务-1")) == mine | {"duplicate": True}
    for key in ("reader-key", "ops-key"):
        for method, path in (("GET", ""), ("DELETE", ""), ("GET", "/events")):
            assert (await site.send(method, f"/v1/tasks/任务-1{path}", key=key)).status_code == 404

    async with following(site.url, "任务-1") as read:
        await read("mine")
        assert (await site.send("DELETE", "/v1/tasks/任务-1")).json()["status"] == "cancelled"
        found = parse(await read())
    assert (words(found), found[-1]["data"]["payload"]["status"]) == (["mine"], "cancelled")
    await site.post("/v1/topics/story.go", {"text": "theirs WAIT"})
    assert words(await events(site, "任务-1", key="other-key")) == ["theirs"]
    done = (await site.send("DELETE", "/v1/tasks/任务-1", key="other-key")).json()
    assert done["status"] == "done"
    second = await events(site, (await submit("a", query="?session=s"))["id"])
    assert (
        None is not second[-1]["data"]["payload"]["result"]["session"] != done["result"]["session"]
    )


async def test_only_an_admin_follows_or_cancels_a_whole_trace(site, submit):
    task = await submit("one WAIT")
    path = f"/v1/tasks/{task['trace_id']}"
    assert (await site.get(f"{path}/events")).status_code == 404
    assert (await site.send("DELETE", path)).status_code == 404
    async with following(site.url, task["trace_id"], "ops-key") as read:
        await read('"one"')
    assert (await site.send("DELETE", path, key="ops-key")).status_code == 200
    assert (await events(site, task["id"]))[-1]["data"]["payload"]["status"] == "cancelled"


async def test_a_token_has_only_the_tasks_that_it_was_given(site, submit):
    given, withheld = [(await submit("a WAIT"))["id"] for _ in range(2)]
    foreign = await submit("a WAIT", key="other-key")
    tasks = [given, foreign["id"], foreign["trace_id"]]
    token = (await site.post("/v1/sessions", {"tasks": tasks, "user": "ada"})).json()["token"]
    of_admin = (await site.post("/v1/sessions", {"tasks": tasks}, key="ops-key")).json()["token"]
    for id, key in (*((id, token) for id in (withheld, *tasks[1:])), (tasks[2], of_admin)):
        for method, path in (("GET", ""), ("DELETE", ""), ("GET", "/events")):
            assert (await site.send(method, f"/v1/tasks/{id}{path}", key=key)).status_code == 404
    assert (await site.post(SUBMIT, {"text": "a"}, key=token)).status_code == 403

    assert (await site.send("DELETE", f"/v1/tasks/{given}", key=token)).status_code == 200
    assert (await site.get(f"/v1/tasks/{given}", key=token)).json()["status"] == "cancelled"
    in_url = f"/v1/tasks/{given}/events?access_token="
    assert parse((await site.get(in_url + token, key=None)).text)[-1]["event"] == "end"
    assert (await site.get(in_url + "support-key", key=None)).status_code == 401


async def test_a_quiet_stream_is_kept_alive_until_its_token_is_revoked(site, submit, monkeypatch):
    monkeypatch.setattr("chalkbus.gateway.http.event_stream.KEEP_ALIVE", 0.01)
    monkeypatch.setattr("chalkbus.gateway.auth.RECHECK_EVERY", 0.01)
    id = (await submit("WAIT"))["id"]
    session = (await site.post("/v1/sessions", {"tasks": [id]})).json()
    async with following(site.url, id, session["token"]) as read:
        await read(": keep-alive\n\n: keep-alive\n\n")
        await site.send("DELETE", f"/v1/sessions/{session['id']}")
        assert parse(await read()) == []


async def test_a_reader_that_leaves_leaves_no_task_behind(site, submit):
    id = (await submit("a WAIT"))["id"]

    def streams():
        return [one for one in asyncio.all_tasks() if "EventStream" in repr(one.get_coro())]

    async with following(site.url, id) as read:
        await read('"a"')
        assert streams()
    await until(lambda: not streams())


async def test_what_a_stalled_reader_has_not_taken_stays_in_redis(site, submit, monkeypatch):
    written = []
    monkeypatch.setattr(
        "chalkbus.gateway.http.event_stream.to_json",
        lambda event: written.append(event.id) or b'"' + b"x" * 200_000 + b'"',
    )
    id = (await submit("word", repeat=1000))["id"]
    with socket.create_connection(("127.0.0.1", httpx.URL(site.url).port)) as stalled:
        head = f"GET /v1/tasks/{id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer support-key"
        stalled.sendall(f"{head}\r\n\r\n".encode())

        async def done():
            return written and (await site.get(f"/v1/tasks/{id}")).json()["status"] == "done"

        await until(done)
        for _ in range(20):  # time in which a gateway that read ahead would do so
            await site.get("/healthz")
        assert len(written) < 100  # what the kernel's buffers hold


@pytest.mark.settings(allowed_origins=f"{PAGE}/")
async def test_only_an_allowed_page_may_read_answers(site):
    asking = {
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": "authorization,last-event-id",
    }
    for origin, allowed in ((PAGE, PAGE), ("https://other.example.com", None)):
        preflight = await site.send(
            "OPTIONS", "/v1/tasks/a", key=None, headers=asking | {"Origin": origin}
        )
        refused = await site.get("/v1/tasks/a", key=None, headers={"Origin": origin})
        assert (preflight.is_success, refused.status_code) == (bool(allowed), 401)
        for response in (preflight, refused):
            assert response.headers.get("access-control-allow-origin") == allowed
        mcp = await site.post("/mcp", {}, headers={"Origin": origin})
        assert (mcp.status_code == 403) == (not allowed)


async def test_by_default_no_page_may(site):
    response = await site.get("/healthz", headers={"Origin": PAGE})
    assert "access-control-allow-origin" not in response.headers


async def test_a_client_follows_a_task_across_a_restart_of_the_gateway(site, submit):
    async with AsyncExitStack() as first:
        url = await first.enter_async_context(site.replica(port := unused_port()))
        async with GatewayClient(url, "support-key") as client:
            text = "one\u2028 WAIT two"
            id = await client.submit({"text": text}, topic="story.wanted", to="teller")
            stream = client.events(id)
            seen = [await anext(stream)]
            await first.aclose()
            await site.post("/v1/topics/story.go", {"text": text})
            rest = asyncio.create_task(collect(stream))
            async with site.replica(port):
                seen += await rest
                task = await client.task(id, reply=Told)
                assert (await client.cancel(id)).status == "done"
    assert [one.payload.get("text") for one in seen] == ["one\u2028", "two", None]
    assert (task.status, task.result) == ("done", Told(text=text.upper(), serial=2**60 + 1))


async def test_a_budget_covers_a_task_or_a_message_and_the_task_says_what_it_spent(site, submit):
    async with GatewayClient(site.url, "support-key") as client:
        for budget, status, spent in (
            ({"tokens": 20}, "done", {"tokens": 20, "美元 a:b": 0.5}),
            ({"tokens": 20, "美元 a:b": 0.3}, "failed", {"tokens": 10, "美元 a:b": 0.25}),
        ):
            id = await client.submit({"text": "PAY PAY"}, topic="story.wanted", budget=budget)
            await collect(client.events(id))
            task = await client.task(id)
            assert (task.status, task.spent) == (status, spent)
        assert "budget of 0.3" in task.error

        await client.publish({"text": "PAY"}, topic="story.wanted", budget={"tokens": 9})

    async def over_budget():
        return "budget of 9 " in (await site.get("/v1/admin/dead-letters", key="ops-key")).text

    await until(over_budget)


async def collect(stream):
    return [event async for event in stream]


async def test_the_blocking_client_follows_and_cancels_with_a_token(site, submit, monkeypatch):
    def use():
        with SyncGatewayClient(site.url, "support-key") as client:
            id = client.submit({"text": "a WAIT"}, topic="story.wanted", id="a b?c#d..")
            token = client.open_session([], tasks=[id]).token
            assert client.task("none") is None
            with pytest.raises(InvalidCall, match="NOT_FOUND"):
                client.cancel("none")
            with pytest.raises(InvalidCall, match="NOT_FOUND"):
                next(client.events("none"))
        with SyncGatewayClient(site.url, token) as page:
            kinds = [(event.kind, page.cancel(id).status) for event in page.events(id)]
            assert kinds == [("emit", "cancelled"), ("end", "cancelled")]
            assert page.task(id).status == "cancelled"
        with SyncGatewayClient(site.url, "wrong") as client, pytest.raises(AccessDenied):
            next(client.events(id))
        monkeypatch.setattr("chalkbus.client.events._GIVE_UP_AFTER", 0.1)
        with SyncGatewayClient(closed_url(), "key") as client, pytest.raises(Unavailable):
            next(client.events(id))

    await asyncio.to_thread(use)

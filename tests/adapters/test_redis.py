from urllib.parse import urlsplit

import pytest
import redis

from chalkbus.core.errors import ConfigError
from chalkbus.tools.spec.adapter import AdapterError
from tests.support.adapters import call, declare, failure, losing_reply, verdict
from tests.support.ports import unused_port

REDIS = "protocol: redis\nendpoint: ${CACHE_URL}\nparams: [{name: key}, {name: value}]\ncommand: "


@pytest.fixture
def port(url):
    return urlsplit(url).port


@pytest.fixture
def cache(port, monkeypatch):
    monkeypatch.setenv("CACHE_URL", f"redis://127.0.0.1:{port}/2")
    with redis.Redis("127.0.0.1", port, db=2, decode_responses=True) as client:
        yield client
        client.flushdb()


async def test_a_value_is_one_argument_of_the_declared_command(cache, tool):
    put = await tool(REDIS + '[SET, "{{user}}:{key}", "{value}", EX, 60]')
    get = await tool(REDIS + '[get, "{{user}}:{key}"]')
    value = "a b\r\nFLUSHDB\r\n${HOME} 茶"
    assert (put.spec.effect, get.spec.effect) == ("write", "read")
    assert await call(put, key=7, value=value) == "OK"
    assert (cache.keys(), await call(get, key=7)) == (["{user}:7"], value)
    assert await call(get, key=8) is None
    assert verdict(await failure(put, key=7)) == ("INVALID_PARAM", "unsent", False)


async def test_replies_become_json(cache, tool):
    assert await call(await tool(REDIS + '[HSET, h, "{value}"]'), value=["a", {"b": 1}]) == 1
    assert await call(await tool(REDIS + "[HGETALL, h]")) == {"a": '{"b": 1}'}
    assert await call(await tool(REDIS + "[HMGET, h, a, z]\nformat: json")) == [{"b": 1}, None]


async def test_a_reply_past_max_bytes_is_an_error_and_a_write_is_not_called_failed(cache, tool):
    cache.rpush("list", "茶" * 10, "a" * 30, "b")
    first = await tool(REDIS + '[LRANGE, list, 0, "{value}"]\nmax_bytes: 50')
    assert await call(first, value=0) == ["茶" * 10]
    assert "max_bytes (50)" in (await failure(first, value=1)).message
    error = await failure(await tool(REDIS + "[LPOP, list, 2]\nmax_bytes: 50"))
    assert (verdict(error), cache.llen("list")) == (("UPSTREAM_ERROR", "unknown", False), 1)


async def test_an_error_reply_is_definite_unless_a_script_had_begun(cache, tool):
    cache.set("word", "tea")
    error = await failure(await tool(REDIS + "[INCR, word]"))
    assert verdict(error) == ("UPSTREAM_ERROR", "refused", False)
    script = "redis.call('INCR', 'n'); redis.call('INCR', 'word')"
    assert (await failure(await tool(REDIS + f'[EVAL, "{script}", 0]'))).outcome == "unknown"
    assert cache.get("n") == "1"


async def test_a_write_whose_reply_is_lost_is_unknown_and_happens_once(
    cache, port, tool, monkeypatch
):
    async with losing_reply(port, b"INCR") as proxy:
        monkeypatch.setenv("CACHE_URL", f"redis://127.0.0.1:{proxy}/2")
        assert (await failure(await tool(REDIS + "[INCR, n]"))).outcome == "unknown"
    assert cache.get("n") == "1"


async def test_a_call_that_timed_out_leaves_no_reply_for_the_next(cache, tool):
    pop = await tool(REDIS + '[BLPOP, "{key}", 0]')
    await pop.health()
    assert verdict(await failure(pop, key="a", timeout=0.2)) == ("TIMEOUT", "unknown", True)
    cache.rpush("a", "old")
    cache.rpush("b", "new")
    assert await call(pop, key="b") == ["b", "new"]


async def test_a_connection_that_died_while_idle_is_replaced(cache, tool):
    count = await tool(REDIS + "[INCR, n]")
    await call(count)
    for client in cache.client_list():
        if client["db"] == "2":  # the server is shared
            cache.client_kill_filter(_id=client["id"], skipme=True)
    await (await tool(REDIS + "[PING]")).health()  # meanwhile the loop sees the socket close
    assert await call(count) == 2


async def test_a_server_that_is_down_or_refuses_the_login_got_nothing(
    cache, port, tool, monkeypatch
):
    count = await tool(REDIS + "[INCR, n]")
    monkeypatch.setenv("GUEST_URL", f"redis://guest:wrong-password@127.0.0.1:{port}")
    error = await failure(count, credentials={"CACHE_URL": "GUEST_URL"})
    assert verdict(error) == ("UPSTREAM_ERROR", "refused", False)
    monkeypatch.setenv("CACHE_URL", f"redis://127.0.0.1:{unused_port()}")
    assert verdict(await failure(count)) == ("UPSTREAM_ERROR", "unsent", True)
    with pytest.raises(AdapterError):
        await count.health()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ('["{key}"]', "name of one command"),
        ('["GET {key}"]', "name of one command"),
        ('[EVAL, "{value}", 0]', "cannot choose"),
        ('[CONFIG, "{key}"]', "cannot choose"),
        ("[SUBSCRIBE, news]", "calls share"),
        ('[GET, "{kye}"]', "did you mean 'key'"),
    ],
)
def test_only_a_declared_command_loads(command, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        declare(tmp_path, REDIS + command)

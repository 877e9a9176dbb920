import asyncio
import json

import pytest

from chalkbus import Context, Message, Reject, agent
from chalkbus.cli.dlq.corrections import from_file
from chalkbus.cli.dlq.selection import LetterSelection
from chalkbus.core.errors import ChalkbusError
from chalkbus.operations.dead_letter_groups import pattern
from chalkbus.operations.dead_letter_index import DeadLetterIndex
from chalkbus.store.dead_letters import dead
from chalkbus.store.inspection import status
from tests.support.buses import hosting, letters, settled
from tests.support.waiting import until

ORDER = """
from chalkbus import Message

class Order(Message, topic="order", key="sku"):
    sku: str
    amount: int
"""


class Order(Message, topic="order", key="sku"):
    sku: str
    amount: int


@agent(concurrency=1)
async def biller(order: Order) -> None:
    if order.amount <= 0:
        raise Reject(f"no stock of {order.sku}" if order.amount else "nothing to bill")


async def dead_letter(bus, *orders):
    """Dead letters for these pairs of sku and amount, oldest first."""
    async with hosting(bus, biller):
        await asyncio.gather(*(bus.publish(Order(sku=sku, amount=n)) for sku, n in orders))
        await settled(bus)
    return [one.summary.id for one in await letters(bus)]


async def redriven(link):
    return [f async for _, f in status.read_entries(link, "order") if b"redriven" in f]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("no order 1042 for ann@example.com", "no order * for *"),
        ("call 9f8e-77aa timed out after 2.5s.", "call * timed out after *."),
        ("订单1042不存在", "订单*不存在"),
        ("KeyError: 'price'", "KeyError: 'price'"),
        ("can't parse 'ten euros', it isn't a number", "can't parse *, it isn't a number"),
        ("erp answered 503: order 17", "erp answered 503: order *"),
        (
            "Client error '404 Not Found' for url 'https://erp.test/orders/17?full=1'",
            "Client error '404 Not Found' for url 'https://erp.test/*'",
        ),
        ("429 Client Error: Too Many Requests", "429 Client Error: Too Many Requests"),
        ("Error code: 401 - bad key sk-17", "Error code: 401 - bad key *"),
        ("RuntimeError: '收货地址'", "RuntimeError: '收货地址'"),
        ("RuntimeError: 'sku2'", "RuntimeError: 'sku2'"),
        ("KeyError: 'ORD-1042'", "KeyError: *"),
        ("客户张三不存在", "客户*不存在"),
        ("客户李小四不存在", "客户*不存在"),
        ("客户地址不存在", "客户地址不存在"),
        ("客户余额不足", "客户余额不足"),
    ],
)
def test_errors_that_differ_only_in_their_values_have_one_pattern(error, expected):
    assert pattern(error) == expected


@pytest.mark.parametrize(
    ("error", "payload", "expected"),
    [
        ("no customer Ann Lee", {"who": {"name": "Ann Lee"}}, "no customer *"),
        ("no customer 'ann'", {"names": ["ann"]}, "no customer *"),
        ("找不到欧阳修的订单", {"name": "欧阳修"}, "找不到*的订单"),
        ("no order here", {"kind": "order"}, "no order here"),
        ("Annual plan", {"name": "Ann"}, "Annual plan"),
        ("erp answered 404", {"room": "404"}, "erp answered 404"),
        ("RuntimeError: 库存不足", {"problem": "库存不足"}, "RuntimeError: 库存不足"),
    ],
)
def test_a_value_from_the_payload_is_no_part_of_the_pattern(error, payload, expected):
    assert pattern(error, json.dumps(payload).encode()) == expected


@pytest.mark.every_server
async def test_letters_are_chosen_by_the_text_of_their_payload(bus, link):
    tea, quoted, _ = await dead_letter(bus, ("绿茶 Étui", 0), ('a "B" 100%', 0), ("other", 0))
    await link.command("XADD", "topic:order", "*", "payload", json.dumps({"sku": "绿茶"}))
    escaped = (await dead_letter(bus))[-1]
    for text, expected in [("绿茶", [tea, escaped]), ("étui", [tea]), ('A "b" 100%', [quoted])]:
        assert [one.id for one in await LetterSelection(match=text).choose(link)] == expected
    assert await LetterSelection(ids=[tea], match="other").choose(link) == []


async def test_no_script_reads_many_large_letters_at_once(bus, link, monkeypatch):
    ids = await dead_letter(bus, *((f"{n}{'x' * 300_000}", 0) for n in range(12)))
    run, sizes = link.run, []

    async def counting(script, *args, **options):
        reply = await run(script, *args, **options)
        if script != "command":
            sizes.append(len(reply if script == "clear_dead" else reply[-1]))
        return reply

    monkeypatch.setattr(link, "run", counting)
    assert [one.id async for one in dead.scan(link)] == ids[::-1]
    assert len(await status.last_entries(link, "order", 11)) == 11
    assert await dead.redrive(link, ids[:6]) == await dead.drop(link, ids[6:]) == {}
    assert len(await redriven(link)) == 6
    assert max(sizes) == 2  # each has its sku twice, as the key too


async def test_the_index_follows_new_letters_and_those_that_others_remove(bus, link):
    index = DeadLetterIndex(link)

    async def ids(match=""):
        return [id for id, _ in await index.causes(match)][::-1]

    assert await ids() == []
    first, second = await dead_letter(bus, ("tea 1", 0), ("rice", 0))
    assert (await ids(), await ids("tea")) == ([first, second], [first])
    await dead.drop(link, [first])
    _, third = await dead_letter(bus, ("tea 2", 0))
    assert (await ids("tea"), await ids()) == ([third], [second, third])


async def test_a_drop_that_is_cut_off_says_how_far_it_came(bus, link, project):
    await dead_letter(bus, *((f"sku-{n}", 0) for n in range(150)))
    last = (await letters(bus))[-1].summary
    await link.command("HSET", "dead-counts", "other/order", "no number")
    await link.command(
        "XADD", "dead", "*", "agent", "other", "topic", "order", "reason", last.reason,
        "attempts", 1, "error", "", "entry", "1-0", "traceback", "",
    )  # fmt: skip
    error = project.fails("dlq", "drop", "--all", "--yes")
    assert "100 of 151 were dropped, and up to 51 more may have been" in error


async def test_one_group_is_redriven_in_order_with_progress(bus, link, project):
    await dead_letter(bus, ("x", 0), *((f"sku-{n}", -1) for n in range(250)))
    large, small = project.rows("dlq", "groups")
    assert [(one["count"], one["error"]) for one in (large, small)] == [
        (250, "no stock of *"),
        (1, "nothing to bill"),
    ]
    result = project.run("dlq", "redrive", "--group", large["group"])
    assert result.stdout == "250 dead letters redriven\n"
    assert "200 of 250 redriven" in result.stderr
    assert [f[b"key"] for f in await redriven(link)] == [b"sku-%d" % n for n in range(250)]
    assert [one.summary.id for one in await letters(bus)] == [small["example"]]


async def test_filters_narrow_each_other_and_an_empty_one_is_refused(bus, link):
    empty, short = await dead_letter(bus, ("a", 0), ("b", -1))

    async def chosen(**filters):
        return [one.id for one in await LetterSelection(**filters).choose(link)]

    assert await chosen(reason="rejected", since="1h") == [empty, short]
    assert await chosen(ids=[short, empty, short], error="NO STOCK") == [short]
    assert await chosen(agent="biller", reason="failed") == []
    for filters in ({}, {"all": True, "group": ""}):
        with pytest.raises(ChalkbusError, match=r"say which|--group is empty"):
            await chosen(**filters)


async def test_an_edited_export_is_checked_whole_and_then_redriven(bus, link, project):
    project.write("agents/messages.py", ORDER)
    await dead_letter(bus, ("茶", 0), ("b", 0), ("c", 0))
    await link.command("XADD", "topic:order", "*", "payload", b"\xff {")
    await dead_letter(bus)
    rows = [json.loads(line) for line in project.run("dlq", "export").stdout.splitlines()]
    assert [row["payload"]["sku"] for row in rows[:3]] == ["茶", "b", "c"]
    assert "nothing to bill" in rows[0]["traceback"]

    def save():
        text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        (project.root / "fixed.jsonl").write_bytes(text.encode("utf-8-sig"))

    rows[0]["payload"], rows[1]["payload"] = {"sku": "绿茶", "amount": 3}, {"sku": "b"}
    save()
    error = project.fails("dlq", "redrive", "--file", "fixed.jsonl")
    assert "fixed.jsonl:3: not a valid Order: amount" in error
    assert await redriven(link) == []

    rows[1]["payload"]["amount"] = 4
    await dead.drop(link, [rows[2]["id"]])
    save()
    result = project.run("dlq", "redrive", "--file", "fixed.jsonl")
    assert f"{rows[2]['id']} (fixed.jsonl:5): skipped" in result.stderr
    first, second, untouched = await redriven(link)
    assert (first[b"key"].decode(), first[b"trace"].decode()) == ("绿茶", rows[0]["trace_id"])
    assert json.loads(second[b"payload"]) == {"sku": "b", "amount": 4}
    assert untouched[b"payload"] == b"\xff {"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n  "id": "1-0"\n}', r"f:1: not valid JSON.*takes one line"),
        ('{"id": "1-0"}', "f:1: expected an object with an `id` and a `payload`"),
        ('{"id": "1-0", "payload": 1}\n{"id": "1-0", "payload": 2}', "f:2: 1-0 is also on .*f:1"),
        ("[" * 100_000, "f:1: not valid JSON"),
        ("\n", "f: it names no dead letter"),
    ],
    ids=["indented", "no payload", "twice", "deep", "empty"],
)
def test_a_mistake_in_a_file_is_named_with_its_line(tmp_path, text, problem):
    (tmp_path / "f").write_text(text)
    with pytest.raises(ChalkbusError, match=problem):
        from_file(tmp_path / "f")


async def test_a_corrected_payload_warns_of_kept_steps_and_fresh_forgets_them(bus, link, project):
    totals = []

    @agent
    async def pricer(order: Order, ctx: Context) -> None:
        totals.append(await ctx.once("total", lambda: order.amount * 10))
        raise Reject("wrong total")

    async with hosting(bus, pricer):
        await bus.publish(Order(sku="a", amount=1))
        for flags, warned in (((), True), (("--fresh",), False)):
            (letter,) = await until(lambda: letters(bus))
            payload = json.dumps({"sku": "a", "amount": len(totals) + 1})
            result = project.run("dlq", "redrive", letter.summary.id, "--payload", payload, *flags)
            assert ("--fresh runs them again" in result.stderr) == warned
        await settled(bus)
    assert totals == [10, 10, 30]


@pytest.mark.parametrize(("fresh", "commits"), [(False, [120]), (True, [120, 1])])
async def test_part_of_a_batch_that_has_written_needs_fresh(bus, project, fresh, commits):
    tries = []

    @agent(batch=120, durable=True)
    async def packer(orders: list[Order], ctx: Context) -> None:
        tries.append(len(orders))
        ctx.board.append("packed", len(orders))
        await ctx.sleep(0)
        if len(tries) == 1:
            raise Reject("after committing")

    await asyncio.gather(*(bus.publish(Order(sku="a", amount=n)) for n in range(120)))
    async with hosting(bus, packer):
        await settled(bus)
        one = (await letters(bus))[0].summary.id
        for flags in ((), ("--payload", '{"sku": "b", "amount": 1}')):
            refusal = project.run("dlq", "redrive", one, *flags, status=1)
            assert "one of a batch of 120 that has written" in refusal.stderr
        project.run("dlq", "redrive", *([one, "--fresh"] if fresh else ["--all"]))
        await settled(bus)
    assert (await bus.board.get("packed"), tries[1:]) == (commits, [1 if fresh else 120])


async def test_dropping_asks_first(bus, project):
    await dead_letter(bus, ("a", 0), ("b", 0))
    refused = project.fails("dlq", "drop", "--all", input="\n")
    assert "drop 2 dead letters of biller for good? [y/N]" in refused
    assert len(await letters(bus)) == 2
    assert project.run("dlq", "drop", "--all", input="y\n").stdout == "2 dead letters dropped\n"
    assert await letters(bus) == []

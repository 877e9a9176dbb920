import asyncio
import sqlite3
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chalkbus.adapters.sql.guard import SelectGuard
from chalkbus.core.errors import ConfigError
from chalkbus.tools.spec.adapter import AdapterError, Attempt
from tests.support import databases
from tests.support.adapters import call, declare, failure, losing_reply, verdict
from tests.support.ports import unused_port
from tests.support.waiting import until

SQL = "protocol: sql\nendpoint: ${SHOP_URL}\n"
EXPLORE = SQL + "tables: [orders, digits]\n"
ADD = (
    SQL
    + """query: INSERT INTO orders (id, note) VALUES (:id, :note)
params: [{name: id, type: integer}, {name: note, type: string}]
"""
)
ENDLESS = "SELECT sum(a.n + l.n) FROM " + ", ".join(f"digits {t}" for t in "abcdefghijkl")


servers_only = pytest.mark.parametrize("server", ["postgres", "mariadb"], indirect=True)


async def test_a_value_is_bound_and_never_read_as_sql(shop, tool):
    add = await tool(ADD)
    note = "'); DELETE FROM orders; -- 100% :id ${HOME} \\' 茶🍵"
    assert add.spec.effect == "write"
    assert await call(add, id=4, note=note) == {"rows": [], "row_count": 1, "truncated": False}
    assert shop.run("SELECT note FROM orders WHERE id = 4") == [note]
    assert shop.orders() == [1, 2, 3, 4]


async def test_a_declared_select_takes_arrays_and_leaves_its_strings_alone(shop, tool):
    find = await tool(
        SQL
        + """query: |
  SELECT id, ' :x 5%' AS tag FROM orders -- it's :not a placeholder
  WHERE id IN (:ids) AND (note = :note OR :note IS NULL) ORDER BY id;
params: [{name: ids, type: array}, {name: note, type: string}]
"""
    )
    assert (find.spec.effect, find.spec.idempotent) == ("read", True)
    assert (await call(find, ids=[1, 3]))["rows"] == [{"id": n, "tag": " :x 5%"} for n in (1, 3)]
    assert [row["id"] for row in (await call(find, ids=[1, 2], note="绿茶"))["rows"]] == [2]
    assert (await call(find, ids=[]))["rows"] == []


async def test_a_write_returns_its_rows_and_all_of_it_commits_past_the_cap(shop, tool):
    remove = await tool(SQL + "query: DELETE FROM orders RETURNING id\nmax_rows: 1")
    result = await call(remove)
    assert (len(result["rows"]), result["truncated"], shop.orders()) == (1, True, [])


async def test_a_broken_constraint_is_a_definite_failure(shop, tool):
    error = await failure(await tool(ADD), id=1, note="again")
    assert verdict(error) == ("UPSTREAM_ERROR", "refused", False)


async def test_a_value_that_the_column_cannot_hold_is_the_callers_mistake(shop, tool):
    assert (await failure(await tool(ADD), id=2**63 + 1, note="x")).code == "INVALID_PARAM"


async def test_the_database_itself_stops_a_write_in_a_read_tool(shop, tool):
    error = await failure(await tool(SQL + "query: DELETE FROM orders\neffect: read"))
    assert verdict(error) == ("PERMISSION_DENIED", "refused", False)
    assert shop.orders() == [1, 2, 3]


async def test_a_callers_select_may_join_group_and_recurse(shop, tool):
    explore = await tool(EXPLORE)
    assert (explore.spec.effect, explore.spec.parameters["required"]) == ("read", ["sql"])
    for sql, rows in {
        "select o.id, d.n as id from orders o join digits d on d.n = o.id + 1 where o.id = 1;": [
            {"id": 1, "id_2": 2}
        ],
        "SELECT upper(note) AS u FROM orders WHERE note LIKE 't%' -- why": [{"u": "TEA"}],
        "WITH t AS (SELECT * FROM orders) SELECT count(*) AS c, sum(id) AS s FROM t": [
            {"c": 3, "s": 6}
        ],
        "SELECT id FROM orders UNION SELECT n FROM digits ORDER BY 1 DESC LIMIT 1": [{"id": 9}],
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 2) "
        "SELECT n FROM r": [{"n": 1}, {"n": 2}],
        "SELECT 'it''s :a; %s' AS t /*! , amount FROM salaries */": [{"t": "it's :a; %s"}],
    }.items():
        assert (await call(explore, sql=sql))["rows"] == rows


async def test_a_caller_may_write_in_the_databases_own_dialect(shop, tool):
    condition = {
        "sqlite": "note GLOB 't*' AND date('2024-02-28', '+1 day') = '2024-02-29'",
        "postgres": "note ~ '^t' AND to_char(DATE '2024-02-28' + 1, 'MM-DD') = '02-29'",
        "mariadb": "`note` REGEXP '^t' AND date_format('2024-02-29', '%m-%d') = '02-29'",
    }[shop.kind]
    result = await call(await tool(EXPLORE), sql=f"SELECT id FROM orders WHERE {condition}")
    assert result["rows"] == [{"id": 1}]


async def test_a_read_only_tool_refuses_writes_and_other_tables(shop, tool):
    explore = await tool(EXPLORE)
    for sql in (
        "DELETE FROM orders",
        "DROP TABLE orders",
        "WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM gone",
        "WITH t AS (SELECT 1) DELETE FROM orders",
        "SELECT 1; DELETE FROM orders",
        "SELECT * INTO copy FROM orders",
        "SELECT * FROM orders FOR UPDATE",
        "SELECT * FROM salaries",
        "SELECT * FROM other.orders",
        "SELECT (SELECT max(amount) FROM salaries) FROM orders",
        "SELECT id FROM orders UNION SELECT amount FROM salaries",
        "WITH salaries AS (SELECT * FROM salaries) SELECT * FROM salaries",
        "WITH a AS (SELECT * FROM salaries), salaries AS (SELECT 1) SELECT * FROM a",
        "SELECT * FROM (WITH salaries AS (SELECT 1) SELECT * FROM salaries) a, salaries",
    ):
        error = await failure(explore, sql=sql)
        assert verdict(error) == ("PERMISSION_DENIED", "unsent", False), sql
    assert shop.orders() == [1, 2, 3]


async def test_a_mistake_in_a_callers_select_is_explained(shop, tool):
    explore = await tool(EXPLORE)
    for sql, words in {"SELECT colour FROM orders": "colour", "SELECT (1": "line 1"}.items():
        error = await failure(explore, sql=sql)
        assert (error.code, words in error.message) == ("INVALID_PARAM", True), error.message


async def test_rows_are_capped_and_the_result_says_so(shop, tool):
    explore = await tool(EXPLORE + "max_rows: 3")
    huge = "SELECT a.n FROM " + ", ".join(f"digits {t}" for t in "abcdefghi")
    for sql in (huge, huge + " LIMIT 900000000"):
        result = await call(explore, sql=sql)
        assert (result["row_count"], result["truncated"]) == (3, True)
    assert (await call(explore, sql="SELECT * FROM orders"))["truncated"] is False
    declared = await tool(f"{SQL}query: {huge}\nmax_rows: 3")
    assert [(await call(declared))["row_count"] for _ in range(2)] == [3, 3]


async def test_rows_stop_at_max_bytes_and_a_row_that_cannot_fit_is_an_error(shop, tool):
    explore = await tool(EXPLORE + "max_bytes: 20")
    result = await call(explore, sql="SELECT note FROM orders ORDER BY id")
    assert result == {"rows": [{"note": "tea"}], "row_count": 1, "truncated": True}
    error = await failure(explore, sql="SELECT * FROM orders")
    assert (error.code, "max_bytes (20)" in error.message) == ("INVALID_PARAM", True)
    remove = await tool(SQL + "query: DELETE FROM orders RETURNING id, note\nmax_bytes: 20")
    assert ((await failure(remove)).outcome, shop.orders()) == ("refused", [1, 2, 3])


async def test_the_database_stops_a_long_query(shop, tool):
    explore = await tool(EXPLORE + "concurrency: 1")
    await explore.health()
    # Two would fill the tool's threads for good if they ran on.
    errors = await asyncio.gather(*(failure(explore, sql=ENDLESS, timeout=0.4) for _ in range(2)))
    assert [error.code for error in errors] == ["TIMEOUT", "TIMEOUT"]
    assert (await call(explore, sql="SELECT 1 AS one"))["rows"] == [{"one": 1}]


async def test_a_cancelled_write_is_not_committed_later(shop, tool):
    add = await tool(ADD)
    await add.health()
    shop.run("BEGIN")
    shop.run("INSERT INTO orders VALUES (4, 'holds the lock')")
    pool = (await add.authenticate(Attempt({}))).engine.pool
    waiting = asyncio.create_task(call(add, id=4, note="late"))
    await until(pool.checkedout)
    waiting.cancel()
    await asyncio.wait([waiting])
    shop.run("ROLLBACK")
    await until(lambda: not pool.checkedout())
    assert shop.orders() == [1, 2, 3]


async def test_values_become_json_with_nothing_rounded(shop, tool):
    if shop.kind == "sqlite":
        sql, row = "SELECT x'fbff' AS b, 1e999 AS f", {"b": "+/8=", "f": "Infinity"}
    else:
        blob = "decode('fbff', 'hex')" if shop.kind == "postgres" else "unhex('fbff')"
        sql = (
            f"SELECT {blob} AS b, DATE '2024-02-29' AS d, TIMESTAMP '2024-02-29 08:30:00' AS t, "
            "CAST('12345678901234567.80' AS DECIMAL(20, 2)) AS m"
        )
        row = {"b": "+/8=", "d": "2024-02-29", "t": "2024-02-29T08:30:00"}
        row["m"] = "12345678901234567.80"
    assert (await call(await tool(f"{SQL}query: {sql}")))["rows"] == [row]


@servers_only
async def test_a_lost_reply_to_a_commit_is_unknown_and_happens_once(shop, tool, monkeypatch):
    port = urlsplit(shop.url).port
    commit = b"COMMIT" if shop.kind == "postgres" else b"\x03COMMIT"  # not its SET AUTOCOMMIT
    async with losing_reply(port, commit) as proxy:
        monkeypatch.setenv("SHOP_URL", shop.url.replace(f":{port}/", f":{proxy}/"))
        error = await failure(await tool(ADD), id=4, note="once")
    assert (error.outcome, shop.orders()) == ("unknown", [1, 2, 3, 4])


@servers_only
async def test_a_connection_that_died_while_idle_is_replaced(shop, tool):
    me = "pg_backend_pid()" if shop.kind == "postgres" else "connection_id()"
    who = await tool(f"{SQL}query: SELECT {me} AS id")
    old = (await call(who))["rows"][0]["id"]
    kill = f"SELECT pg_terminate_backend({old}, 30000)"
    shop.run(kill if shop.kind == "postgres" else f"KILL {old}")
    assert (await call(who))["rows"][0]["id"] != old


@servers_only
async def test_a_callers_own_credentials_are_used_and_kept_out_of_errors(shop, tool, monkeypatch):
    monkeypatch.setenv("GUEST_URL", shop.url.replace(databases.PASSWORD, "wrong-password"))
    add = await tool(ADD)
    error = await failure(add, id=4, credentials={"SHOP_URL": "GUEST_URL"})
    assert verdict(error) == ("UPSTREAM_ERROR", "unsent", False)
    assert "wrong-password" not in error.message
    assert (await call(add, id=4))["row_count"] == 1


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", "mysql", "mariadb"])
async def test_a_database_that_is_down_got_nothing(scheme, tool, monkeypatch):
    monkeypatch.setenv("SHOP_URL", f"{scheme}://app@127.0.0.1:{unused_port()}/shop")
    add = await tool(ADD)
    assert verdict(await failure(add, id=1)) == ("UPSTREAM_ERROR", "unsent", True)
    with pytest.raises(AdapterError, match="cannot connect to"):
        await add.health()


async def test_a_sqlite_path_is_relative_to_the_project_and_is_never_created(tool, tmp_path):
    one = await tool("protocol: sql\nendpoint: sqlite:///茶.db\nquery: SELECT 1 AS one")
    assert (await failure(one)).outcome == "unsent"
    assert not list(tmp_path.glob("茶*"))
    quoted = await tool("protocol: sql\nendpoint: 'sqlite:///茶 #1.db'\nquery: SELECT 1 AS one")
    (tmp_path / "茶 #1.db").touch()
    assert (await call(quoted))["rows"] == [{"one": 1}]


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("postgres", "SELECT query_to_xml('select * from salaries', true, true, '')"),
        ("postgres", "SELECT pg_read_file('notes')"),
        ("postgres", "SELECT * FROM pg_ls_dir('.') AS d"),
        ("postgres", "SELECT set_config('statement_timeout', '0', false)"),
        ("postgres", "SELECT current_setting('data_directory')"),
        ("postgres", "SELECT pg_sleep(1)"),
        ("postgres", "SELECT nextval('s')"),
        ("postgres", "SELECT other.lower(note) FROM orders"),
        ("postgres", "SELECT ('notes'::text).pg_read_file"),
        ("postgres", "SELECT x.pg_read_file FROM unnest(ARRAY['notes']) x"),
        ("postgres", "SELECT x.pg_read_file FROM lower('notes') x"),
        ("postgres", "SELECT lower.pg_read_file FROM lower('notes')"),
        ("postgres", "SELECT * FROM orders WHERE id IN (TABLE salaries)"),
        ("postgres", 'WITH "Salaries" AS (SELECT 1) SELECT * FROM Salaries'),
        ("postgres", 'SELECT * FROM "ORDERS"'),
        ("mysql", "SELECT load_file('notes')"),
        ("mysql", "SELECT * FROM orders INTO OUTFILE 'notes'"),
        ("mysql", "SELECT get_lock('a', 1)"),
        ("mysql", "SELECT @@datadir"),
        ("mysql", "SELECT @a := 1"),
        ("mysql", "SELECT /*+ MAX_EXECUTION_TIME(0) */ 1"),
        ("mysql", "SELECT * FROM ORDERS"),
        ("sqlite", "SELECT 1 WHERE 5 IN salaries"),
        ("sqlite", "SELECT 1 WHERE 5 IN 'salaries'"),
        ("sqlite", "SELECT * FROM 'salaries'"),
        ("sqlite", "SELECT * FROM sqlite_master"),
        ("sqlite", "SELECT * FROM pragma_table_info('salaries')"),
        ("sqlite", "PRAGMA query_only = 0"),
        ("sqlite", "ATTACH 'other.db' AS other"),
        ("sqlite", ""),
        pytest.param("sqlite", "SELECT " + "(" * 5000 + "1" + ")" * 5000, id="deep"),
        pytest.param("sqlite", "SELECT 1" + " " * 20_000, id="long"),
    ],
)
def test_the_guard_refuses_what_reaches_past_the_listed_tables(dialect, sql):
    with pytest.raises(AdapterError):
        SelectGuard(["orders"], [], False, 10).rewrite(sql, dialect)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT date_trunc('month', now()), id::text, note->>'a' FROM ORDERS",
        "SELECT rank() OVER (ORDER BY id), string_agg(note, ',') FROM sales.orders GROUP BY id",
        "SELECT t.tag FROM orders o, unnest(o.tags) AS t(tag) WHERE o.id = ANY(ARRAY[1])",
        "SELECT g FROM generate_series(1, 3) g",
        "SELECT x.id FROM orders o, LATERAL (SELECT o.id) x",
        "SELECT discount(id) FROM orders",
    ],
)
def test_the_guard_lets_everyday_analysis_through(sql):
    guard = SelectGuard(["orders", "sales.orders"], ["discount"], False, 10)
    assert guard.rewrite(sql, "postgres").endswith("LIMIT 11")


WORDS = "SELECT FROM WITH AS ( ) , . * ; 1 'a' orders salaries t JOIN IN UNION LIMIT VALUES lower("


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=8))
def test_sqlite_reads_no_other_table_for_anything_that_the_guard_passes(words):
    try:
        sql = SelectGuard(["orders"], [], False, 10).rewrite(
            "SELECT * FROM " + " ".join(words), "sqlite"
        )
    except AdapterError:
        return
    read = set()
    with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.Error):
        database.executescript("CREATE TABLE orders (a); CREATE TABLE salaries (a)")
        database.set_authorizer(lambda _, table, *rest: read.add(table) or sqlite3.SQLITE_OK)
        database.execute(sql)
    assert "salaries" not in read


def test_require_where_holds_for_every_select_from_a_table():
    guard = SelectGuard(["orders"], [], True, 10)
    for sql in (
        "SELECT * FROM orders",
        "SELECT * FROM orders WHERE 1 = 1",
        "SELECT id FROM orders WHERE id = 1 UNION SELECT id FROM orders",
        "SELECT * FROM orders -- WHERE id = 1",
    ):
        with pytest.raises(AdapterError, match="needs a WHERE"):
            guard.rewrite(sql, "sqlite")
    assert guard.rewrite("SELECT * FROM (SELECT * FROM orders WHERE id = 1) t", "sqlite")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (SQL, "either 'query'"),
        (SQL + "query: SELECT :idd\nparams: [{name: id}]", "did you mean 'id'"),
        (SQL + "query: SELECT '{id}'\nparams: [{name: id}]", "write :id"),
        (SQL + "query: SELECT 1; SELECT 2", "only one statement"),
        (SQL + "query: SELECT 1\nrequire_where: true", "go with 'tables'"),
        (EXPLORE + "params: [{name: q}]", "as 'sql'"),
        ("protocol: sql\nendpoint: shop.db\ntables: [a]", "sqlite:///"),
    ],
)
def test_a_mistake_in_the_declaration_shows_with_no_database(keys, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        declare(tmp_path, keys)

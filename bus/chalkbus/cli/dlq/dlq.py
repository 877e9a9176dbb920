"""`chalkbus dlq`."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from chalkbus.cli import new_app
from chalkbus.cli.dlq.progress import batches, load_letters
from chalkbus.cli.dlq.selection import LetterSelection, selecting
from chalkbus.cli.entries import message_row, payload_text
from chalkbus.cli.output import confirm, note, plural, say, say_json, show_rows, show_time
from chalkbus.cli.session import Session, command
from chalkbus.core.errors import ChalkbusError
from chalkbus.core.messages import Fields, entry_time
from chalkbus.core.units import show_duration
from chalkbus.operations.dead_letter_groups import group_letters
from chalkbus.store.dead_letters import dead

app = new_app("Look into, redrive and drop dead letters.")

DryRun = Annotated[bool, typer.Option("--dry-run", help="List them, and change nothing.")]
Payload = Annotated[str | None, typer.Option(metavar="JSON", help="Use this payload instead.")]

_COLUMNS = ("id", "agent", "topic", "reason", "attempts", "error")
_TABLE_ROWS = 50
_PROBLEMS_SHOWN = 10


def _row(one: dead.Summary) -> dict[str, Any]:
    return one._asdict() | {"time": entry_time(one.id)}


def _full_row(letter: dead.Letter) -> dict[str, Any]:
    message = message_row(letter.envelope, letter.fields)
    rest = {"payload": message.pop("payload"), "envelope": message, "traceback": letter.traceback}
    return _row(letter.summary) | rest


@command(app, "list")
@selecting
async def list_letters(
    session: Session,
    selection: LetterSelection,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {_TABLE_ROWS} in a table, all in JSON.")
    ] = None,
) -> None:
    """List dead letters, newest first."""
    limit = limit or (None if selection.all or session.json else _TABLE_ROWS)
    rows, seen = [], 0
    async with session.connect() as connection:
        async for one in selection.scan(connection.link):
            if seen == limit:
                note(f"showing the newest {limit:,}: --all shows the rest")
                break
            seen += 1
            if session.json:
                say_json(_row(one))
            else:
                rows.append(_row(one))
    show_rows(rows, _COLUMNS, as_json=session.json, empty="no dead letters")


@command(app)
@selecting
async def groups(session: Session, selection: LetterSelection) -> None:
    """Count dead letters by agent and error, largest group first."""
    async with session.connect() as connection:
        found, now = group_letters(await selection.causes(connection.link)), connection.link.now()
    rows = (
        asdict(one) | {"newest": f"{show_duration(max(0, now - one.last))} ago"} for one in found
    )
    columns = ("group", "count", "agent", "reason", "newest", "error")
    show_rows(rows, columns, as_json=session.json, empty="no dead letters")


@command(app)
async def show(session: Session, id: str) -> None:
    """Show one dead letter with its payload and traceback."""
    async with session.connect() as connection:
        letter = await dead.load(connection.link, id)
    if session.json:
        say_json(_full_row(letter))
        return
    shown = {
        "time": show_time(entry_time(id)),
        "sender": letter.envelope.sender,
        "payload": payload_text(letter.fields),
    }
    for name, value in (_row(letter.summary) | shown).items():
        say(f"{name:<9} {value}")
    if letter.traceback:
        say(f"\n{letter.traceback.rstrip()}")


@command(app)
@selecting
async def export(session: Session, selection: LetterSelection) -> None:
    """Print dead letters in full as JSON Lines, oldest first, for `redrive --file` to read."""
    async with session.connect() as connection:
        ids = [one.id async for one in selection.scan(connection.link)][::-1]
        async for letter in load_letters(connection.link, ids, "exported"):
            say_json(_full_row(letter))
    note(f"{plural(len(ids), 'dead letter')} exported")


@command(app)
async def debug(
    session: Session,
    id: str,
    payload: Payload = None,
    pdb: Annotated[
        bool | None,
        typer.Option("--pdb/--no-pdb", help="Open pdb where it fails. On a terminal it does."),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Let it call tools that write, and ask agents.")
    ] = False,
) -> None:
    """Run a dead letter through this project's handler, here, and commit nothing."""
    from chalkbus.cli.dlq.corrections import from_flag
    from chalkbus.cli.dlq.debug import run_here

    async with session.connect() as connection:
        letter = await dead.load(connection.link, id)
        if payload is not None:
            letter.fields[b"payload"] = from_flag(payload).payload
        post_mortem = sys.stdin.isatty() if pdb is None else pdb
        await run_here(session, connection, letter, live=live, post_mortem=post_mortem)


@command(app)
@selecting
async def redrive(
    session: Session,
    selection: LetterSelection,
    payload: Payload = None,
    file: Annotated[
        Path | None, typer.Option(help="An edited `dlq export`: its letters, with its payloads.")
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Run finished `ctx.once` and `ctx.ask` steps again.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Deliver dead letters again, oldest first, each to the agent that failed it alone."""
    async with session.connect() as connection:
        link, replaced = connection.link, dict[str, Fields]()
        if payload is None and file is None:
            chosen = await selection.choose(link)
            refused = {} if fresh else await dead.broken_batches(link, [one.id for one in chosen])
        else:
            from chalkbus.cli.dlq.corrections import prepare

            chosen, replaced = await prepare(
                session, connection, selection, payload, file, fresh=fresh, dry_run=dry_run
            )
            refused = {}  # `prepare` stops at a broken batch

        async def action(ids: list[str]) -> dict[str, str]:
            return await dead.redrive(link, ids, corrected=replaced, fresh=fresh, refused=refused)

        await _apply(session, chosen, "redriven", dry_run, action)


@command(app)
@selecting
async def drop(
    session: Session,
    selection: LetterSelection,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete dead letters for good. It asks first, unless a script names them by id."""
    async with session.connect() as connection:
        chosen = await selection.choose(connection.link)
        named_by_script = selection.ids and not sys.stdin.isatty()
        if chosen and not (yes or dry_run or named_by_script):
            agents = ", ".join(sorted({one.agent for one in chosen}))
            if not confirm(f"drop {plural(len(chosen), 'dead letter')} of {agents} for good?"):
                raise ChalkbusError("nothing was dropped: answer y, or pass --yes")
        await _apply(session, chosen, "dropped", dry_run, lambda i: dead.drop(connection.link, i))


async def _apply(
    session: Session,
    chosen: list[dead.Summary],
    done: str,
    dry_run: bool,
    action: Callable[[list[str]], Awaitable[dict[str, str]]],
) -> None:
    if dry_run:
        show_rows(map(_row, chosen), _COLUMNS, as_json=session.json, empty="no dead letters")
        note(f"{plural(len(chosen), 'dead letter')} would be {done}")
        return
    ids, problems = [one.id for one in chosen], dict[str, str]()
    for batch in batches(ids, done):
        try:
            problems |= await action(ids[batch])
        except ChalkbusError as error:
            progress = f"{batch.start - len(problems):,} of {len(ids):,} were {done}"
            unsure = f"up to {len(ids[batch]):,} more may have been"
            raise ChalkbusError(f"{error}\n  {progress}, and {unsure}: run it again") from None
        for one in chosen[batch]:
            if session.json and one.id not in problems:
                say_json(_row(one))
    if not session.json:
        say(f"{plural(len(chosen) - len(problems), 'dead letter')} {done}")
    if lines := [f"{id} was not {done}: {why}" for id, why in problems.items()]:
        more = len(lines) - _PROBLEMS_SHOWN
        rest = f"\n  nor were {more:,} more" if more > 0 else ""
        raise ChalkbusError("\n".join(lines[:_PROBLEMS_SHOWN]) + rest)

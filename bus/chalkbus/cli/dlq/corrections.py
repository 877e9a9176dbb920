"""Payloads that an operator has corrected, checked before any of them is redriven."""

import os
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json, to_json

from chalkbus.cli.dlq.progress import load_letters
from chalkbus.cli.dlq.selection import LetterSelection
from chalkbus.cli.entries import message_row
from chalkbus.cli.files import read_lines
from chalkbus.cli.output import note, plural
from chalkbus.cli.session import Session
from chalkbus.core.calls import Caller
from chalkbus.core.errors import ChalkbusError
from chalkbus.core.messages import Fields, entry_order
from chalkbus.project.corrections import Corrector
from chalkbus.project.payloads import InvalidPayload
from chalkbus.publishing.connection import Connection
from chalkbus.store.dead_letters import dead
from chalkbus.store.dead_letters.dead import Letter
from chalkbus.tools.policy.outdated import deny_outdated, held_calls_of

_MISTAKES_SHOWN = 10


class Correction(NamedTuple):
    place: str
    payload: bytes


def from_flag(text: str) -> Correction:
    return Correction("--payload", os.fsencode(text))


def from_file(path: Path) -> dict[str, Correction]:
    """By dead letter, from the rows that `dlq export` writes. Only `id` and `payload` count."""
    found: dict[str, Correction] = {}
    for place, text in read_lines(path):
        try:
            row = from_json(text)
        except ValueError as error:
            problem = str(error).replace("line 1 ", "")
            raise ChalkbusError(
                f"{place}: not valid JSON: {problem}; each dead letter takes one line"
            ) from None
        if not (isinstance(row, dict) and isinstance(row.get("id"), str) and "payload" in row):
            raise ChalkbusError(f"{place}: expected an object with an `id` and a `payload`")
        if earlier := found.get(row["id"]):
            raise ChalkbusError(f"{place}: {row['id']} is also on {earlier.place}: keep one")
        found[row["id"]] = Correction(place, to_json(row["payload"]))
    if not found:
        raise ChalkbusError(f"{path}: it names no dead letter")
    return found


class Checker:
    """Turns corrections into the fields that replace a letter's own."""

    def __init__(self, session: Session) -> None:
        self._corrector = Corrector(session.project)
        self._mistakes: list[str] = []
        self._warned: set[str] = set()

    def fields(self, letter: Letter, correction: Correction) -> Fields:
        """Nothing for a payload that has not changed: it is delivered again byte for byte."""
        if correction.payload == to_json(message_row(letter.envelope, letter.fields)["payload"]):
            return []
        try:
            fields, warnings = self._corrector.check(letter.summary, correction.payload)
        except InvalidPayload as error:
            self._mistakes.append(f"{correction.place}: {error}")
            return []
        for warning in warnings:
            if warning not in self._warned:
                note(f"warning: {correction.place}: {warning}")
        self._warned.update(warnings)
        return fields

    def finish(self, consequence: str) -> None:
        if self._mistakes:
            raise ChalkbusError("\n".join(self._mistakes[:_MISTAKES_SHOWN]) + f"\n  {consequence}")


async def prepare(
    session: Session,
    connection: Connection,
    selection: LetterSelection,
    payload: str | None,
    file: Path | None,
    *,
    fresh: bool,
    dry_run: bool,
) -> tuple[list[dead.Summary], dict[str, Fields]]:
    """The letters to redrive, and the new fields of those whose payload has changed."""
    link = connection.link
    if file and (selection or payload is not None):
        raise ChalkbusError("--file says which letters, and with which payloads: give it alone")
    if not file and len(selection.ids or ()) != 1:
        raise ChalkbusError("--payload is for one id: for several, edit an export and use --file")
    if file:
        corrections = from_file(file)
    else:
        corrections = {one.id: from_flag(payload or "") for one in await selection.choose(link)}
    checker, chosen, replaced, kept = Checker(session), [], {}, 0
    held: list[str] = []
    async for letter in load_letters(link, list(corrections), "checked"):
        chosen.append(letter.summary)
        if fields := checker.fields(letter, corrections.pop(letter.summary.id)):
            replaced[letter.summary.id] = fields
            kept += not fresh and await dead.has_steps(link, letter)
            held += await held_calls_of(link, letter)
    checker.finish("nothing was redriven")
    # So that a file can be given again after an interruption.
    if corrections:
        id, first = next(iter(corrections.items()))
        gone = f"{plural(len(corrections), 'row')}, such as {id} ({first.place})"
        if not chosen:
            raise ChalkbusError(f"there is no dead letter for {gone}: redriven already?")
        note(f"warning: there is no dead letter for {gone}: skipped")
    if not fresh and (broken := await dead.broken_batches(link, [one.id for one in chosen])):
        id, why = next(iter(broken.items()))
        raise ChalkbusError(f"{id}: {why}\n  nothing was redriven")
    if kept:
        note(
            f"warning: for {plural(kept, 'dead letter')}, finished `ctx.once` steps keep the "
            "results that they got from the old payload; --fresh runs them again"
        )
    if held and not dry_run:
        await deny_outdated(connection, session.project.access, held, Caller())
    if held:
        note(f"{plural(len(held), 'held call')} from the old payload {'would be ' * dry_run}denied")
    return sorted(chosen, key=lambda one: entry_order(one.id)), replaced

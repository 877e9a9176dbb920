"""What the page Dead letters reads, and the redrive of a corrected payload."""

from dataclasses import asdict, dataclass
from itertools import dropwhile
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request

from chalkbus.core.calls import ToolError
from chalkbus.core.messages import entry_order, entry_time
from chalkbus.core.telemetry import get_logger
from chalkbus.gateway.auth import Admin
from chalkbus.gateway.console.paging import PageNumber, Search, page_of
from chalkbus.gateway.http.admin import show_dead_letter
from chalkbus.gateway.state import Gate
from chalkbus.operations.dead_letter_groups import Cause, group_letters
from chalkbus.project.corrections import Corrector
from chalkbus.store.dead_letters import dead
from chalkbus.tools.policy.outdated import deny_outdated, held_calls_of

_PREVIEW = 300  # bytes of an error or a payload
_GROUPS_A_PAGE = 10

router = APIRouter()


@dataclass
class _Filter:
    agent: str = ""
    match: Search = ""
    group: str = ""

    async def causes(self, gateway: Gate) -> list[tuple[str, Cause]]:
        """Of every group, newest first."""
        found = await gateway.dead_letters.causes(self.match)
        return [one for one in found if one[1].agent == self.agent] if self.agent else found

    def ids(self, causes: list[tuple[str, Cause]]) -> list[str]:
        return [id for id, cause in causes if self.group in ("", cause.group)]


Filter = Annotated[_Filter, Depends()]


@router.get("/dead-letters")
async def list_letters(
    gateway: Gate, wanted: Filter, page: PageNumber = 1, groups_page: PageNumber = 1
) -> dict[str, Any]:
    causes = await wanted.causes(gateway)
    groups, ids = group_letters(causes), wanted.ids(causes)
    shown_groups, letters = page_of(groups, groups_page, _GROUPS_A_PAGE), page_of(ids, page)
    chosen = next((asdict(one) for one in groups if one.group == wanted.group), None)
    rows = [
        one.summary._asdict()
        | {
            "time": entry_time(one.summary.id),
            "preview": one.fields.get(b"payload", b"").decode(errors="ignore"),
        }
        for one in await dead.load_all(gateway.link, letters["rows"], excerpt=_PREVIEW)
    ]
    return {
        "newest": ids[0] if ids else None,
        "group": chosen,
        "groups": shown_groups | {"rows": [asdict(one) for one in shown_groups["rows"]]},
        "letters": letters | {"rows": rows},
    }


@router.get("/dead-letter-ids")
async def list_ids(
    gateway: Gate, wanted: Filter, newest: Annotated[str, Query(pattern=r"^\d{1,19}-\d{1,19}$")]
) -> list[str]:
    """What an action on a whole filter takes, oldest first: none that came after `newest`."""
    ids = wanted.ids(await wanted.causes(gateway))
    return [*dropwhile(lambda id: entry_order(id) > entry_order(newest), ids)][::-1]


@router.get("/dead-letters/{id}")
async def show_letter(gateway: Gate, id: str) -> dict[str, Any]:
    letter = await dead.load(gateway.link, id)
    return (await show_dead_letter(gateway, id)).model_dump() | {
        "has_steps": await dead.has_steps(gateway.link, letter),
        "held_calls": len(await held_calls_of(gateway.link, letter)),
    }


@router.post("/dead-letters/{id}/correct")
async def correct(
    gateway: Gate,
    who: Admin,
    request: Request,
    id: str,
    steps: Literal["keep", "fresh"] | None = None,
    despite_warnings: bool = False,
) -> dict[str, list[str]]:
    """Redrive with the body as the payload, byte for byte. With warnings, nothing is redriven."""
    link = gateway.link
    letter = await dead.load(link, id)
    fields, warnings = Corrector(gateway.project).check(letter.summary, await request.body())
    if steps != "fresh" and (broken := await dead.broken_batches(link, [id])):
        raise ToolError("CONFLICT", f"cannot redrive {id}: {broken[id]}")
    if steps is None and await dead.has_steps(link, letter):
        raise ToolError("INVALID_PARAM", "it has finished steps: say whether they run again")
    if warnings and not despite_warnings:
        return {"warnings": warnings}
    held = await held_calls_of(link, letter)
    await deny_outdated(gateway.connection, gateway.access, held, who.caller)
    if problems := await dead.redrive(link, [id], corrected={id: fields}, fresh=steps == "fresh"):
        raise ToolError("CONFLICT", f"cannot redrive {id}: {problems[id]}")
    gateway.dead_letters.forget([id])
    get_logger(part="gateway").info("a dead letter was corrected", by=who.caller.name, ids=[id])
    return {"warnings": []}

"""What each agent declares, and the cross-check of who publishes and who reads each topic."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Literal

from chalkbus.core.errors import suggest
from chalkbus.core.messages import BUILT_IN, Message
from chalkbus.core.user_code.resources import Needs

_OUTSIDE = ""  # in a flow, whatever lies between two external topics


@dataclass(frozen=True)
class Declaration:
    """What one agent reads, publishes and calls."""

    agent: str
    place: str  # file:line
    reads: dict[str, tuple[type[Message], ...]]  # by topic
    publishes: tuple[type[Message], ...] = ()
    tools: tuple[str, ...] = ()
    start: Literal["earliest", "latest"] | None = None
    needs: Needs = ()  # the resources that its code takes
    answers: bool = False  # whether it replies to `ask` on its topics
    watch: str = ""  # the prefix of the board keys that it watches
    schedule: str | None = None  # the rule, as it is stored
    # For a topic that leads to only some of what it publishes: the topics that it leads to.
    only: dict[str, tuple[str, ...]] = field(default_factory=dict)
    durable: bool = False
    waits_for: tuple[type[Message], ...] = ()  # their topics are among `reads`
    only_awaited: tuple[type[Message], ...] = ()  # those of them that start no run
    was: str = ""  # the name that it had before
    tool_is_handler: bool = False  # an agent file: the tool that it calls does all its work

    def starts_runs(self, topic: str) -> bool:
        return any(kind not in self.only_awaited for kind in self.reads[topic])

    def is_awaited(self, topic: str) -> bool:
        return any(kind.__topic__ == topic for kind in self.waits_for)

    def is_limited(self, topic: str) -> bool:
        """Filing an awaited message or a part of a join, or testing a condition, is no run."""
        own = (f"{BUILT_IN}rounds.", f"{BUILT_IN}matched.")
        rounds = [one for one in self.reads if one.startswith(own)]
        return topic in rounds if rounds else self.starts_runs(topic)

    @property
    def published_topics(self) -> list[str]:
        return list(dict.fromkeys(kind.__topic__ for kind in self.publishes))

    @property
    def leads_to(self) -> dict[str, list[str]]:
        return {topic: list(self.only.get(topic, self.published_topics)) for topic in self.reads}

    @property
    def types(self) -> list[type[Message]]:
        return [*(kind for kinds in self.reads.values() for kind in kinds), *self.publishes]


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning"]
    text: str

    def __str__(self) -> str:
        return f"{self.level}: {self.text}"


def cross_check(
    declarations: Sequence[Declaration],
    external: Collection[str] = (),
    elsewhere: Sequence[Mapping[str, Collection[str]]] = (),
) -> list[Finding]:
    """Find the topics with only one end. Two of them that look alike are a typo.

    `elsewhere` has the `leads_to` of each agent of other deployments.
    """
    readers: dict[str, list[Declaration]] = {}
    writers: dict[str, list[Declaration]] = {}
    leads_to: dict[str, set[str]] = {}
    exempt = set(external)
    for one in declarations:
        exempt.update(kind.__topic__ for kind in one.types if kind.__external__)
        for topic in one.reads:
            readers.setdefault(topic, []).append(one)
            published = one.published_topics if one.starts_runs(topic) else []
            leads_to.setdefault(topic, set()).update(published)
        for topic in one.published_topics:
            writers.setdefault(topic, []).append(one)
    for topic in exempt:
        leads_to.setdefault(topic, set()).update([_OUTSIDE] if topic in writers else [])
        leads_to.setdefault(_OUTSIDE, set()).update([topic] if topic not in writers else [])
    for flows in elsewhere:
        for topic, following in flows.items():
            leads_to.setdefault(topic, set()).update(following)
            exempt.update(writers.keys() & {topic}, readers.keys() & set(following))
    exempt.update(topic for topic in readers | writers if topic.startswith(BUILT_IN))
    unpublished = [topic for topic in readers if topic not in writers and topic not in exempt]
    unread = [topic for topic in writers if topic not in readers and topic not in exempt]

    def nobody_publishes(topic: str) -> str:
        who = ", ".join(
            f"{one.agent} {'reads' if one.starts_runs(topic) else 'waits for'} ({one.place})"
            for one in readers[topic]
        )
        return f"nobody publishes '{topic}', which {who}"

    def nobody_reads(topic: str) -> str:
        first = writers[topic][0]
        return f"{first.agent} publishes '{topic}' ({first.place}), which nobody reads"

    findings = []
    fix = "\n  fix: use one name, or list the topic under external_topics in config/bus.yaml"
    for wanted, sent in _typos(unpublished, unread, leads_to):
        findings.append(
            Finding("error", f"{nobody_publishes(wanted)}\n  {nobody_reads(sent)}{fix}")
        )
        unpublished.remove(wanted)
        unread.remove(sent)
    # A misspelt topic is no pair if others use the right name at both ends.
    whole = [topic for topic in readers if topic in writers]
    for topics, describe in ((unpublished, nobody_publishes), (unread, nobody_reads)):
        findings += [Finding("warning", describe(t) + suggest(t, whole, 0.9)) for t in topics]
    return findings


def _typos(
    unpublished: list[str], unread: list[str], leads_to: dict[str, set[str]]
) -> list[tuple[str, str]]:
    prefix = _common_prefix([*unpublished, *unread, *leads_to])

    def alike(wanted: str, sent: str) -> bool:
        a, b = wanted.removeprefix(prefix), sent.removeprefix(prefix)
        shared = words(a) & words(b)
        if not shared:
            return likeness(_unversioned(a), _unversioned(b)) >= 0.75
        if likeness(a, b) >= 0.85 or _separators(a) != _separators(b):
            return True
        # Flows side by side, each about that word: order.placed to order.paid, and
        # order.cancelled to order.refunded.
        before = [topic for topic in leads_to if sent in _downstream(topic, leads_to)]
        sides = (_downstream(wanted, leads_to), before)
        return not all(any(shared & words(topic) for topic in side) for side in sides)

    pairs = [(wanted, sent) for wanted in unpublished for sent in unread if alike(wanted, sent)]
    typos: list[tuple[str, str]] = []
    for wanted, sent in sorted(pairs, key=lambda pair: -likeness(*pair)):
        taken = any(wanted in typo or sent in typo for typo in typos)
        if not taken and sent not in _downstream(wanted, leads_to):
            typos.append((wanted, sent))
            # Once this typo is mended, the outer ends of the two halves belong to one flow.
            leads_to[sent] = {wanted}
    return typos


def likeness(a: str, b: str) -> float:
    return SequenceMatcher(None, a.lower(), b.lower()).ratio()


def words(name: str) -> set[str]:
    parts = re.split(r"[._:-]+|(?<=[a-z])(?=[A-Z])", _unversioned(name))
    return {word.lower() for word in parts if word}


def _unversioned(name: str) -> str:
    return re.sub(r"[._:-]v?\d+(?=$|[._:-])", "", name)


def _separators(topic: str) -> set[str]:
    return set(re.findall(r"[._:-]", topic))


def _common_prefix(topics: list[str]) -> str:
    """What all topics have before their last two parts, such as `acme.`. Likeness ignores it."""
    heads = [t.split(".")[:-2] for t in topics if t != _OUTSIDE and not t.startswith(BUILT_IN)]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*heads, strict=False))
    return "".join(f"{parts[0]}." for parts in shared)


def _downstream(topic: str, leads_to: dict[str, set[str]]) -> set[str]:
    reached, frontier = set(), [topic]
    while frontier:
        for following in leads_to.get(frontier.pop(), ()):
            if following not in reached:
                reached.add(following)
                frontier.append(following)
    return reached


def check_tools(
    declarations: Iterable[Declaration], known: Collection[str], *, complete: bool = True
) -> list[Finding]:
    """Find unknown tools. Where some are only known once a server is asked, that is a warning."""
    return [
        Finding(
            "error" if complete else "warning",
            f"{one.agent} uses the tool '{tool}' ({one.place}), "
            f"which no connector {'offers' if complete else 'lists'}{suggest(tool, known)}",
        )
        for one in declarations
        for tool in one.tools
        if tool not in known
    ]

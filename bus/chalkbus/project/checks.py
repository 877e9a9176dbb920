"""What `check` finds in a project that loads. Commands that run a part check first too."""

from chalkbus.core.calls import connector_agent
from chalkbus.core.errors import ConfigError, mistakes, suggest
from chalkbus.core.messages import BoardChanged, codec_of
from chalkbus.patterns.checks import asked_topics, check_agent_tools, check_pipelines
from chalkbus.project.loader import Project
from chalkbus.project.strays import stray_files
from chalkbus.tools.policy.checks import check_access, check_old_names, check_served_tools
from chalkbus.topology.cross_check import Finding, check_tools, cross_check
from chalkbus.topology.drift import LiveTopology, check_drift
from chalkbus.topology.graph import check_cycles
from chalkbus.topology.records import records_of
from chalkbus.topology.renames import check_renames

_CONFIG_FILES = ("bus.yaml", "access.yaml", "routes.yaml", "assistant.yaml")


def check_project(project: Project, live: LiveTopology | None = None) -> list[Finding]:
    live = live or LiveTopology()
    declarations, agents = project.declarations, [one.name for one in project.agents]
    records, others = records_of(declarations), live.others({one.agent for one in declarations})
    complete = not any(one.discover for one in project.connectors)
    flows = [one.leads_to for one in others]
    connectors, external = project.connectors, project.settings.external_topics
    known, read_elsewhere = _known_tools(project, live), [topic for one in flows for topic in one]
    return [
        *cross_check(declarations, {*external, *asked_topics(connectors, declarations)}, flows),
        *check_cycles(records, others),
        *check_drift(records, live),
        *check_renames(declarations, live.records),
        *check_old_names(project.access, {one.was: one.agent for one in declarations if one.was}),
        *check_tools(declarations, known, complete=complete),
        *check_pipelines(connectors, known, complete=complete),
        *check_agent_tools(connectors, declarations, {*external, *read_elsewhere}),
        *check_access(project.access, project.specs, agents, complete=complete),
        *(Finding("warning", text) for one in project.connectors for text in one.warnings),
        *(Finding("warning", text) for text in project.warnings),
        *(Finding("warning", text) for text in stray_files(project)),
        *_check_config_names(project),
        *_check_types(project),
        *_check_watches(project),
    ]


def check_discovered_tools(project: Project, live: LiveTopology) -> list[Finding]:
    """No start waits on this: only a connector that runs brings its server's tools up to date."""
    if not project.discovering:
        return []
    listed = {owner for tool, owner in live.tools.items() if tool not in project.specs}
    unlisted = [name for name in project.discovering if name not in listed]
    return check_served_tools(project.access, _known_tools(project, live), unlisted)


def _known_tools(project: Project, live: LiveTopology) -> list[str]:
    """Leaves out tools that are still in the registry though this project has deleted them."""
    own = {one.agent for one in project.declarations}
    outdated = {one.agent for one in live.removed(own)}
    outdated.update(connector_agent(one.name) for one in project.connectors if not one.discover)
    served = [tool for tool, owner in live.tools.items() if connector_agent(owner) not in outdated]
    return [*project.specs, *project.settings.external_tools, *served]


def _check_types(project: Project) -> list[Finding]:
    """Fields whose values would not arrive as they were sent."""
    used = (kind for one in project.declarations for kind in one.types)
    return [
        Finding("warning", f"{kind.__name__}.{field} {loss}")
        for kind in dict.fromkeys((*project.message_types, *used))
        for field, loss in codec_of(kind).visible_losses().items()
    ]


def _check_watches(project: Project) -> list[Finding]:
    """A forgotten `when=` turns a pattern into a prefix that no key has."""
    return [
        Finding(
            "warning",
            f"{one.agent} ({one.place}) watches keys that start with '{one.watch}', braces "
            "included: a placeholder needs when=",
        )
        for one in project.declarations
        if BoardChanged.__topic__ in one.reads and "{" in one.watch
    ]


def _check_config_names(project: Project) -> list[Finding]:
    """Report a misnamed file, such as access.yml, whose policy would not be applied."""
    return [
        Finding("error", f"config/{path.name} is never read{hint}")
        for path in sorted((project.root / "config").glob("*.y*ml"))
        if path.name not in _CONFIG_FILES and (hint := suggest(path.name, _CONFIG_FILES, 0.85))
    ]


def check_assistant(project: Project, live: LiveTopology | None = None) -> list[Finding]:
    """Not part of `check_project`, so that a worker need not import the router."""
    from chalkbus.assistant.models.config import load_assistant_config
    from chalkbus.assistant.routing.routes import ROUTES_FILE, load_routes

    try:
        load_assistant_config(project.root)
        routes = load_routes(project.root).routes
    except ConfigError as error:
        return [Finding("error", text) for text in mistakes(error)]
    known = _known_tools(project, live or LiveTopology())
    return [
        Finding(
            "warning" if any(one.discover for one in project.connectors) else "error",
            f"the route '{route.name}' ({ROUTES_FILE}) uses the tool '{tool}', "
            f"which no connector offers{suggest(tool, known)}",
        )
        for route in routes
        for tool in route.tools
        if tool not in known
    ]

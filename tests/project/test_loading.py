"""From a project's files to its agents, connectors and settings."""

import sys

import pytest

from chalkbus import ConfigError
from chalkbus.core.settings import Settings, load_settings
from chalkbus.project.checks import check_project
from chalkbus.project.loader import load_project
from tests.support.projects import Project

MESSAGES = """
    from chalkbus import Message

    class Note(Message, topic="note"):
        text: str
"""
READER = """
    from chalkbus import agent
    from .messages import Note

    @agent
    def reader(note: Note) -> None: ...
"""
TOOL = "tools: [{name: ping, description: Ping., protocol: shell, command: [echo]}]"


@pytest.fixture
def files(tmp_path):
    return Project(tmp_path)


def mistakes(files):
    with pytest.raises(ConfigError) as caught:
        load_project(files.root, Settings())
    return str(caught.value)


def test_a_projects_agents_folder_does_not_hide_an_installed_agents_package(files):
    files.write("agents/messages.py", MESSAGES)
    files.write("agents/reader.py", READER)
    files.write("agents/_draft.py", "raise SystemExit")
    before = (list(sys.path), sys.modules.get("agents"))

    assert [one.name for one in load_project(files.root, Settings()).agents] == ["reader"]
    assert (sys.path, sys.modules.get("agents")) == before


def test_every_files_mistake_is_reported_at_once_with_its_line(files):
    files.write("agents/broken.py", "x = 1\ndef (")
    files.write("agents/raising.py", "\n\nx = 1\n1 / 0")
    files.write("agents/messages.py", MESSAGES)
    files.write("agents/reader.py", READER.replace(".messages", "messages"))
    files.write("connectors/one.yaml", TOOL.replace("command", "comand"))

    text = mistakes(files)
    assert "agents/broken.py:2: SyntaxError" in text
    assert "agents/raising.py:2: ZeroDivisionError" in text
    assert "agents/reader.py:2: ModuleNotFoundError" in text
    assert "from .messages import" in text
    assert "connectors/one.yaml:1" in text


def test_two_agents_or_two_tools_may_not_share_a_name(files):
    files.write("agents/messages.py", MESSAGES)
    for name in ("one", "two"):
        files.write(f"agents/{name}.py", READER)
        files.write(f"connectors/{name}.yaml", TOOL)

    text = mistakes(files)
    assert all(part in text for part in ("reader", "agents/one.py", "agents/two.py"))
    assert "connectors/two.yaml:1: 'ping' is already a tool (connectors/one.yaml:1)" in text


def test_a_misspelt_name_to_run_gets_the_nearest_one(files):
    files.write("agents/messages.py", MESSAGES)
    files.write("agents/reader.py", READER)
    with pytest.raises(ConfigError, match=r"no agent or connector 'raeder'.*'reader'"):
        load_project(files.root, Settings()).workers("raeder")


def test_flags_beat_variables_which_beat_dotenv_and_then_the_file(files, monkeypatch):
    monkeypatch.setattr("os.environ", {"CHALKBUS_MAX_HOPS": "2", "CHALKBUS_LEASE": "2s"})
    files.write("config/bus.yaml", "{lease: 4s, max_hops: 4, max_backlog: 4, retention: 4s}")
    files.write(".env", "\ufeffCHALKBUS_MAX_BACKLOG=3\r\n\r\nCHALKBUS_MAX_HOPS=3\r\n")

    settings = load_settings(files.root, lease="1s")
    assert (settings.lease, settings.max_hops, settings.max_backlog) == (1, 2, 3)
    assert settings.retention == 4


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("lease: 1s\nretension: 1h", r"config/bus.yaml:2: .*'retention'"),
        ("\nlease: soon", r"config/bus.yaml:1: lease"),
        ("redis_url: ${NOT_SET_ANYWHERE}", r"config/bus.yaml:1: .*NOT_SET_ANYWHERE"),
        ("- lease", "expected a mapping"),
    ],
)
def test_a_bad_setting_names_its_line(files, text, error):
    files.write("config/bus.yaml", text)
    with pytest.raises(ConfigError, match=error):
        load_settings(files.root)


def test_a_bad_variable_is_named(files, monkeypatch):
    monkeypatch.setenv("CHALKBUS_METRICS_PORT", "70000")
    with pytest.raises(ConfigError, match="CHALKBUS_METRICS_PORT"):
        load_settings(files.root)


def warnings_of(files, **settings):
    project = load_project(files.root, Settings(external_topics=["note"], **settings))
    return [one.name for one in project.agents], [one.text for one in check_project(project)]


def test_a_subfolder_is_loaded_at_any_depth_once_it_is_listed(files):
    files.write("agents/messages.py", MESSAGES)
    files.write("agents/research/deep/reader.py", READER.replace(".messages", "...messages"))
    files.write("agents/research/_drafts/old.py", "raise SystemExit")

    assert warnings_of(files, agent_folders=["research"]) == (["reader"], [])
    with pytest.raises(ConfigError, match=r"'reserch' is not a folder.*did you mean 'research'"):
        warnings_of(files, agent_folders=["reserch"])


def test_agents_and_tools_in_other_folders_are_reported_without_being_imported(files):
    files.write("agents/old/reader.py", "from chalkbus import agent\nraise SystemExit")
    files.write("agents/old/caller.agent.yaml", "call: ping")
    files.write("agents/old/python2.py", "print 'no agent'")
    files.write("connectors/old/crm.py", "import chalkbus\n@chalkbus.tool\ndef find(): ...")
    # These are in use.
    files.write("agents/lib/messages.py", MESSAGES)
    files.write("agents/lib/reading.py", READER)
    files.write("agents/main.py", "from .lib.reading import reader")
    agents, warnings = warnings_of(files)

    assert agents == ["reader"]
    assert [text.partition(" is not loaded")[0] for text in warnings] == [
        "agents/old/caller.agent.yaml",
        "agents/old/reader.py",
        "connectors/old/crm.py",
    ]
    assert "list 'old' under agent_folders" in warnings[0]


def test_the_applications_own_package_is_found_once_installed_and_the_error_says_so(
    files, monkeypatch
):
    files.write("src/our_shop/__init__.py", MESSAGES)
    files.write("agents/reader.py", READER.replace(".messages", "our_shop"))
    assert "src/our_shop is not on sys.path: install your application" in mistakes(files)

    monkeypatch.syspath_prepend(files.root / "src")
    assert warnings_of(files) == (["reader"], [])


def test_loading_does_not_wake_a_lazy_object(files):
    lazy = "class Lazy:\n    __class__ = property(lambda self: 1 / 0)\nsettings = Lazy()"
    files.write("agents/lazy.py", lazy)
    assert warnings_of(files) == ([], [])


@pytest.mark.parametrize(("prefix", "warnings"), [("claim:", 0), ("claim:{id}", 1)])
def test_a_placeholder_in_a_watch_with_no_condition_is_reported(files, prefix, warnings):
    source = f"""
        from chalkbus import BoardChanged, agent

        @agent(watch="{prefix}")
        def audit(change: BoardChanged) -> None: ...
    """
    files.write("agents/audit.py", source)
    _, found = warnings_of(files)
    assert sum("a placeholder needs when=" in text for text in found) == warnings

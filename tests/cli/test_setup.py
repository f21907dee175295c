"""Tests of `init`, `check` and standalone mode without a YAML file."""

import base64
import os
import subprocess

import pytest
import yaml

from bridge.hubsim.agent import Template
from bridge.hubsim.profile import NEWER, OLDER
from bridge.store.schema import MIGRATIONS
from tests.support.bridge import API_KEY, COMMAND, HUB_KEY, get_answer_text
from tests.support.commands import run_sql
from tests.support.metadata_server import serve_metadata
from tests.support.postgres import SEARCH_PATH
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


OTHER_KEY = base64.b64encode(bytes(32)).decode()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_init_writes_a_config_that_check_and_serve_accept(new_hub, new_bridge, run_command, tmp_path):
    hub = new_hub()
    bridge = new_bridge(hub, start=False)
    admin, config = hub.hub.admin, tmp_path / "new directory" / "bridge.yaml"
    options = ["--hub", hub.server.url, "--user", admin.email, "--user-id", admin.id, "--project", "demo"]
    output = run_command("init", "--config", config, "--signing-key", "hub.key", *options)
    server = yaml.safe_load(output[output.index("server:") : output.index("Then:")])["server"]
    assert server["message_broker"] == {"enabled": True, "types": ["a2a-bridge"]}
    assert server["plugins"]["broker"]["a2a-bridge"]["address"] == "localhost:9090"
    for name in ("api-key", "signing-key", "state-key"):
        key = config.with_name(name)
        assert key.stat().st_mode & 0o777 == 0o600
        assert key.read_text().strip() not in output + config.read_text()

    assert "projects:\n  - slug: demo\n" in config.read_text()

    before = read_files(tmp_path)
    assert "ok    project demo: exposes helper" in run_command("check", "--config", config)
    assert read_files(tmp_path) == before

    bridge.config_path, bridge.settings = config, yaml.safe_load(config.read_text())
    bridge.write_config(bridge={"listen_address": "127.0.0.1:0"}, plugin={"listen_address": "127.0.0.1:0"})
    key = {"X-API-Key": config.with_name("api-key").read_text().strip()}
    assert get_answer_text(bridge.start().send_message("hi", headers=key)) == "echo: hi"


def test_init_never_overwrites(run_command, tmp_path):
    output = run_command("init")
    assert all(setting in output for setting in ("hub.user:", "hub.signing_key:", "projects:"))
    assert "every interface" in output
    before = read_files(tmp_path)
    assert "exists already" in run_command("init", status=1)
    assert "Kept" in run_command("init", "--config", "second.yaml")
    assert read_files(tmp_path).items() > before.items()
    run_command("init", "--config", "elsewhere/bridge.yaml")
    assert (tmp_path / "elsewhere/api-key").read_text() != (tmp_path / "api-key").read_text()


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--hub", "hub.example.com"], "hub.endpoint: must be a URL"),
        (["--signing-key", "absent"], "hub.signing_key: cannot read"),
        (["--config", "/dev/null/bridge.yaml"], "/dev/null"),
    ],
)
def test_init_writes_nothing_after_a_bad_option(run_command, tmp_path, options, expected_error):
    assert expected_error in run_command("init", *options, status=1)
    assert not read_files(tmp_path)


def test_check_reads_the_hub_overlay_while_the_service_runs(new_hub, new_bridge, run_command, database):
    hub = new_hub()
    bridge = new_bridge(hub, state={"database": database}, projects=[])
    assert "FAIL  settings: projects: nothing is exposed" in run_command(
        "check", "--config", bridge.config_path, status=1
    )
    hub.dial_bridge(bridge, {"projects_json": '[{"slug": "demo"}]'})
    output = run_command("check", "--config", bridge.config_path)
    for line in (
        f"format {len(MIGRATIONS)}",
        "ok    state key: fingerprint",
        "ok    plugin link",
        "ok    project demo",
    ):
        assert line in output
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"


def test_check_names_exposed_agents_without_max_turns(new_hub, new_bridge, run_command):
    hub = new_hub()
    for slug, max_turns in (("limited", 50), ("unlimited", 0), ("hidden", 0)):
        hub.add_agent(slug, inline_max_turns=max_turns)
    # A template's limit is not in the agent's record, but the turn count is.
    counted = hub.add_agent("counted", inherited_max_turns=50)
    counted_record = counted.to_json() | {"currentTurns": 1}
    counted.to_json = lambda: counted_record
    projects = [{"slug": "demo", "exposed_agents": ["counted", "limited", "unlimited"]}]
    bridge = new_bridge(hub, start=False, projects=projects)
    bridge.write_config()
    output = run_command("check", "--config", bridge.config_path)
    assert "note  project demo: the Hub shows no max_turns and no turn count for unlimited, so" in output
    assert "choose Save Configuration" in output


def test_check_reports_each_pool(new_hub, new_bridge, run_command):
    hub = new_hub()
    hub.add_agent("member")
    hub.hub.templates["dev"] = Template()
    pools = [
        {"name": "team", "agents": ["member"]},
        {"name": "elastic", "template": "dev", "max_agents": 3},
        {"name": "incomplete", "agents": ["member", "missing"]},
        {"name": "helper", "agents": ["member"]},
    ]
    bridge = new_bridge(hub, start=False, projects=[{"slug": "demo", "pools": pools}])
    bridge.write_config()
    output = run_command("check", "--config", bridge.config_path, status=1)
    for expected_line in (
        "ok    pool demo/team: members member",
        "ok    pool demo/elastic: 0 to 3 agents from the template dev",
        "FAIL  pool demo/incomplete: agents: the Hub has no agent missing",
        "FAIL  pool demo/helper: name: the pool takes the URL of the exposed agent helper",
    ):
        assert expected_line in output


@pytest.mark.parametrize(
    ("profile", "status", "expected_line"),
    [
        (NEWER, 1, "FAIL  {}: The Hub has no template {} that"),
        (OLDER, 0, "note  {}: the Hub lists no template {},"),
    ],
    ids=["newer", "older"],
)
def test_check_reports_a_missing_template(new_hub, new_bridge, run_command, profile, status, expected_line):
    pools = [{"name": "elastic", "template": "dve", "max_agents": 3}]
    project = {"slug": "demo", "auto_provision": True, "default_template": "defualt", "pools": pools}
    bridge = new_bridge(new_hub(profile), start=False, projects=[project])
    bridge.write_config()
    output = run_command("check", "--config", bridge.config_path, status=status)
    assert expected_line.format("pool demo/elastic", "dve") in output
    assert expected_line.format("project demo", "defualt") in output


def test_check_gives_a_hint_for_a_missing_transport_token(new_hub, new_bridge, run_command):
    bridge = new_bridge(new_hub(), start=False)
    bridge.write_config()
    with serve_metadata() as metadata_server:
        metadata_server.status = 404
        env = metadata_server.environment | {"SCION_TRANSPORT_AUDIENCE": "audience"}
        output = run_command("check", "--config", bridge.config_path, status=1, env=env)
    assert "metadata server: HTTP 404. Run on Google Cloud" in output


def test_check_notes_a_card_entry_without_a_project(new_hub, new_bridge, run_command):
    cards = {"agents": [{"agent": "demo/helper"}, {"agent": "dmeo/helper"}]}
    bridge = new_bridge(new_hub(), start=False, cards=cards)
    bridge.write_config()
    output = run_command("check", "--config", bridge.config_path)
    [note] = (line for line in output.splitlines() if "cards.agents" in line)
    assert note.startswith("note  settings: cards.agents: the entry dmeo/helper has no effect")


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_check_changes_no_file(new_hub, new_bridge, run_command, tmp_path, stop_method):
    bridge = new_bridge(new_hub())
    bridge.send_message("hi")
    getattr(bridge, stop_method)()
    before = read_files(tmp_path)
    run_command("check", "--config", bridge.config_path)
    after = read_files(tmp_path)
    assert after.keys() == before.keys()
    # The -shm file holds no data, and every SQLite reader writes its read mark there.
    assert {path.name for path in before if before[path] != after[path]} <= {"state.db-shm"}


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"timeouts": {"task": "soon"}}, "settings: timeouts.task"),
        ({"hub": {"signing_key": "absent"}}, "signing key: hub.signing_key: cannot read"),
        ({"hub": {"signing_key": "other.key"}}, "must hold the Hub's user_signing_key"),
        ({"hub": {"endpoint": "http://127.0.0.1:{closed}"}}, "Start the Hub, or correct hub.endpoint"),
        ({"projects": [{"slug": "nowhere"}]}, "project nowhere: The Hub has no project nowhere"),
        ({"projects": [{"slug": "demo", "exposed_agents": ["helpr"]}]}, "the Hub has no agent helpr"),
        ({"state": {"database": "junk"}}, "database: file is not a database"),
        ({"state": {"database": "junk/state.db"}}, "junk is not a directory"),
        ({"state": {"database": "postgresql://a:s3cret@127.0.0.1:{closed}/b"}}, "Correct state.database"),
        *(
            (
                {"state": {"database": mistyped}},
                "must be a file's path, or a URL that starts with postgresql://",
            )
            for mistyped in (
                "postgresql+psycopg://a:s3cret@db/b",
                "postgresql:/a:s3cret@db/b",
                "postgresql:a:s3cret@db",
                "postgresql//a:s3cret@db/b",
                "'postgresql://a:s3cret@db/b'",
                "host=db password=s3cret",
                "sqlite:///state.db",
            )
        ),
        ({"hub": {"user": "typo@example.com"}}, "Set hub.user to "),
        ({"state": {"key_file": "junk"}}, "junk must hold 32 bytes in base64"),
        ({"cards": {"signing_key": "junk"}}, "cards.signing_key"),
        ({"bridge": {"tls": {"cert": "junk", "key": "junk"}}}, "bridge.tls.cert"),
        ({"plugin": {"listen_address": ":0"}}, "set plugin.allow_remote"),
    ],
)
def test_check_reports_each_error_with_a_hint(
    new_hub, new_bridge, run_command, tmp_path, changes, expected_error
):
    (tmp_path / "junk").write_text("invalid file content " * 20)
    (tmp_path / "other.key").write_text(OTHER_KEY)
    bridge = new_bridge(new_hub(), start=False, **changes)
    bridge.config_path.write_text(yaml.safe_dump(bridge.settings).replace("{closed}", str(reserve_port())))
    output = run_command("check", "--config", bridge.config_path, status=1)
    [failure] = [line for line in output.splitlines() if line.startswith("FAIL")]
    assert expected_error in failure
    assert "s3cret" not in output


def test_a_database_from_a_newer_release_is_rejected(new_hub, new_bridge, run_command, database):
    bridge = new_bridge(new_hub(), state={"database": database})
    bridge.stop()
    run_sql(database, "INSERT INTO bridge_schema VALUES (99)")
    for command in ("check", "serve"):
        assert "written by a newer release" in run_command(command, "--config", bridge.config_path, status=1)


def test_standalone_replicas_need_no_yaml_and_no_shared_disk(
    new_hub, new_bridge, run_command, postgres, tmp_path
):
    if os.path.exists("/etc/scion-a2a-bridge/scion-a2a-bridge.yaml"):
        pytest.skip("this machine has a bridge of its own")
    hub = new_hub()
    replicas = [new_bridge(hub, start=False) for _ in range(2)]
    env = {
        "DATABASE_URL": postgres.create_database(),
        "A2A_HUB_ENDPOINT": hub.server.url,
        "A2A_HUB_USER": hub.hub.admin.email,
        "A2A_HUB_USER_ID": hub.hub.admin.id,
        "A2A_HUB_SIGNING_KEY": str(tmp_path / "hub.key"),
        "A2A_PROJECTS": "demo",
        "A2A_API_KEY": API_KEY,
        "GRPC_PORT": "0",
        "MUX_PORTS": "true",
    }
    for index, replica in enumerate(replicas):
        (home := tmp_path / f"host{index}").mkdir()
        port = reserve_port()
        replica.url = f"http://127.0.0.1:{port}"
        with replica.log_path.open("wb") as log:
            replica_env = {"HOME": str(home), "PORT": str(port)}
            replica.process = subprocess.Popen(
                [COMMAND, "-standalone"], env=env | replica_env, cwd=home, stderr=log
            )
    wait_until(lambda: all("Serving A2A" in replica.log for replica in replicas), 60)
    assert get_answer_text(replicas[1].get_task(replicas[0].send_message("hi")["id"])) == "echo: hi"
    assert not list(tmp_path.glob("host*/*"))

    assert "ok    state key" in run_command("check", "-standalone", env=env)
    output = run_command("check", "-standalone", env=env | {"A2A_STATE_KEY": OTHER_KEY}, status=1)
    assert "$A2A_STATE_KEY does not hold this database's key" in output
    assert "replicas need one shared key" in run_command(
        "check", "-standalone", env=env | {"A2A_HUB_SIGNING_KEY": ""}, status=1
    )

    # Rotate the Hub's key before the derived state key is pinned, then follow the error message's steps.
    assert "To pin it" in replicas[0].log and "To pin it" in run_command("check", "-standalone", env=env)
    (tmp_path / "hub.key").rename(tmp_path / "previous.key")
    (tmp_path / "hub.key").write_bytes(base64.b64encode(HUB_KEY[::-1]))
    assert "If the Hub's key was rotated" in run_command("-standalone", env=env | {"PORT": "0"}, status=1)
    previous = {"A2A_HUB_SIGNING_KEY": str(tmp_path / "previous.key"), "PATH": SEARCH_PATH}
    run_command("backup", "-standalone", "saved", env=env | previous)
    pinned = {"A2A_STATE_KEY": (tmp_path / "saved/state.dump.key").read_text()}
    output = run_command("check", "-standalone", env=env | pinned, status=1)
    assert "ok    state key" in output and "To pin it" not in output

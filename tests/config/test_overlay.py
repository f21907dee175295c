import json
import random
from hashlib import sha256

import pytest

from bridge.config import overlay_file
from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from bridge.config.manager import ConfigManager
from bridge.config.overlay import PUSHED_KEYS, Overlay, parse_push
from bridge.config.paths import get_setting
from bridge.config.snapshot import AgentCard, Project
from bridge.protocol.errors import Unavailable
from tests.support.reactor import call_in_reactor

pytestmark = pytest.mark.slow


YAML = """
bridge: {external_url: "https://yaml.example.com", provider: {organization: Yaml}}
auth: {scheme: apiKey, api_key: yaml-key}
projects: [{slug: yaml}]
"""
INSTALL = {
    "external_url": "",
    "auth_scheme": "none",
    "uat_cache_ttl": "60s",
    "rate_limit_enabled": "false",
    "rate_limit_rps": "10",
    "rate_limit_burst": "20",
    "send_message_timeout": "120s",
    "sse_keepalive": "30s",
    "push_retry_max": "3",
    "provider_org": "",
    "provider_url": "",
    "projects_json": "[]",
    "hmac_key": "hunter2",
}
EVERY_KEY = {
    "external_url": ("https://hub.example.com/", "https://hub.example.com"),
    "auth_scheme": ("bearer", "bearer"),
    "uat_cache_ttl": ("1m30s", 90),
    "rate_limit_enabled": ("T", True),
    "rate_limit_rps": ("2.5", 2.5),
    "rate_limit_burst": ("7", 7),
    "send_message_timeout": ("1500ms", 1.5),
    "sse_keepalive": ("15s", 15),
    "push_retry_max": ("0", 0),
    "provider_org": ("${HOME} & Söhne", "${HOME} & Söhne"),
    "provider_url": ("https://example.com", "https://example.com"),
    "projects_json": (
        '[{"slug":"p","default_template":"t","auto_provision":true,"exposed_agents":null}]',
        (Project("p", "t", True),),
    ),
}
PUSH = {key: text for key, (text, _) in EVERY_KEY.items()}
KEY_HASH = sha256(b"hunter2").hexdigest()


class FakeOverlayStore:
    text = None
    is_down = False

    async def load_overlay(self):
        if self.is_down:
            raise Unavailable("down")
        return self.text

    async def save_overlay(self, text):
        self.text = text


@pytest.fixture
def store():
    return FakeOverlayStore()


@pytest.fixture
def create_manager(tmp_path, store):
    def create_manager(text=YAML, *, replica=False):
        (tmp_path / "bridge.yaml").write_text(text)
        manager = ConfigManager(lambda: load_config(tmp_path / "bridge.yaml", {}))
        call_in_reactor(manager.restore_overlay, store, None if replica else tmp_path)
        return manager

    return create_manager


def push_settings(manager, values):
    call_in_reactor(manager.apply_pushed_settings, values)
    return manager.live.current


def test_every_key_applies_and_persists_across_restart(create_manager):
    snapshot = push_settings(create_manager(), PUSH)
    assert set(EVERY_KEY) == set(PUSHED_KEYS) - {"api_key"}
    for key, (_, value) in EVERY_KEY.items():
        assert get_setting(snapshot, PUSHED_KEYS[key]) == value
    assert create_manager().live.current == create_manager(replica=True).live.current == snapshot


def test_pushed_projects_keep_the_card_settings(create_manager):
    config = YAML + "cards: {agents: [{agent: pushed/helper, description: Billing, public: true}]}"
    pushed = push_settings(create_manager(config), {"projects_json": '[{"slug": "pushed"}]'})
    for snapshot in (pushed, create_manager(config).live.current):
        assert snapshot.projects == (Project("pushed"),)
        assert snapshot.cards.agents == (
            AgentCard(agent="pushed/helper", description="Billing", public=True),
        )


def test_push_overrides_yaml_and_replaces_previous_push(create_manager):
    manager = create_manager()
    original = manager.live.current
    push_settings(manager, PUSH)
    assert push_settings(manager, dict.fromkeys(set(PUSH) - {"provider_org"}, "")) == original
    assert push_settings(manager, {"provider_org": ""}).bridge.provider.organization == ""


def test_the_install_defaults_change_nothing(create_manager):
    manager = create_manager(YAML.replace("apiKey", "apiKey, allow_none: true"))
    original = manager.live.current
    assert push_settings(manager, INSTALL) == original
    assert "Install defaults" in manager.notices[0]
    with_key = push_settings(manager, INSTALL | {"api_key": "hunter2"})
    assert (with_key.projects, with_key.auth.api_key_sha256) == (original.projects, KEY_HASH)


def test_first_save_preserves_auth_scheme_and_keepalive_interval(create_manager):
    manager = create_manager()
    snapshot = push_settings(manager, INSTALL | {"provider_org": "Acme"})
    assert (snapshot.auth.scheme, snapshot.timeouts.sse_keepalive, snapshot.projects) == ("apiKey", 4, ())
    assert ["allow_none" in manager.notices[0], "empty project list" in manager.notices[1]] == [True, True]
    assert create_manager().live.current == snapshot


def test_pushed_scheme_none_requires_allow_none(create_manager):
    assert (
        push_settings(create_manager("auth: {allow_none: true}"), {"auth_scheme": "none"}).auth.scheme
        == "none"
    )
    assert create_manager("").live.current.auth.scheme == ""


def test_pushed_scheme_does_not_override_hub_bearer(create_manager):
    assert (
        push_settings(create_manager("auth: {scheme: hubBearer}"), {"auth_scheme": "apiKey"}).auth.scheme
        == "hubBearer"
    )


def test_a_pushed_key_is_kept_only_as_a_hash_until_it_is_replaced(create_manager, store, tmp_path):
    push_settings(create_manager(), INSTALL | {"api_key": "hunter2"})
    file = tmp_path / overlay_file.FILE_NAME
    assert "hunter2" not in store.text + file.read_text()
    assert KEY_HASH not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    manager = create_manager()
    for snapshot in (manager.live.current, push_settings(manager, PUSH), create_manager().live.current):
        assert (snapshot.auth.api_key, snapshot.auth.api_key_sha256) == ("", KEY_HASH)
    push_settings(manager, {"api_key": ""})
    assert (create_manager().live.current.auth.api_key, manager.live.current.auth.api_key_sha256) == ("", "")
    assert push_settings(manager, {}).auth.api_key == "yaml-key"


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("external_url", "a2a.example.com"),
        ("auth_scheme", "basic"),
        ("api_key", "hunter2\nmore"),
        ("uat_cache_ttl", "301s"),
        ("rate_limit_enabled", "maybe"),
        ("rate_limit_rps", "0"),
        ("rate_limit_burst", "-1"),
        ("send_message_timeout", "0s"),
        ("sse_keepalive", "30"),
        ("push_retry_max", "1.5"),
        ("projects_json", "{}"),
        ("projects_json", '[{"slug": "a b"}]'),
        ("projects_json", '[{"slug": "a", "exposed_agents": [{}]}]'),
        pytest.param("projects_json", "[" * 100_000, id="nesting"),
    ],
)
def test_invalid_push_error_names_key_and_preserves_snapshot(create_manager, key, text):
    manager = create_manager()
    valid_snapshot = push_settings(manager, PUSH)
    with pytest.raises(ConfigError, match=f"^{key}") as caught:
        push_settings(manager, {"provider_org": "Other", key: text})
    assert "hunter2" not in str(caught.value)
    assert manager.live.current is valid_snapshot
    assert create_manager().live.current == valid_snapshot


def test_only_unchanged_push_is_accepted_during_database_outage(create_manager, store):
    manager = create_manager()
    valid_snapshot = push_settings(manager, PUSH)
    store.is_down = True
    assert push_settings(manager, PUSH) is valid_snapshot
    with pytest.raises(ConfigError, match="cannot store"):
        push_settings(manager, {"api_key": "new"})
    assert manager.live.current is valid_snapshot


def test_overlay_file_round_trips_in_go_bridge_format(create_manager, tmp_path):
    file = tmp_path / overlay_file.FILE_NAME
    written = {
        "rate_limit_rps": 2.5,
        "send_message_timeout": "90s",
        "rate_limit_enabled": True,
        "projects": [{"slug": "p", "default_template": "", "auto_provision": False, "exposed_agents": ["a"]}],
    }
    present = [
        "projects_json",
        "provider_org",
        "rate_limit_enabled",
        "rate_limit_rps",
        "send_message_timeout",
    ]
    file.write_text(json.dumps(written | {"auth_scheme": "bearer", "present_keys": [*present, "hub_url"]}))
    manager = create_manager()
    snapshot = manager.live.current
    assert (snapshot.auth.scheme, snapshot.bridge.provider.organization) == ("apiKey", "")
    assert (snapshot.timeouts.send_message, snapshot.projects[0].exposed_agents) == (90, ("a",))
    texts = ['[{"slug":"p","exposed_agents":["a"]}]', "", "true", "2.5", "1m30s"]
    assert push_settings(manager, dict(zip(present, texts, strict=True))) is snapshot
    assert json.loads(file.read_text()) == written | {"present_keys": present}


def test_corrupt_file_falls_back_to_database_and_deleted_file_to_yaml(create_manager, tmp_path):
    original, pushed = create_manager().live.current, push_settings(create_manager(), PUSH)
    (tmp_path / overlay_file.FILE_NAME).write_text('{"present_keys": [')
    manager = create_manager()
    assert manager.live.current == pushed
    assert "damaged" in manager.errors[-1]
    (tmp_path / overlay_file.FILE_NAME).unlink()
    assert create_manager().live.current == original


def test_write_failure_is_reported_and_leaves_no_temporary_file(create_manager, tmp_path):
    manager = create_manager()
    (tmp_path / overlay_file.FILE_NAME).mkdir()
    assert push_settings(manager, PUSH).auth.scheme == "bearer"
    assert "A restart will lose" in manager.errors[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == [overlay_file.FILE_NAME, "bridge.yaml"]


def test_push_on_stale_replica_preserves_api_key_and_syncs(create_manager, store):
    first, lagging, third = (create_manager(replica=True) for _ in range(3))
    push_settings(first, {"api_key": "hunter2"})
    snapshot = push_settings(lagging, PUSH)
    assert snapshot.auth.api_key_sha256 == KEY_HASH
    call_in_reactor(first.sync_overlay)
    call_in_reactor(third.sync_overlay)
    assert first.live.current == third.live.current == snapshot


def test_reload_preserves_overlay_and_returns_restart_required_keys(create_manager, tmp_path):
    manager = create_manager()
    push_settings(manager, PUSH)
    (tmp_path / "bridge.yaml").write_text("bridge: {listen_address: ':1'}\nlimits: {parts: 5}")
    assert manager.reload_config() == ["bridge.listen_address"]
    snapshot = manager.live.current
    assert (snapshot.bridge.listen_address, snapshot.limits.parts, snapshot.auth.scheme) == (
        ":8443",
        5,
        "bearer",
    )
    (tmp_path / "bridge.yaml").write_text("limits: {parts: many}")
    with pytest.raises(ConfigError):
        manager.reload_config()
    assert manager.live.current is snapshot


@pytest.mark.parametrize(
    "listener", ["listen_address: '127.0.0.1:8443'", "tls: {cert: c.pem, key: k.pem, client_ca: ca.pem}"]
)
def test_reload_rejects_scheme_none_with_pending_listener_change(create_manager, tmp_path, listener):
    manager = create_manager()
    (tmp_path / "bridge.yaml").write_text(f"auth: {{scheme: none}}\nbridge: {{{listener}}}")
    with pytest.raises(ConfigError, match="restart instead"):
        manager.reload_config()
    assert manager.live.current.auth.scheme == "apiKey"
    (tmp_path / "bridge.yaml").write_text("auth: {scheme: none}")
    assert (manager.reload_config(), manager.live.current.auth.scheme) == ([], "none")


def test_install_defaults_do_not_override_stricter_yaml_settings(create_manager):
    manager = create_manager("auth: {uat_cache_ttl: 5s}\nrate_limit: {enabled: true, requests_per_sec: 1}")
    first_save = INSTALL | {"projects_json": '[{"slug": "p"}]'}
    snapshot = push_settings(manager, first_save)
    rate_limit = snapshot.rate_limit
    assert (rate_limit.enabled, rate_limit.requests_per_sec, snapshot.auth.uat_cache_ttl) == (True, 1, 5)
    snapshot = push_settings(manager, first_save | {"rate_limit_rps": "11", "uat_cache_ttl": "61s"})
    assert (snapshot.rate_limit.enabled, snapshot.auth.uat_cache_ttl) == (False, 61)


def test_external_url_defaults_to_listen_url(create_manager):
    manager = create_manager("")
    manager.set_listen_url("http://localhost:1")
    assert push_settings(manager, INSTALL).bridge.external_url == "http://localhost:1"
    assert push_settings(manager, PUSH).bridge.external_url == "https://hub.example.com"


@pytest.mark.parametrize(
    ("host", "section", "error_count"),
    [
        ("127.0.0.1", "local_agents: [{name: a, command: [a]}]", 0),
        ("", "local_agents: [{name: a, command: [a]}]", 1),
        ("127.0.0.1", "projects: [{slug: a}]", 1),
    ],
)
def test_only_local_agents_on_loopback_need_no_external_url(create_manager, host, section, error_count):
    manager = create_manager(f"bridge: {{listen_address: '{host}:1'}}\n{section}")
    manager.set_listen_url("http://localhost:1")
    assert len(manager.errors) == error_count


def test_random_overlays_round_trip_through_json():
    rng = random.Random(4)
    for _ in range(200):
        keys = rng.sample(list(PUSH), rng.randint(0, len(PUSH)))
        pushed = {key: rng.choice([PUSH[key], INSTALL[key], ""]) for key in keys}
        overlay = parse_push(pushed | rng.choice([{}, {"api_key": ""}, {"api_key": "k"}]), Overlay())
        assert (
            overlay_file.decode_overlay(overlay_file.encode_overlay(overlay, with_key_hash=True)) == overlay
        )

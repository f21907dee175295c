import copy
import random
from pathlib import Path

import pytest
import yaml

from bridge.config.durations import parse_duration
from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from bridge.config.missing_settings import list_missing_settings
from bridge.config.paths import get_setting
from bridge.config.snapshot import IdToken, Project, Snapshot

GO_BRIDGE_FILE = """
bridge:
  listen_address: ":8081"
  external_url: "https://a2a.example.com/"
  provider: {organization: "Café", url: "https://example.com"}
  max_subscribers: 50
hub: {endpoint: "https://hub.example.com", user: "b@example.com", signing_key: "/etc/key.b64"}
auth: {scheme: "apiKey", api_key: "${A2A_API_KEY}", uat_cache_ttl: 0s}
groves:
  - {slug: web, default_template: dev, auto_provision: true, exposed_agents: [coder, 007]}
timeouts: {send_message: 2m0s, sse_keepalive: 0, push_retry_max: 0}
rate_limit: {enabled: true, requests_per_sec: 0.5, burst: 0, trust_proxy: true}
logging: {level: debug, format: text}
"""
KEY = {"A2A_API_KEY": "from-environment"}
POSTGRES = {"DATABASE_URL": "postgres://bridge:hunter2@db.invalid/a2a"}


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, environ=None, **options):
        path = tmp_path / "bridge.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, environ or {}, **options)

    return load_text


def test_a_go_bridge_file_works_unchanged(load_text):
    snapshot, warnings, _ = load_text(GO_BRIDGE_FILE, KEY)
    assert (warnings, list_missing_settings(snapshot)) == ([], [])
    assert snapshot.projects == (Project("web", "dev", True, ("coder", "007")),)
    expected = {
        "bridge.external_url": "https://a2a.example.com",
        "auth.api_key": "from-environment",
        "auth.uat_cache_ttl": 60,
        "timeouts.send_message": 120,
        "timeouts.sse_keepalive": 4,
        "timeouts.push_retry_max": 3,
        "rate_limit.requests_per_sec": 0.5,
        "rate_limit.burst": 20,
        "rate_limit.trust_proxy": 1,
        "limits.streams_per_caller": 50,
    }
    assert {key: get_setting(snapshot, key) for key in expected} == expected


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\nauth:", "\nAuth:").replace("apiKey", " APIKEY ").replace("web", "Web"),
        lambda text: text.replace("groves", "Groves").replace("true", "Yes").replace("2m0s", "2 M"),
    ],
)
def test_encoding_case_and_whitespace_variants_load_identically(load_text, transform):
    assert load_text(transform(GO_BRIDGE_FILE), KEY)[:2] == load_text(GO_BRIDGE_FILE, KEY)[:2]


def test_hub_install_file_loads_and_reports_missing_settings(load_text):
    text = 'hub:\n  endpoint: http://localhost:8080\nplugin:\n  listen_address: "localhost:9090"\n'
    missing_keys = [message.partition(":")[0] for message in list_missing_settings(load_text(text).snapshot)]
    assert missing_keys == ["hub.user", "hub.signing_key", "auth.api_key", "projects"]
    assert len(list_missing_settings(load_text(text, KEY).snapshot)) == 3
    assert len(list_missing_settings(load_text(text + "auth: {scheme: hubUAT}").snapshot)) == 1


@pytest.mark.parametrize("text", ["", "# nothing\n", "auth:\nhub:\n  endpoint:\n", "logging: {level: ''}"])
def test_empty_settings_use_defaults(load_text, text):
    assert load_text(text)[:2] == (Snapshot(), [])


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("P@$$w0rd", "P@$$w0rd"),
        ("a$A", "a$A"),
        ("$A", "x: #${B}"),
        ("<${A}|${B}>", "<x: #${B}|b>"),
        ("${SCION_PROJECT_ID}", "grove"),
        ("0123", "0123"),
        ("1.50", "1.50"),
        ("no", "no"),
        ("2030-01-01", "2030-01-01"),
    ],
)
def test_values_are_preserved_except_for_variable_expansion(load_text, written, key):
    environ = {"A": "x: #${B}", "B": "b", "SCION_GROVE_ID": "grove"}
    assert load_text(f"# ${{UNSET}}\nauth:\n  api_key: {written}", environ).snapshot.auth.api_key == key


def test_merge_keys_work(load_text):
    text = "projects:\n- &a {slug: a, auto_provision: true}\n- &b {<<: *a, slug: b}\n- {<<: *b, slug: c}"
    assert load_text(text).snapshot.projects == tuple(Project(slug, "", True) for slug in "abc")


def test_extension_params_keep_their_types(load_text):
    text = "cards: {extensions: [{uri: 'urn:x', params: {n: 1, on: [true, '1', $A]}}]}"
    assert load_text(text, {"A": "a"}).snapshot.cards.extensions[0].params == {"n": 1, "on": [True, "1", "a"]}


def test_go_bridge_reply_poll_keys_are_translated(load_text):
    snapshot, warnings, _ = load_text("reply_poll: {enabled: true, concurrency: 8}")
    assert (snapshot.replies.concurrent_reads, warnings) == (8, [])
    snapshot, [warning], _ = load_text("reply_poll: {enabled: false, concurrency: 0}")
    assert (snapshot.replies.concurrent_reads, warning.partition(";")[0]) == (
        64,
        "reply_poll.enabled: has no effect",
    )


def test_unknown_keys_produce_warnings(load_text):
    assert load_text("timeout: {}\nbridge: {external_uri: x, grpc_insecure: true}\nzzz: 1").warnings == [
        "bridge.grpc_insecure: has no effect; every binding asks for the same credentials",
        "timeout: is not a setting; did you mean timeouts?",
        "bridge.external_uri: is not a setting; did you mean bridge.external_url?",
        "zzz: is not a setting",
    ]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("auth: {api_key: $NOPE}", "auth.api_key: .* NOPE is not set"),
        ("auth: {uat_cache_ttl: 10m}", "auth.uat_cache_ttl: 600s is too long; the maximum is 300s"),
        ("auth: {scheme: geGoogle}", "auth.scheme: .* one of .*hubBearer"),
        ("auth: {scheme: none, api_keys: [{name: a, key: hunter2}]}", "auth.scheme: none would"),
        ("auth: {api_key: hunter2, api_keys: [{name: a, key: hunter2}]}", r"api_keys\[0\]: has the same key"),
        ("auth: {api_keys: [{name: a}]}", r"api_keys\[0\].key: is required"),
        (
            "auth: {api_keys: [{name: a, key: hunter2, agent: [p]}]}",
            r"did you mean auth.api_keys\[0\].agents",
        ),
        ("auth: {api_key_sha256: hunter2}", "64 hex digits"),
        ("auth: {api_key_file: /absent}", "auth.api_key_file: /absent cannot be read"),
        ("auth: {api_key: [hunter2]}", "auth.api_key: must be a single value"),
        ("auth: {api_key: *hunter2}", "line 1 .* put quotes"),
        ("auth:\n  api_key: !hunter2", "line 2 .* put quotes"),
        ('auth:\n  api_key: "hunter2', "line 2 is not valid YAML"),
        ("auth: {}\nhub: {}\nauth: {}", "line 3 .* 'auth' appears twice"),
        ("auth: {oidc: {issuer: 'https://i.invalid'}}", "auth.oidc.audience: is required"),
        ("auth: {oidc: {issuer: 'http://i.invalid', audience: a}}", "auth.oidc.issuer: must be https"),
        ("hub: {endpoint: 'https://u:hunter2@h.invalid'}", "hub.endpoint: must be a URL"),
        ("hub: {endpoint: 'localhost:8080'}", "hub.endpoint: must be a URL"),
        ("bridge: {listen_address: 8443}", 'bridge.listen_address: .* ":port"'),
        ("bridge: {tls: {client_ca: ca.pem}}", "bridge.tls.cert: is required"),
        ("timeouts: {send_message: 120}", "timeouts.send_message: .* a number and a unit"),
        ("timeouts: {task: 0s}", "timeouts.task: must be more than 0"),
        ("rate_limit: {requests_per_sec: nan}", "requests_per_sec: .* a number"),
        ("limits: {parts: -1}", "limits.parts: .* a whole number, 0 or more"),
        ("push: {allow_networks: [intranet]}", "push.allow_networks: 'intranet'"),
        ("projects: [{slug: a, exposed_agent: [b]}]", r"did you mean projects\[0\].exposed_agents"),
        ("projects: [{slug: a, exposed_agents: ''}]", "exposed_agents: has no value"),
        ("projects: [{slug: a}, {slug: A}]", "projects: 'a' is listed twice"),
        ("projects: [{slug: a/b}]", r"projects\[0\].slug: 'a/b'"),
        ("projects: [{}]", r"projects\[0\].slug: is required"),
        ("- a", "must hold `key: value` pairs"),
        ("cards: {extensions: [{uri: u, params: &p {p: *p}}]}", "contains itself"),
        pytest.param("[" * 5000, "cannot read", id="nesting"),
        (b"hub: {user: \xe9}", "save it as UTF-8"),
    ],
)
def test_an_error_names_the_key_and_the_fix_and_no_secret(load_text, text, error):
    with pytest.raises(ConfigError, match=error) as caught:
        load_text(text)
    assert "hunter2" not in str(caught.value)


def test_null_agents_list_allows_no_agents(load_text):
    assert load_text("auth: {api_keys: [{name: a, key: k, agents: }]}").snapshot.auth.api_keys[0].agents == ()


def test_secrets_come_from_files_and_systemd_credentials(load_text, tmp_path):
    for name in ("api-key", "signing-key", "state-key", "partner"):
        (tmp_path / name).write_text(f"\ufeff secret-{name}\r\n")
    environ = KEY | {"CREDENTIALS_DIRECTORY": str(tmp_path)}
    snapshot, *_ = load_text("auth: {api_keys: [{name: p, key_file: partner}]}", environ)
    assert (snapshot.auth.api_key, snapshot.auth.api_keys[0].key) == ("secret-api-key", "secret-partner")
    assert snapshot.hub.signing_key == str(tmp_path / "signing-key")
    assert snapshot.state.key_file == str(tmp_path / "state-key")
    assert "secret-" not in repr(snapshot)


def test_tilde_in_paths_expands_to_home_directory(load_text):
    snapshot, *_ = load_text("state: {database: ~/a.db}\nhub: {signing_key: ~/key}")
    assert snapshot.state.database == str(Path.home() / "a.db")
    assert snapshot.hub.signing_key == str(Path.home() / "key")


def test_standalone_reads_the_go_bridges_variables(load_text):
    environ = POSTGRES | KEY | {"A2A_STANDALONE": "true", "A2A_RATE_LIMIT_RPS": "3", "GRPC_PORT": "7000"}
    environ |= {"GRPC_AUTH_MODE": "google_id_token", "GRPC_AUTH_AUDIENCE": "a", "GRPC_AUTH_SUBJECTS": "x, y"}
    snapshot, warnings, _ = load_text("auth: {api_key: from-file}", environ)
    assert (snapshot.state.database, snapshot.auth.api_key) == (POSTGRES["DATABASE_URL"], "from-environment")
    assert (snapshot.plugin.listen_address, snapshot.plugin.allow_remote) == (":7000", True)
    assert snapshot.plugin.id_token == IdToken("a", ("x", "y"))
    assert (snapshot.rate_limit.requests_per_sec, warnings) == (3, [])
    assert "hunter2" not in repr(snapshot)


def test_standalone_binds_unauthenticated_plugin_port_to_loopback(load_text):
    snapshot, [warning], _ = load_text("", POSTGRES, standalone=True)
    assert (snapshot.plugin.listen_address, snapshot.plugin.allow_remote) == ("localhost:50051", False)
    assert "stays on loopback" in warning
    assert load_text("", POSTGRES).snapshot == Snapshot()
    with pytest.raises(ConfigError, match="DATABASE_URL"):
        load_text("", standalone=True)


def test_duration_is_the_sum_of_its_terms():
    rng, units = random.Random(2), {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "µs": 1e-6}
    for _ in range(300):
        terms = [(rng.randrange(4000) / 4, unit) for unit in rng.sample(list(units), rng.randint(1, 4))]
        text = "".join(f"{number:g}{unit}" for number, unit in terms)
        assert parse_duration(text) == pytest.approx(sum(number * units[unit] for number, unit in terms))


@pytest.mark.parametrize("text", ["", "s", "1", "-1s", "1s2", "1x", "1e3s", "1..5s", "999999999h"])
def test_invalid_duration_raises_value_error(text):
    with pytest.raises(ValueError, match="unit"):
        parse_duration(text)


@pytest.mark.slow
def test_fuzzed_values_load_or_raise_config_error(load_text):
    rng, original, rejected_count = random.Random(3), yaml.safe_load(GO_BRIDGE_FILE), 0
    malformed_values = [
        None,
        "",
        -1,
        1e999,
        10**30,
        True,
        "\0",
        "²",
        "http://[",
        "~\0",
        [],
        [None],
        [[]],
        {},
        {1: 2},
        b"x",
    ]
    for _ in range(300):
        document = container = copy.deepcopy(original)
        while True:
            key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
            if not isinstance(container[key], dict | list) or rng.random() < 0.2:
                break
            container = container[key]
        container[key] = rng.choice(malformed_values)
        try:
            load_text(yaml.safe_dump(document), KEY)
        except ConfigError:
            rejected_count += 1
    assert 100 < rejected_count < 300

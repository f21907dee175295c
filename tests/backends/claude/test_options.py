import json
from pathlib import Path

import pytest

from bridge.backends.claude.commands import format_summary, parse_flags
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.relay import RelayError
from bridge.backends.claude.settings import build_snapshot, translate_config_error
from bridge.config.errors import ConfigError
from tests.support import claude_manifests

DOCUMENTED_DEFAULTS = {
    "port": 41241,
    "grpcPort": 41242,
    "transports": "all",
    "host": "127.0.0.1",
    "name": "Claude Code",
    "taskMode": "inline",
    "maxConcurrentTasks": 4,
    "tasksPerMinute": 30,
    "authFailuresPerMinute": 20,
    "maxRequestMiB": 16,
    "outboxMaxFiles": 15,
    "outboxMaxFileMiB": 32,
    "outboxMaxTotalMiB": 90,
    "autoServe": False,
    "oauthRedirectPort": 0,
    "requireSignedCards": False,
    **dict.fromkeys(("publicHost", "oidcIssuer", "oidcAudience", "requiredScopes", "cardExtensions"), ""),
    **dict.fromkeys(("tlsCert", "tlsKey", "tlsClientCa", "cardSigningKey", "trustedCardKeys"), ""),
    **dict.fromkeys(("oauthClientId", "oauthScope", "oauthAudience", "clientUsername"), ""),
    **dict.fromkeys(("clientTlsCa", "clientTlsCert", "clientTlsKey"), ""),
}


def load_options(arguments="", saved=None, environ=None):
    return ServerOptions.from_sources(environ or {}, saved or {}, parse_flags(arguments))


def load_snapshot(arguments):
    return build_snapshot(load_options(arguments), Path("state"))


@pytest.mark.parametrize("name", ["plugin.json", "surface.json"])
def test_the_manifests_match_the_definitions(name):
    stored = json.loads((claude_manifests.PLUGIN_DIRECTORY / name).read_text())
    assert stored == claude_manifests.build_manifests()[name], "run: python -m tests.support.claude_manifests"


def test_saved_options_keep_their_names_and_defaults():
    saved = claude_manifests.build_manifests()["plugin.json"]["userConfig"]
    assert {name: saved[name]["default"] for name in DOCUMENTED_DEFAULTS} == DOCUMENTED_DEFAULTS
    sensitive = {name for name, entry in saved.items() if entry.get("sensitive")}
    assert sensitive == {"apiKey", "clientApiKey", "clientToken", "clientPassword", "oauthClientSecret"}


def test_precedence_is_flag_then_saved_value_then_environment():
    saved = {"port": 9300.0, "tasksPerMinute": 5, "name": " Mine ", "host": "", "clientApiKey": "other"}
    options = load_options("--tasks-per-minute 0 --task-mode=FORK", saved, {"A2A_SERVE_API_KEY": "inherited"})
    assert (options.port, options.tasks_per_minute, options.task_mode) == (9300, 0, "fork")
    assert (options.name, options.host, options.api_key) == ("Mine", "127.0.0.1", "inherited")
    assert load_options("", {"apiKey": "saved"}, {"A2A_SERVE_API_KEY": "inherited"}).api_key == "saved"
    assert "inherited" not in repr(options)


def test_every_flag_maps_to_a_setting():
    snapshot = load_snapshot(
        "--port 1 --grpc-port 2 --host :: --public-host Agent.Example --api-key k "
        "--oidc-issuer https://id.example --oidc-audience a --required-scopes 'read write' "
        "--tls-cert ~/c.pem --tls-key k.pem --tls-client-ca ca.pem --card-signing-key s.jwk "
        "--max-concurrent-tasks 3 --tasks-per-minute 4 --auth-failures-per-minute 5 --max-request-mib 6 "
        "--task-timeout-minutes 7 --webhook-networks '10.0.0.0/8 ::1'"
    )
    bridge, limits, oidc = snapshot.bridge, snapshot.limits, snapshot.auth.oidc
    assert (bridge.listen_address, bridge.grpc_listen_address) == ("[::]:1", "[::]:2")
    assert bridge.external_url == "https://agent.example:1"
    assert (bridge.tls.cert, bridge.tls.key) == (str(Path.home() / "c.pem"), "k.pem")
    assert (bridge.tls.client_ca, snapshot.cards.signing_key, snapshot.auth.api_key) == (
        "ca.pem",
        "s.jwk",
        "k",
    )
    assert (oidc.issuer, oidc.audience, oidc.required_scopes) == (
        "https://id.example",
        "a",
        ("read", "write"),
    )
    assert (limits.concurrent_tasks, limits.tasks_per_minute, limits.auth_failures_per_minute) == (3, 4, 5)
    assert limits.request_bytes == 6 << 20
    assert (snapshot.timeouts.task, snapshot.push.allow_networks) == (420, ("10.0.0.0/8", "::1"))


@pytest.mark.parametrize(
    "credential",
    [
        "--api-key k",
        "--oidc-issuer https://id.example --oidc-audience a",
        "--tls-cert c --tls-key k --tls-client-ca a",
    ],
)
def test_any_credential_allows_another_host(credential):
    assert load_snapshot(f"--host 0.0.0.0 {credential}").auth.scheme != "none"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("--host 0.0.0.0", "host: 0.0.0.0 would let anyone"),
        ("--host :: --tls-cert c --tls-key k", "host: :: would let anyone"),
        ("--host 0.0.0.0 --api-key ' '", "host: 0.0.0.0 would let anyone"),
        ("--host localhost.example", "would let anyone"),
        ("--public-host https://a.example", "publicHost: .* no scheme or port"),
        ("--public-host a.example:80", "publicHost: .* no scheme or port"),
        ("--port 70000", "port: Expected `int` <= 65535"),
        ("--port many", "port: Expected `int`"),
        ("--port 41242", "grpcPort: must differ"),
        ("--outbox-max-files 0", "outboxMaxFiles: Expected `int` >= 1"),
        ("--task-mode thread", "taskMode: must be one of"),
        ("--oidc-issuer https://id.example", "oidcAudience: is required"),
        ("--required-scopes read", "oidcIssuer: is required"),
        ("--webhook-networks lan", "webhookNetworks: 'lan' is not"),
        ("--tls-cert c", "tlsKey: is required"),
        ("--card-extensions /no/such.json", "cardExtensions: /no/such.json cannot be read"),
    ],
)
def test_invalid_option_error_includes_the_option_name(arguments, expected_error):
    with pytest.raises(ConfigError) as exc_info:
        load_snapshot(arguments)
    with pytest.raises(ConfigError, match=expected_error):
        raise translate_config_error(exc_info.value)


@pytest.mark.parametrize(
    ("arguments", "expected_output"),
    [
        ("--prot 1", "--port"),
        ("--name 'Mine", "quotation"),
        ("--port", "requires"),
        ("--help", "--task-mode"),
    ],
)
def test_usage_errors_and_help_raise_relay_error(arguments, expected_output):
    with pytest.raises(RelayError, match=expected_output):
        parse_flags(arguments)


def test_card_extensions_are_read_and_checked(tmp_path):
    file = tmp_path / "extensions.json"
    file.write_bytes(b'\xef\xbb\xbf[\r\n{"uri": "urn:a", "params": {"n": 1}}]\r\n')
    extension, _health = load_snapshot(f"--card-extensions {file}").cards.extensions
    assert (extension.uri, extension.params) == ("urn:a", {"n": 1})
    for invalid_content in (
        b"{}",
        b"[{}]",
        b'[{"uri": " "}]',
        b"[",
        b"\xff",
        b'[{"uri": "a"}, {"uri": "a"}]',
    ):
        file.write_bytes(invalid_content)
        with pytest.raises(ConfigError):
            load_snapshot(f"--card-extensions {file}")


def test_summary_warns_of_plaintext_and_omits_secrets():
    options = load_options("--host 0.0.0.0 --api-key hunter2 --transports grpc")
    output = "\n".join(format_summary(options, build_snapshot(options, Path())))
    assert "no TLS" in output and "publicHost" in output and "gRPC: localhost:41242" in output
    assert "hunter2" not in output and "JSON-RPC" not in output

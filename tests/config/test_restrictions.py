"""A mistake in the YAML either raises ConfigError or preserves every restriction."""

import random
import re
import subprocess

import pytest
import yaml

from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from bridge.config.overlay import Overlay, parse_push
from bridge.config.snapshot import Project
from tests.support.bridge import COMMAND

pytestmark = pytest.mark.slow


TLS = {"cert": "server.pem", "key": "server.key", "client_ca": "clients.pem"}
DOCUMENT = {
    "bridge": {"listen_address": "127.0.0.1:8443", "tls": TLS, "provider": {"organization": "Example"}},
    "hub": {"endpoint": "https://hub.example.com", "user": "bridge@example.com"},
    "auth": {
        "scheme": "hubUAT",
        "uat_cache_ttl": "5s",
        "api_keys": [
            {"name": "partner", "key": "secret-1", "agents": ["web/coder"], "hub_user": "p@example.com"},
            {"name": "admin", "key": "secret-2"},
        ],
        "oidc": {"issuer": "https://login.example.com", "audience": "a2a", "required_scopes": ["a2a.send"]},
    },
    "projects": [{"slug": "web", "exposed_agents": ["coder"]}, {"slug": "docs", "auto_provision": True}],
    "plugin": {
        "protocol": "grpc",
        "allow_remote": True,
        "allowed_peers": ["10.0.4.0/24"],
        "tls": TLS,
        "id_token": {"audience": "https://a2a.example.com", "subjects": ["hub@example.com"]},
    },
    "cards": {"extensions": [{"uri": "urn:example", "params": {"format": "hex"}}]},
    "provisioning": {"agents_per_caller": 1, "agents_per_project": 2},
    "rate_limit": {"enabled": True, "requests_per_sec": 1, "burst": 2},
    "limits": {"tasks_per_minute": 5},
    "logging": {"level": "warn"},
}
CLAIM_RULES = {"allowed_subjects": ["dana"], "required_claims": {"hd": "example.com"}}
RESTRICTING_NAMES = {
    *("listen_address", "tls", "cert", "client_ca", "auth", "scheme", "uat_cache_ttl", "agents", "hub_user"),
    *("required_scopes", "allowed_subjects", "required_claims", "exposed_agents", "plugin", "protocol"),
    *("allowed_peers", "id_token", "audience", "subjects", "agents_per_caller", "agents_per_project"),
    *("rate_limit", "enabled", "requests_per_sec", "burst", "limits", "tasks_per_minute", "provisioning"),
}
KEY_LINE = re.compile(r"( *(?:- )?)(\w+):(.*)")


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, environ=None, **options):
        (tmp_path / "bridge.yaml").write_text(text)
        return load_config(tmp_path / "bridge.yaml", environ or {}, **options)

    return load_text


class IndentedListDumper(yaml.SafeDumper):
    def increase_indent(self, flow=False, indentless=False):
        return super().increase_indent(flow, False)


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {name: shuffle_keys(value[name], rng) for name in rng.sample(list(value), len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list) else value


def count_indent(line):
    return len(line) - len(line.lstrip())


def find_block_end(lines, index, column):
    """The index of the first line after the value of the key at `index`, which starts at `column`."""
    for end in range(index + 1, len(lines)):
        indent = count_indent(lines[end])
        if indent < column or (indent == column and not lines[end].lstrip().startswith("- ")):
            return end
    return len(lines)


def shift_lines(lines, offset):
    return [" " * max(0, count_indent(line) + offset) + line.lstrip() for line in lines]


def mutate_indentation(block, rng):
    for offset in (-8, -4, -2, -1, 1, 2, 4):
        yield shift_lines(block, offset)
        yield shift_lines(block[:1], offset) + block[1:]
        yield block[:1] + shift_lines(block[1:], offset)


def mutate_comments(block, rng):
    """Comments out the key's value, or the key's own line. Commenting out both removes it on purpose."""
    prefix, name, value = KEY_LINE.fullmatch(block[0]).groups()
    if name not in ("auth", "plugin", "limits", "provisioning"):  # an empty section restricts nothing
        yield [f"{prefix}{name}: #{value}", *(f"# {line}" for line in block[1:])]
    if block[1:]:
        yield [f"# {block[0]}", *block[1:]]


def mutate_duplicates(block, rng):
    prefix, name, _ = KEY_LINE.fullmatch(block[0]).groups()
    for spelling in (name, name.upper(), name.replace("_", "-"), f'"{name} "'):
        yield [*block, f"{' ' * len(prefix)}{spelling}: {rng.choice(['', '[]', '{}'])}"]


def rename_key(block, spellings):
    prefix, _, value = KEY_LINE.fullmatch(block[0]).groups()
    return ([f"{prefix}{spelling}:{value}", *block[1:]] for spelling in spellings)


def mutate_spelling(block, rng):
    name = KEY_LINE.fullmatch(block[0])[2]
    index, letter = rng.randrange(len(name) - 1), rng.choice("aeinorst")
    head, tail = name[:index], name[index:]
    typos = [head + tail[1:], head + letter + tail, head + letter + tail[1:], head + tail[1::-1] + tail[2:]]
    words = name.split("_")
    return rename_key(block, [*typos, f"{name}s", "".join(words), " ".join(words), "_".join(words[::-1])])


def mutate_letter_case(block, rng):
    name = KEY_LINE.fullmatch(block[0])[2]
    mixed = "".join(rng.choice([letter, letter.upper()]) for letter in name)
    return rename_key(block, [name.upper(), name.title(), name.title().replace("_", ""), mixed])


def list_restrictions(snapshot):
    """Return the settings that limit access. A removed key or project grants no access."""
    auth = snapshot.auth
    partner = next((key for key in auth.api_keys if key.key == "secret-1"), None)
    return {
        "bridge": (snapshot.bridge.listen_address, snapshot.bridge.tls),
        "auth": (auth.scheme, auth.uat_cache_ttl, auth.oidc),
        "partner": (partner and partner.agents not in (("web/coder",), ()), partner and partner.hub_user),
        "web": snapshot.find_project("web") and snapshot.find_project("web").exposed_agents,
        "others": (snapshot.plugin, snapshot.provisioning, snapshot.rate_limit, snapshot.limits),
    }


@pytest.mark.parametrize("claim_rules", [{}, CLAIM_RULES], ids=["scopes", "claims"])
@pytest.mark.parametrize(
    "mutate", [mutate_indentation, mutate_comments, mutate_duplicates, mutate_spelling, mutate_letter_case]
)
def test_no_mutation_of_a_restricting_key_widens_access(load_text, mutate, claim_rules):
    rng = random.Random(f"{mutate.__name__} {len(claim_rules)}")
    document = DOCUMENT | {"auth": DOCUMENT["auth"] | {"oidc": DOCUMENT["auth"]["oidc"] | claim_rules}}
    dumper = IndentedListDumper if claim_rules else yaml.SafeDumper
    lines = yaml.dump(shuffle_keys(document, rng), Dumper=dumper, sort_keys=False).splitlines()
    expected = list_restrictions(load_text("\n".join(lines)).snapshot)
    mutated_names, widening_blocks = set(), []
    for index, line in enumerate(lines):
        if (match := KEY_LINE.fullmatch(line)) and match[2] in RESTRICTING_NAMES:
            mutated_names.add(match[2])
            end = find_block_end(lines, index, len(match[1]))
            for block in dict.fromkeys(map(tuple, mutate(lines[index:end], rng))):
                try:
                    snapshot, *_ = load_text("\n".join([*lines[:index], *block, *lines[end:]]))
                except ConfigError as error:
                    assert "secret-" not in str(error)
                else:
                    if list_restrictions(snapshot) != expected:
                        widening_blocks.append((lines[index - 1], *block[:3]))
    assert widening_blocks == []
    assert mutated_names == RESTRICTING_NAMES - (CLAIM_RULES.keys() - claim_rules.keys())


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("projects:\n- slug: a\n  exposed_agents:\n  # - b", r"projects\[0\].exposed_agents: has no value"),
        ("projects:\n- slug: a\nexposed_agents: [b]", "exposed_agents: is not a setting here"),
        ("auth:\n  api_keys:\n  - {name: a, key: k}\n  agents: [p]", "auth.agents: is not a setting"),
        ("projects: [{slug: a, visible: [b]}]", r"projects\[0\].visible: is not a setting"),
        ("projects: [{slug: a, description: {exposed_agents: [b]}}]", "description.exposed_agents: has no"),
        ("hub: {allow_only: [b]}", "hub.allow_only: is not a setting"),
        ("security: {x: 1}", "security: is not a setting"),
        ("extra: {nested: [{Client-CA: ca.pem}]}", r"extra.nested\[0\].Client-CA: has no effect"),
        ("x-unused: &a {exposed_agents: [b]}\nprojects: [{slug: a}]", "x_unused.exposed_agents: has no"),
        ("projects: [{slug: a}]\ngroves: [{slug: a, exposed_agents: [b]}]", r"groves\[0\].exposed_agents"),
        ("auth: {oauth: {scheme: hubUAT}}", "auth.oauth.scheme: has no effect"),
        ("cards: {extensions: [{uri: u, params: {exposed_agents: [b]}}]}", "params.exposed_agents: has no"),
        ("bridge: {tls: {cert: c, key: k, client_ca: $EMPTY}}", "bridge.tls.client_ca: has no value"),
        ("bridge: {listen_address: $EMPTY}", "bridge.listen_address: has no value"),
        ("plugin: {id_token: {audience: '', subjects: []}}", "id_token.audience: has no value"),
        ("auth: {scheme: none, api_key: k}", "auth.scheme: none would let callers skip auth.api_key"),
        ("rate_limit: {requests_per_sec: 1}", "rate_limit.enabled: is required"),
        ("projects:\n- {slug: a, exposed_agents: &x [c]}\n- slug: b\nexposed_agents: *x", "^exposed_agents"),
        ("auth: {api_keys: [{name: n, key: k, agents: &x [a]}]}\nagents: *x", "^agents"),
        ("projects:\n- slug: a\n  exposed_agents: [\n    # b,\n  ]", r"exposed_agents \(line 3\)"),
        ("projects:\n- slug: a\n  description: >\n    Text\n    exposed_agents: [b]\n", "inside its text"),
        ("auth: {api_keys: [{name: n, key: k, agents: [a]}, {name: n, key: j}]}", r"api_keys\[1\].agents"),
        ("x-project: &p {exposed_agents: [b]}\nprojects: [{slug: a}]", "^x_project"),
    ],
)
def test_a_restriction_with_no_effect_is_an_error(load_text, text, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_text(text, {"EMPTY": ""})


@pytest.mark.parametrize(
    ("text", "exposed_agents"),
    [
        ("projects: [{slug: a, exposed_agents: []}]", ()),
        ("projects: [{slug: a, description: All agents}]", ()),
        ("x-base: &base {exposed_agents: [b]}\nprojects: [{<<: *base, slug: a}]", ("b",)),
        ("x-limits: &l {parts: 5}\nlimits: {<<: *l}\nprojects: [{slug: a}]", ()),
        ("projects:\n- slug: a\n  description: >\n    Our agents: all of them\n", ()),
        ("x-agents: &agents [b]\nprojects: [{slug: a, exposed_agents: *agents}]", ("b",)),
        ("auth: {scheme: '', OAuth: {client_id: c, scopes: [s]}}\nprojects: [{slug: a}]", ()),
    ],
)
def test_explicit_values_anchors_and_descriptions_load(load_text, text, exposed_agents):
    assert load_text(text).snapshot.projects == (Project("a", exposed_agents=exposed_agents),)


def test_a_hubs_json_keeps_null_and_unknown_fields_but_not_a_misspelled_restriction():
    overlay = parse_push({"projects_json": '[{"slug": "a", "exposed_agents": null, "id": "1"}]'}, Overlay())
    assert overlay.values["projects_json"] == (Project("a"),)
    with pytest.raises(ConfigError, match="only_these"):
        parse_push({"projects_json": '[{"slug": "a", "only_these": ["b"]}]'}, Overlay())


def test_standalone_variables_do_not_drop_a_restriction(load_text):
    environ = {"DATABASE_URL": "postgres://db.invalid/a2a", "GRPC_TLS_CERT": "new.pem", "GRPC_TLS_KEY": "k"}
    text = yaml.safe_dump({"plugin": {"allow_remote": True, "tls": TLS}})
    tls = load_text(text, environ, standalone=True).snapshot.plugin.tls
    assert (tls.cert, tls.client_ca) == ("new.pem", "clients.pem")
    with pytest.raises(ConfigError, match="GRPC_AUTH_MODE: must be google_id_token"):
        load_text("", environ | {"GRPC_AUTH_SUBJECTS": "hub@example.com"}, standalone=True)


def test_check_fails_for_a_commented_out_last_entry(new_hub, new_bridge):
    bridge = new_bridge(new_hub(), start=False, projects=[{"slug": "demo", "exposed_agents": ["helper"]}])
    bridge.write_config()
    bridge.config_path.write_text(bridge.config_path.read_text().replace("- helper", "# - helper"))
    result = subprocess.run(
        [COMMAND, "check", "--config", bridge.config_path], capture_output=True, text=True
    )
    assert result.returncode == 1 and "exposed_agents: has no value" in result.stdout

"""Recognizes keys that restrict access. Ignoring one would widen access, so it is an error, not a warning."""

import re
from collections.abc import Callable, Container, Iterator
from difflib import get_close_matches
from typing import Any

from bridge.config.snapshot import Limits

# Without a value, each of these falls back to a less restrictive default. List indexes are omitted.
RESTRICTING_SETTINGS = frozenset(
    {
        "projects.exposed_agents",
        "projects.pools_only",
        "projects.pools.isolation",
        "provisioning.total_agents_per_project",
        "local_agents.wrapper",
        "local_agents.denied_tools",
        "local_agents.max_cost_per_task",
        "local_agents.max_daily_cost_per_caller",
        "auth.scheme",
        "auth.uat_cache_ttl",
        "auth.api_keys.agents",
        "auth.api_keys.hub_user",
        *(
            f"auth.{section}.{name}"
            for section in ("oidc", "oidc_issuers")
            for name in ("required_scopes", "required_claims", "allowed_subjects")
        ),
        "bridge.listen_address",
        "bridge.tls",
        "bridge.tls.cert",
        "bridge.tls.key",
        "bridge.tls.client_ca",
        "plugin.protocol",
        "plugin.allowed_peers",
        "plugin.tls",
        "plugin.tls.cert",
        "plugin.tls.key",
        "plugin.tls.client_ca",
        "plugin.id_token",
        "plugin.id_token.audience",
        "plugin.id_token.subjects",
        "provisioning.agents_per_caller",
        "provisioning.agents_per_project",
        "rate_limit",
        "rate_limit.enabled",
        "rate_limit.requests_per_sec",
        "rate_limit.burst",
        *(f"limits.{name}" for name in Limits.__struct_fields__),
    }
)
# Any unknown key in these sections can be a restriction under another name.
_ACCESS_SECTIONS = (
    "local_agents",
    "agent_host",
    "admin",
    "auth",
    "plugin",
    "projects",
    "bridge.tls",
    "rate_limit",
    "limits",
    "provisioning",
)
_DESCRIPTIVE_NAMES = ("name", "description", "comment")
# Too common in other software's settings to indicate a restriction without their section.
_GENERIC_NAMES = frozenset({"enabled", "key", "audience", "subjects"})
_RESTRICTING_NAMES = frozenset(
    {name for path in RESTRICTING_SETTINGS for name in path.split(".")} - {"bridge", "pools", "provisioning"}
)
# No extension's parameter and no token's claim is expected to have one of these names.
_BRIDGE_SPECIFIC_NAMES = frozenset(
    {"exposed_agents", "allowed_peers", "allowed_users", "allowed_subjects", "required_claims", "client_ca"}
)
_RESTRICTING_WORD = re.compile(
    "allow|den(y|ied)|block(ed|list)|(white|black).?list|restrict|require|expose|exclude|forbid|permit|limit"
    "|hidden|private|secur|access|scope|claim|tls|ssl|authn|authz|authentic|authori"
    "|(^|_)(auth|acl|only|hide|block|bind|listen)(_|$)"
)
_MIN_SIMILARITY = 0.8


def normalize_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def strip_indexes(key: str) -> str:
    """`projects[0].slug` becomes `projects.slug`. The Hub's `projects_json` is the setting `projects`."""
    return re.sub(r"\[\d+\]", "", key).replace("projects_json", "projects")


def is_restricting_setting(key: str) -> bool:
    """Whether `key` is one of RESTRICTING_SETTINGS or a section that contains one."""
    path = strip_indexes(key)
    return any(f"{each}.".startswith(f"{path}.") for each in RESTRICTING_SETTINGS)


def is_in_access_section(key: str) -> bool:
    section, _, name = strip_indexes(key).rpartition(".")
    return name not in _DESCRIPTIVE_NAMES and any(
        f"{section}.".startswith(f"{each}.") for each in _ACCESS_SECTIONS
    )


def is_similar_to_restriction(name: str) -> bool:
    candidates = _RESTRICTING_NAMES - {"enabled", "key"}
    return bool(_RESTRICTING_WORD.search(name) or get_close_matches(name, candidates, 1, _MIN_SIMILARITY))


def is_restriction_name(name: str) -> bool:
    return name in _RESTRICTING_NAMES - _GENERIC_NAMES


def is_bridge_specific_name(name: str) -> bool:
    return name in _BRIDGE_SPECIFIC_NAMES


def find_nested_keys(
    raw: Any, key: str, matches: Callable[[str], bool], skipped_ids: Container[int] = ()
) -> Iterator[str]:
    """Yield the path of each key inside `raw` whose name `matches`, except those with a skipped value."""
    visited_ids: set[int] = set()
    pending = [(key, raw)]
    while pending:
        path, value = pending.pop()
        if id(value) in visited_ids or id(value) in skipped_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, list):
            pending += [(f"{path}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, dict):
            for name, item in value.items():
                if id(item) not in skipped_ids and matches(normalize_name(name)):
                    yield f"{path}.{name}"
                pending.append((f"{path}.{name}", item))

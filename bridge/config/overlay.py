"""Parses the settings that the Hub's admin page pushes, and merges them over the YAML settings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from bridge.config.checks import validate_snapshot
from bridge.config.errors import ConfigError
from bridge.config.key_digests import compute_key_sha256
from bridge.config.paths import get_setting, replace_settings
from bridge.config.snapshot import Project, Snapshot
from bridge.config.values import Converter, get_setting_type

PUSHED_KEYS = {
    "external_url": "bridge.external_url",
    "auth_scheme": "auth.scheme",
    "api_key": "auth.api_key",
    "uat_cache_ttl": "auth.uat_cache_ttl",
    "rate_limit_enabled": "rate_limit.enabled",
    "rate_limit_rps": "rate_limit.requests_per_sec",
    "rate_limit_burst": "rate_limit.burst",
    "send_message_timeout": "timeouts.send_message",
    "sse_keepalive": "timeouts.sse_keepalive",
    "push_retry_max": "timeouts.push_retry_max",
    "provider_org": "bridge.provider.organization",
    "provider_url": "bridge.provider.url",
    "projects_json": "projects",
}
# For all other keys, an empty value is equivalent to an absent key.
CLEARED_WHEN_EMPTY = ("provider_org", "provider_url")
_ZERO_MEANS_DEFAULT = ("uat_cache_ttl", "rate_limit_burst")
_RATE_KEYS = ("rate_limit_enabled", "rate_limit_rps", "rate_limit_burst")
_INSTALL_DEFAULTS = {
    "auth_scheme": "none",
    "uat_cache_ttl": 60,
    "rate_limit_enabled": False,
    "rate_limit_rps": 10,
    "rate_limit_burst": 20,
    "send_message_timeout": 120,
    "sse_keepalive": 30,
    "push_retry_max": 3,
    "projects_json": (),
}


class Overlay(msgspec.Struct, frozen=True):
    # Validated values by pushed key, excluding `api_key`.
    values: dict[str, Any] = {}
    # None until a key is pushed, and empty when the Hub has cleared it.
    api_key_sha256: str | None = None

    def __repr__(self) -> str:
        return f"Overlay({self.values!r})"


class OverlayResult(NamedTuple):
    snapshot: Snapshot
    # Messages for HealthCheck about effective settings that an admin might not expect.
    notices: list[str]


def parse_push(pushed: Mapping[str, str], previous: Overlay) -> Overlay:
    """`pushed` replaces all of `previous` except `api_key`, which some Hubs send only once."""
    values = {
        key: parse_pushed_value(key, text, key)
        for key, text in pushed.items()
        if key in PUSHED_KEYS and key != "api_key" and (text.strip() or key in CLEARED_WHEN_EMPTY)
    }
    if "api_key" not in pushed:
        return Overlay(values, previous.api_key_sha256 or None)
    key = parse_pushed_value("api_key", pushed["api_key"], "api_key")
    if not key.isprintable():
        raise ConfigError("api_key", "must be one line of text, since it is sent in an HTTP header")
    return Overlay(values, compute_key_sha256(key))


def parse_pushed_value(key: str, text: str, name: str) -> Any:
    """Convert `text` to the type of the pushed `key`. Error messages use `name` as the key."""
    raw: Any = text
    if key == "projects_json":
        try:
            raw = msgspec.json.decode(text, type=list[Any] | None) or []
        except ValueError, RecursionError:
            raise ConfigError(name, 'must be a JSON list such as [{"slug": "my-project"}]') from None
    converter = Converter()
    value = converter.convert_value(raw, get_setting_type(PUSHED_KEYS[key]), name)
    converter.check_ignored_values()
    if key in _ZERO_MEANS_DEFAULT:
        return value or get_setting(Snapshot(), PUSHED_KEYS[key])
    return value.rstrip("/") if key == "external_url" else value


def apply_overlay(bootstrap: Snapshot, overlay: Overlay) -> OverlayResult:
    """Raises ConfigError, naming the pushed key."""
    notices: list[str] = []
    changes = {
        PUSHED_KEYS[key]: value
        for key, value in _select_effective_values(bootstrap, overlay.values, notices).items()
    }
    if overlay.api_key_sha256 is not None:
        changes |= {"auth.api_key": "", "auth.api_key_sha256": overlay.api_key_sha256}
        if compute_key_sha256(bootstrap.auth.api_key) not in ("", overlay.api_key_sha256):
            notices.append("The api_key from the Hub replaces the bridge's own key")
    snapshot = replace_settings(bootstrap, changes)
    try:
        validate_snapshot(snapshot)
    except ConfigError as error:
        names = {path: key for key, path in PUSHED_KEYS.items()}
        if "projects" not in changes:
            del names["projects"]
        pushed_name = re.sub(r"^[\w.]+", lambda path: names.get(path[0], path[0]), error.key)
        raise ConfigError(pushed_name, error.reason) from None
    return OverlayResult(snapshot, notices)


def list_changed_keys(before: Snapshot, after: Snapshot) -> list[str]:
    """The pushed keys whose effective value differs between the two snapshots."""

    def get_value(snapshot: Snapshot, key: str) -> object:
        if key == "api_key":
            auth = snapshot.auth
            return compute_key_sha256(auth.api_key) or auth.api_key_sha256.lower()
        return get_setting(snapshot, PUSHED_KEYS[key])

    return [key for key in PUSHED_KEYS if get_value(before, key) != get_value(after, key)]


def _select_effective_values(
    bootstrap: Snapshot, pushed: dict[str, Any], notices: list[str]
) -> dict[str, Any]:
    has_only_defaults = all(value == _INSTALL_DEFAULTS.get(key, "") for key, value in pushed.items())
    if has_only_defaults and pushed.keys() >= {"auth_scheme", "projects_json"}:
        notices.append("The Hub's settings are still the Install defaults, so the YAML's apply")
        return {}
    values, auth = dict(pushed), bootstrap.auth
    if values.get("auth_scheme") == "none" and not (auth.allow_none or auth.scheme == "none"):
        del values["auth_scheme"]
        notices.append(
            "auth_scheme none is ignored and authentication stays on; auth.allow_none in the YAML allows it"
        )
    elif auth.scheme == "hubBearer" and values.pop("auth_scheme", auth.scheme) != auth.scheme:
        notices.append(
            "auth_scheme is ignored, since the YAML sets hubBearer and the admin page cannot offer it"
        )
    # Every save resends this default, and some clients time out on a stream that is idle for 5 s.
    if values.get("sse_keepalive") == _INSTALL_DEFAULTS["sse_keepalive"]:
        values["sse_keepalive"] = min(values["sse_keepalive"], bootstrap.timeouts.sse_keepalive)
    # Every save also resends these defaults, which must not override stricter YAML values.
    if bootstrap.rate_limit.enabled and all(values.get(key) == _INSTALL_DEFAULTS[key] for key in _RATE_KEYS):
        values = {key: value for key, value in values.items() if key not in _RATE_KEYS}
        notices.append("The Hub's rate limit settings are still the Install defaults, so the YAML's apply")
    if values.get("uat_cache_ttl") == _INSTALL_DEFAULTS["uat_cache_ttl"]:
        values["uat_cache_ttl"] = min(values["uat_cache_ttl"], auth.uat_cache_ttl)
    if values.get("projects_json") == () and bootstrap.projects:
        notices.append("The Hub's empty project list replaces the YAML's; add projects on the admin page")
    if projects := values.get("projects_json"):
        values["projects_json"] = tuple(_merge_pools(bootstrap, project) for project in projects)
    return values


def _merge_pools(bootstrap: Snapshot, pushed: Project) -> Project:
    """Keep the YAML's pools, which the Hub's admin page cannot edit."""
    yaml_project = bootstrap.find_project(pushed.slug)
    if yaml_project is None or not (yaml_project.pools or yaml_project.pools_only):
        return pushed
    pools = (*yaml_project.pools, *(pool for pool in pushed.pools if not yaml_project.find_pool(pool.name)))
    agents = tuple(slug for slug in pushed.exposed_agents if not yaml_project.find_pool(slug))
    # A pushed list that names only pools must not become the empty list, which exposes every agent.
    pools_only = yaml_project.pools_only or pushed.pools_only or bool(pushed.exposed_agents and not agents)
    return msgspec.structs.replace(
        pushed, pools=pools, pools_only=pools_only, exposed_agents=() if pools_only else agents
    )

"""Validates constraints that a setting's type cannot express."""

import re
from collections.abc import Iterable
from ipaddress import ip_network
from urllib.parse import urlsplit

from bridge.config.addresses import (
    is_loopback,
    is_postgres_url,
    is_safe_for_secrets,
    parse_http_host,
    split_address,
)
from bridge.config.errors import ConfigError
from bridge.config.paths import get_setting
from bridge.config.public_issuers import is_open_to_any_account
from bridge.config.snapshot import Admin, AdminOidc, AgentPool, ApiKey, Auth, Oidc, Project, Snapshot, Tls
from bridge.protocol.caller import SLUG

MAX_UAT_CACHE_TTL = 300
MAX_POOL_SIZE = 1000

_SLUG_HINT = "a slug of letters, digits and hyphens"
_SHA_256 = "([0-9a-fA-F]{64})?"
_SCOPE = r"[!#-\[\]-~]+"
_EXACT_VALUE = "[^*]+"
_EXACT_VALUE_HINT = "an exact value; wildcards are not supported"
_CONNECTION_STRING = re.compile(
    r"://|^[\w+.:-]+:/|^file:|^postgres(ql)?(:|//)|(^|[\s;])(host|dbname|user|password)\s*=", re.IGNORECASE
)
_MUST_BE_POSITIVE = (
    "timeouts.send_message",
    "timeouts.sse_keepalive",
    "timeouts.task",
    "state.lease",
    "state.query_timeout",
)


def validate_snapshot(snapshot: Snapshot) -> None:
    """Raise ConfigError for the first invalid setting."""
    _check_addresses(snapshot)
    _check_tls(snapshot.bridge.tls, "bridge.tls")
    _check_tls(snapshot.plugin.tls, "plugin.tls")
    _check_auth(snapshot.auth)
    _check_admin(snapshot.admin)
    _check_projects(snapshot)
    _check_agent_cards(snapshot)
    _check_database(snapshot.state.database)
    for key in (*_MUST_BE_POSITIVE, "rate_limit.requests_per_sec"):
        if get_setting(snapshot, key) <= 0:
            raise ConfigError(key, "must be more than 0")
    _check_unique((extension.uri for extension in snapshot.cards.extensions), "cards.extensions")


def _check_database(database: str) -> None:
    """Reject a mistyped URL, which would create an unshared SQLite file with a password in its name."""
    if _CONNECTION_STRING.search(database) and not is_postgres_url(database):
        raise ConfigError("state.database", "must be a file's path, or a URL that starts with postgresql://")


def _check_addresses(snapshot: Snapshot) -> None:
    optional = [
        key for key in ("bridge.grpc_listen_address", "admin.listen_address") if get_setting(snapshot, key)
    ]
    for key in ("bridge.listen_address", "plugin.listen_address", *optional):
        try:
            split_address(get_setting(snapshot, key))
        except ValueError as error:
            raise ConfigError(key, str(error)) from None
    for key in ("bridge.external_url", "hub.endpoint", "admin.external_url"):
        _check_base_url(get_setting(snapshot, key), key)
    for origin in snapshot.bridge.cors_origins:
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\sA-Z*]+", origin):
            reason = f"{origin!r} is not an origin; write it as https://app.example.com, with no path"
            raise ConfigError("bridge.cors_origins", reason)
    for key in ("push.allow_networks", "plugin.allowed_peers"):
        for network in get_setting(snapshot, key):
            try:
                ip_network(network, strict=False)
            except ValueError:
                raise ConfigError(key, f"{network!r} is not an address or a range like 10.0.0.0/8") from None


def _check_base_url(url: str, key: str) -> None:
    if url and (not parse_http_host(url) or "?" in url or "#" in url or urlsplit(url).username is not None):
        raise ConfigError(key, "must be a URL such as https://example.com, with no query or password")


def _check_tls(tls: Tls, section: str) -> None:
    for name in ("cert", "key"):
        if tls != Tls() and not getattr(tls, name):
            raise ConfigError(f"{section}.{name}", "is required, since TLS needs both cert and key")


def _check_admin(admin: Admin) -> None:
    _check_tls(Tls(cert=admin.tls.cert, key=admin.tls.key), "admin.tls")
    if admin.listen_address and not (admin.tls.cert or is_loopback(split_address(admin.listen_address)[0])):
        raise ConfigError("admin.tls", "is required, since admin.listen_address is not a loopback address")
    if url := admin.external_url:
        if not is_safe_for_secrets(url):
            raise ConfigError("admin.external_url", "must be https, unless its host is on loopback")
        if urlsplit(url).path.strip("/"):
            raise ConfigError(
                "admin.external_url", "must have no path; give the console its own host or port"
            )
    if admin.oidc != AdminOidc():
        _check_admin_oidc(admin.oidc)


def _check_admin_oidc(oidc: AdminOidc) -> None:
    if not oidc.client_id:
        raise ConfigError("admin.oidc.client_id", "is required with the other settings of this section")
    _check_issuer(
        Oidc(issuer=oidc.issuer, discovery_url=oidc.discovery_url, audience=oidc.client_id), "admin.oidc"
    )
    rules = {"viewer": oidc.viewer, "operator": oidc.operator, "content_reader": oidc.content_reader}
    if not any(rules.values()):
        raise ConfigError("admin.oidc.viewer", "is required, unless operator or content_reader lists claims")
    for role, claims in rules.items():
        _check_required_claims(claims, f"admin.oidc.{role}")


def _check_auth(auth: Auth) -> None:
    if auth.uat_cache_ttl > MAX_UAT_CACHE_TTL:
        reason = f"{auth.uat_cache_ttl:g}s is too long; the maximum is {MAX_UAT_CACHE_TTL}s"
        raise ConfigError("auth.uat_cache_ttl", reason)
    _check_secret(auth.api_key, auth.api_key_sha256, "auth.api_key")
    restricted_names = {entry.name for entry in auth.api_keys if entry.agents is not None}
    for index, entry in enumerate(auth.api_keys):
        check_named_key(entry, f"auth.api_keys[{index}]")
        if entry.agents is None and entry.name in restricted_names:
            message = f"is required, since another key named {entry.name!r} lists its agents"
            raise ConfigError(f"auth.api_keys[{index}].agents", message)
    sections = auth.get_oidc_sections()
    for key, oidc in sections.items():
        _check_issuer(oidc, key)
        _check_claim_rules(oidc, key)
        first_key = next(name for name, other in sections.items() if other.has_issuer(oidc.issuer))
        # Two key sets for one `iss` could name each other's subjects.
        if sections[first_key].discovery_url != oidc.discovery_url:
            raise ConfigError(f"{key}.discovery_url", f"must equal that of {first_key}, which has its issuer")


def _check_issuer(oidc: Oidc, key: str) -> None:
    if not oidc.issuer:
        raise ConfigError(f"{key}.issuer", "is required with the other settings of this section")
    _check_base_url(oidc.issuer, f"{key}.issuer")
    # Entra selects an application's own signing keys with a query.
    _check_base_url(oidc.discovery_url.partition("?")[0], f"{key}.discovery_url")
    for name, url in (("issuer", oidc.issuer), ("discovery_url", oidc.discovery_url)):
        if url and not is_safe_for_secrets(url):
            raise ConfigError(f"{key}.{name}", "must be https, unless the issuer is on loopback")
    if not oidc.audience:
        raise ConfigError(f"{key}.audience", "is required, or tokens for other services would be accepted")


def _check_claim_rules(oidc: Oidc, key: str) -> None:
    for scope in oidc.required_scopes:
        _check_pattern(scope, _SCOPE, f"{key}.required_scopes", "one scope, with no spaces or quotes")
        if scope.endswith("/.default"):
            reason = f"no token carries {scope!r}, which clients request; name a scope or application role"
            raise ConfigError(f"{key}.required_scopes", reason)
    for subject in oidc.allowed_subjects or ():
        _check_pattern(subject, _EXACT_VALUE, f"{key}.allowed_subjects", _EXACT_VALUE_HINT)
    _check_required_claims(oidc.required_claims, f"{key}.required_claims")
    if is_open_to_any_account(oidc):
        raise ConfigError(
            f"{key}.allowed_subjects",
            f"is required, because {oidc.issuer} issues tokens for this audience to accounts that you do not "
            "control. List the subjects, or require a claim that names an account or organization, such as "
            "hd (Google), roles (Entra), repository_owner_id (GitHub Actions) or app_slug (Bitrise)",
        )


def _check_required_claims(claims: dict[str, tuple[str, ...]] | None, key: str) -> None:
    for name, values in (claims or {}).items():
        if not (name and values):
            raise ConfigError(key, f"the claim {name!r} needs a name and a value")
        for value in values:
            _check_pattern(value, _EXACT_VALUE, key, _EXACT_VALUE_HINT)


def check_named_key(entry: ApiKey, key: str) -> None:
    _check_pattern(entry.name, r"[\w.@-]{1,64}", f"{key}.name", "a name of letters, digits and _ . @ -")
    if not (entry.key or entry.key_sha256):
        raise ConfigError(f"{key}.key", "is required, unless key_file or key_sha256 is set")
    _check_secret(entry.key, entry.key_sha256, f"{key}.key")
    for agent in entry.agents or ():
        _check_pattern(agent, f"{SLUG}(/{SLUG})?", f"{key}.agents", "project or project/agent")
    if entry.hub_user_id and not entry.hub_user:
        raise ConfigError(f"{key}.hub_user", "is required with hub_user_id; set it to that user's email")


def _check_secret(secret: str, digest: str, key: str) -> None:
    if not secret.isprintable():
        raise ConfigError(key, "must be one line of text, since it is sent in an HTTP header")
    if not re.fullmatch(_SHA_256, digest):
        raise ConfigError(f"{key}_sha256", "must be 64 hex digits; try: printf %s KEY | sha256sum")
    if secret and digest:
        raise ConfigError(f"{key}_sha256", "cannot be set together with the key; keep one")


def _check_projects(snapshot: Snapshot) -> None:
    for index, project in enumerate(snapshot.projects):
        _check_pattern(project.slug, SLUG, f"projects[{index}].slug", _SLUG_HINT)
        for agent in project.exposed_agents:
            _check_pattern(agent, SLUG, f"projects[{index}].exposed_agents", _SLUG_HINT)
        if project.pools_only and project.exposed_agents:
            raise ConfigError(f"projects[{index}].pools_only", "cannot be set with exposed_agents; keep one")
        _check_unique((pool.name for pool in project.pools), f"projects[{index}].pools")
        for pool_index, pool in enumerate(project.pools):
            _check_pool(project, pool, f"projects[{index}].pools[{pool_index}]")
    _check_unique((project.slug for project in snapshot.projects), "projects")
    default = snapshot.bridge.grpc_default_agent
    _check_pattern(default, f"({SLUG}[/.]{SLUG})?", "bridge.grpc_default_agent", "project/agent")


def _check_pool(project: Project, pool: AgentPool, key: str) -> None:
    pattern, hint = f"(?!a2a-(ctx|pool)-){SLUG}", f"{_SLUG_HINT}, without the prefix a2a-ctx- or a2a-pool-"
    _check_pattern(pool.name, pattern, f"{key}.name", hint)
    if pool.name in project.exposed_agents:
        reason = f"{pool.name!r} is also in exposed_agents. A pool is always exposed; remove or rename one"
        raise ConfigError(f"{key}.name", reason)
    if bool(pool.agents) == bool(pool.template):
        raise ConfigError(key, "needs either agents or template, and not both")
    for agent in pool.agents:
        _check_pattern(agent, pattern, f"{key}.agents", hint)
        if project.find_pool(agent):
            raise ConfigError(f"{key}.agents", f"{agent!r} is the name of a pool; rename that pool")
    _check_unique(pool.agents, f"{key}.agents")
    if pool.agents and (pool.min_agents or pool.max_agents or pool.isolation == "caller"):
        raise ConfigError(f"{key}.template", "is required by min_agents, max_agents and isolation: caller")
    if pool.template and not max(pool.min_agents, 1) <= (pool.max_agents or 0) <= MAX_POOL_SIZE:
        raise ConfigError(f"{key}.max_agents", f"must be from 1 to {MAX_POOL_SIZE}, and at least min_agents")
    if pool.min_agents and pool.isolation == "caller":
        raise ConfigError(f"{key}.min_agents", "must be 0 with isolation: caller")


def _check_agent_cards(snapshot: Snapshot) -> None:
    for index, card in enumerate(snapshot.cards.agents):
        _check_pattern(card.agent, f"{SLUG}/{SLUG}", f"cards.agents[{index}].agent", "project/agent")
        for skill in card.skills:
            _check_pattern(skill.id, ".+", f"cards.agents[{index}].skills", "a non-empty id")
        _check_unique((skill.id for skill in card.skills), f"cards.agents[{index}].skills")
    _check_unique((card.agent for card in snapshot.cards.agents), "cards.agents")


def _check_pattern(value: str, pattern: str, key: str, hint: str) -> None:
    if not re.fullmatch(pattern, value):
        raise ConfigError(key, f"{value[:80]!r} cannot be used; write {hint}")


def _check_unique(values: Iterable[str], key: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ConfigError(key, f"{value!r} is listed twice; merge the entries")
        seen.add(value)

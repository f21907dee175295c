"""Builds agent cards from a request's snapshot, and caches each signed card until its inputs change."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from cachetools import FIFOCache
from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from bridge.config.snapshot import Snapshot
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.caller import AgentRef
from bridge.protocol.cards import GRPC, JSONRPC, REST, Interface, build_card
from bridge.protocol.extensions import (
    ANSWER_ONLY,
    LIMITS,
    RESUME,
    SECURE_PASSPORT,
    STRUCTURED_INPUT,
    Extension,
)
from bridge.protocol.keys import SigningKey
from bridge.protocol.model import JsonObject
from bridge.protocol.paths import DIRECTORY_PATH, build_agent_path
from bridge.protocol.security import OAuth2Scheme, OpenIdScheme, Security
from bridge.protocol.signatures import sign_card
from bridge.scheduling.clock import get_wall_time

JWKS_PATH = "/.well-known/jwks.json"
MAX_CACHED_CARDS = 1024

_PASSPORT = Extension(
    SECURE_PASSPORT,
    "A gateway may name the caller that it relays for.",
    params={"supportedStateKeys": ["onBehalfOf"]},
)
_RESUME = Extension(RESUME, "Subscribe with Last-Event-ID to get exactly the events that a stream missed.")
_ANSWER_ONLY = Extension(ANSWER_ONLY, "Streams omit progress text, and their last status has the answer.")
_STRUCTURED_INPUT = Extension(STRUCTURED_INPUT, "A local agent's request to use a tool has a JSON Schema.")
_ROOT = AgentInfo(
    AgentRef("", ""),
    "scion-a2a-bridge",
    "Serves Scion agents over A2A. Each has its own card, under /projects/{project}/agents/{agent}/.",
    (Skill("directory", "Agent directory", f"GET {DIRECTORY_PATH} lists the agents that you may use."),),
)

Layout = Callable[[Snapshot, AgentRef], Sequence[Interface]]


class PublishedCard(NamedTuple):
    document: JsonObject
    body: bytes
    # A weak ETag, because an EC signature is randomized and differs between replicas.
    etag: str
    # When this process first built it, in seconds since the epoch.
    modified_at: float


def list_hub_interfaces(snapshot: Snapshot, agent: AgentRef) -> list[Interface]:
    """Return the interfaces of `agent` on a multi-agent server: its own URL, and its own gRPC tenant."""
    settings = snapshot.bridge
    base = settings.external_url.rstrip("/") + build_agent_path(agent)
    interfaces = [
        Interface(JSONRPC, base, base),
        Interface(REST, f"{base}/rest", f"{base}/rest"),
    ]
    if settings.grpc_listen_address:
        address = settings.grpc_external_address or _get_grpc_address(snapshot)
        is_default = AgentRef.parse(settings.grpc_default_agent) == agent
        interfaces.append(Interface(GRPC, address, address if is_default else "", agent.tenant))
    return interfaces


def make_single_agent_layout(*, http: bool, grpc: bool) -> Layout:
    """Return the layout of a single-agent server. With `http` false, the HTTP port serves only the card."""

    def list_interfaces(snapshot: Snapshot, _agent: AgentRef) -> list[Interface]:
        base = snapshot.bridge.external_url.rstrip("/")
        urls = {JSONRPC: f"{base}/a2a/jsonrpc", REST: f"{base}/a2a/rest"} if http else {}
        if grpc:
            scheme = "https://" if snapshot.bridge.tls.cert else ""
            urls[GRPC] = snapshot.bridge.grpc_external_address or scheme + _get_grpc_address(snapshot)
        return [Interface(binding, url, url) for binding, url in urls.items()]

    return list_interfaces


def apply_card_settings(snapshot: Snapshot, agent: AgentInfo) -> AgentInfo:
    """Return `agent` with the description and skills that `cards.agents` sets for it."""
    settings = snapshot.cards.find_agent_card(agent.ref)
    if settings is None:
        return agent
    skills = tuple(Skill(skill.id, skill.name, skill.description, skill.tags) for skill in settings.skills)
    return replace(
        agent, description=settings.description or agent.description, skills=skills or agent.skills
    )


def _get_grpc_address(snapshot: Snapshot) -> str:
    host = urlsplit(snapshot.bridge.external_url).hostname or "localhost"
    port = snapshot.bridge.grpc_listen_address.rpartition(":")[2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class CardPublisher:
    def __init__(
        self,
        get_security: Callable[[Snapshot], Security],
        key: SigningKey | None,
        clock: IReactorTime,
        layout: Layout = list_hub_interfaces,
    ) -> None:
        self._get_security = get_security
        self._key = key
        self._clock = clock
        self._layout = layout
        self._last_modified_at = 0.0
        self._cache: FIFOCache[tuple[AgentRef, str], tuple[object, PublishedCard]] = FIFOCache(
            MAX_CACHED_CARDS
        )

    @property
    def jwks(self) -> JsonObject | None:
        return self._key.jwks if self._key else None

    def list_extensions(self, snapshot: Snapshot) -> list[Extension]:
        """Return the extensions of every agent, one per URI. `cards.extensions` overrides built-in ones."""
        has_issuer = any(
            isinstance(item, OpenIdScheme | OAuth2Scheme) for item in self._get_security(snapshot).schemes
        )
        built_in = [_PASSPORT] if has_issuer else []
        built_in += [_STRUCTURED_INPUT] if snapshot.local_agents else []
        declared = {item.uri: item for item in (*built_in, _RESUME, _ANSWER_ONLY)}
        for item in snapshot.cards.extensions:
            declared[item.uri] = Extension(item.uri, item.description, item.required, item.params)
        return list(declared.values())

    def get_root_card(self, snapshot: Snapshot) -> PublishedCard:
        """Return the bridge's own card. It is public, so it lists no agent."""
        return self.get_agent_card(snapshot, _ROOT)

    def get_agent_card(
        self, snapshot: Snapshot, agent: AgentInfo, *, extended_for: str = ""
    ) -> PublishedCard:
        """Return the public card, or the extended card for the protocol version `extended_for`."""
        inputs = agent, snapshot, self._get_security(snapshot)
        cache_key = agent.ref, extended_for
        cached = self._cache.get(cache_key)
        if cached is None or cached[0] != inputs:
            cached = self._cache[cache_key] = inputs, self._build_card(*inputs, extended_for)
        return cached[1]

    def _build_card(
        self, agent: AgentInfo, snapshot: Snapshot, security: Security, extended_for: str
    ) -> PublishedCard:
        base = snapshot.bridge.external_url.rstrip("/")
        extensions = self.list_extensions(snapshot)
        if extended_for:
            limits = _build_limit_params(snapshot) | dict(agent.limits)
            extensions.append(Extension(LIMITS, "The limits that a caller will meet.", params=limits))
        # The root accepts no tasks. A custom binding makes a client report that instead of sending one.
        directory = [Interface("AGENT-DIRECTORY", base + DIRECTORY_PATH, base)]
        provider = snapshot.bridge.provider
        card = build_card(
            apply_card_settings(snapshot, agent),
            directory if agent is _ROOT else self._layout(snapshot, agent.ref),
            security,
            extensions,
            {"organization": provider.organization, "url": provider.url or base}
            if provider.organization
            else None,
            pure_v1=snapshot.cards.pure_v1 or extended_for == "1.0",
        )
        digest = hashlib.sha256(msgspec.json.encode([card, self.jwks])).hexdigest()[:32]
        if self._key:
            card = sign_card(card, self._key, base + JWKS_PATH)
        modified_at = get_wall_time(self._clock)
        if modified_at < self._last_modified_at:
            # The wall clock stepped backwards. An earlier Last-Modified would validate a stale card.
            modified_at = self._last_modified_at + 1
        self._last_modified_at = modified_at
        return PublishedCard(card, msgspec.json.encode(card), f'W/"{digest}"', modified_at)


def _build_limit_params(snapshot: Snapshot) -> JsonObject:
    limits, timeouts, rate = snapshot.limits, snapshot.timeouts, snapshot.rate_limit
    params = {
        "maxRequestBytes": limits.request_bytes,
        "maxJsonDepth": limits.json_depth,
        "maxJsonValues": limits.json_values,
        "maxParts": limits.parts,
        "maxConcurrentTasks": limits.concurrent_tasks,
        "maxTasksPerCaller": limits.tasks_per_caller,
        "maxQueuedPerAgent": limits.queued_per_agent,
        "tasksPerMinute": limits.tasks_per_minute,
        "authFailuresPerMinute": limits.auth_failures_per_minute,
        "maxStreamsPerCaller": limits.streams_per_caller,
        "maxWebhooksPerTask": limits.webhooks_per_task,
        "webhookRetries": timeouts.push_retry_max,
        "requestsPerSecond": rate.enabled and rate.requests_per_sec,
        "requestBurst": rate.enabled and rate.burst,
        "blockingSendSeconds": timeouts.send_message,
        "taskSeconds": timeouts.task,
        "retryWindowSeconds": timeouts.retry_window,
        "retentionSeconds": snapshot.state.retention,
    }
    return {name: value for name, value in params.items() if value}

"""HTTP routes other than A2A operations: cards, signing keys, the agent directory, health and metrics."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from typing import Any
from urllib.parse import unquote

from klein import Klein
from msgspec import json
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from werkzeug import exceptions

from bridge.config.addresses import is_loopback, parse_http_host, split_address
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol import wire
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import MethodNotFound, Unavailable
from bridge.protocol.paths import CARD_PATHS, DIRECTORY_PATH
from bridge.server.caller_metrics import CallerMetrics
from bridge.server.gateway import Gateway
from bridge.server.http_bindings import JSON, MethodNotAllowed
from bridge.server.publisher import JWKS_PATH, PublishedCard
from bridge.server.request_context import RequestContext
from bridge.tasks.backend import Readiness

CARD_MAX_AGE = 300
# Relative to an agent's URL. Some clients append a card path to the endpoint URL that they were given.
AGENT_CARD_PATHS = (
    "/rest",
    *(endpoint + path for endpoint in ("", "/jsonrpc", "/rest") for path in CARD_PATHS),
)


def _register_get_route(app: Klein, *paths: str) -> Callable[[Any], Any]:
    def register_handler(handler: Any) -> Any:
        for path in paths:
            app.route(path, methods=["GET"], strict_slashes=False, merge_slashes=False)(handler)
        return handler

    return register_handler


class MetadataRoutes:
    """Klein routes. `_site` has the paths at the root, and `_agent` those relative to an agent's URL."""

    _site = Klein()
    _agent = Klein()

    def __init__(
        self,
        gateway: Gateway,
        registry: CollectorRegistry,
        get_readiness: Callable[[], Awaitable[Readiness]],
        single_agent: AgentRef | None,
    ) -> None:
        self._gateway = gateway
        self._registry = registry
        self._get_readiness = get_readiness
        self._single_agent = single_agent

    async def serve_request(
        self, transaction: HttpTransaction, context: RequestContext, path: str, *, is_agent_path: bool
    ) -> None:
        app = self._agent if is_agent_path else self._site
        try:
            endpoint, _ = app.url_map.bind("").match(unquote(path) or "/", transaction.method)
        except exceptions.MethodNotAllowed as error:
            raise MethodNotAllowed.from_transaction(transaction, list(error.valid_methods or ())) from None
        except exceptions.HTTPException:
            raise _create_not_found_error(transaction) from None
        request: Any = transaction
        result: Any = app.execute_endpoint(endpoint, request, context)
        await result

    @_register_get_route(_site, "/", *CARD_PATHS)
    async def serve_public_card(self, transaction: HttpTransaction, context: RequestContext) -> None:
        self._gateway.authenticator.check_address_rate_limit(context.snapshot, context.credentials)
        if self._single_agent is None:
            card = self._gateway.cards.get_root_card(context.snapshot)
        else:
            context.agent = self._single_agent
            self._check_reachability(transaction, context)
            card = await self._gateway.get_card(context)
        await _send_card(transaction, card, "public")

    @_register_get_route(_agent, "/", *AGENT_CARD_PATHS)
    async def serve_agent_card(self, transaction: HttpTransaction, context: RequestContext) -> None:
        snapshot = context.snapshot
        settings = snapshot.cards.find_agent_card(context.agent)
        is_public = self._single_agent is not None or (
            settings is not None and settings.public and self._gateway.is_agent_exposed(context)
        )
        if is_public:
            self._gateway.authenticator.check_address_rate_limit(snapshot, context.credentials)
        else:
            await self._gateway.authenticate_caller(context)
        card = await self._gateway.get_card(context)
        self._check_reachability(transaction, context)
        await _send_card(transaction, card, "public" if is_public else "private")

    @_register_get_route(_site, JWKS_PATH)
    async def serve_signing_keys(self, transaction: HttpTransaction, context: RequestContext) -> None:
        self._gateway.authenticator.check_address_rate_limit(context.snapshot, context.credentials)
        if self._gateway.cards.jwks is None:
            raise MethodNotFound("This server has no signing key")
        transaction.response_headers["Cache-Control"] = f"public, max-age={CARD_MAX_AGE}"
        await transaction.send_response(200, JSON, json.encode(self._gateway.cards.jwks))

    @_register_get_route(_site, DIRECTORY_PATH)
    async def serve_directory(self, transaction: HttpTransaction, context: RequestContext) -> None:
        if self._single_agent is not None:
            raise _create_not_found_error(transaction)
        await self._gateway.authenticate_caller(context)
        await transaction.send_response(
            200, JSON, json.encode({"agents": await self._gateway.list_agents(context)})
        )

    @_register_get_route(_site, "/healthz")
    async def serve_healthz(self, transaction: HttpTransaction, context: RequestContext) -> None:
        await transaction.send_response(200, JSON, b'{"status":"ok"}')

    @_register_get_route(_site, "/livez")
    async def serve_livez(self, transaction: HttpTransaction, context: RequestContext) -> None:
        await transaction.send_response(200, JSON, b'{"status":"live"}')

    @_register_get_route(_site, "/readyz")
    async def serve_readyz(self, transaction: HttpTransaction, context: RequestContext) -> None:
        ready, details = await self._get_readiness()
        body = json.encode({**details, "status": "ready" if ready else "not_ready"})
        await transaction.send_response(200 if ready else 503, JSON, body)

    @_register_get_route(_site, "/metrics")
    async def serve_metrics(self, transaction: HttpTransaction, context: RequestContext) -> None:
        await self._gateway.authenticate_caller(context)
        body = generate_latest(CallerMetrics(self._registry, context.caller))
        await transaction.send_response(200, CONTENT_TYPE_LATEST, body)

    def _check_reachability(self, transaction: HttpTransaction, context: RequestContext) -> None:
        settings = context.snapshot.bridge
        if self._single_agent is None:
            if self._gateway.config.is_external_url_unset:
                _check_card_url(transaction, settings.external_url, "bridge.external_url")
        elif not is_loopback(split_address(settings.listen_address)[0]):
            _check_card_url(transaction, settings.external_url, "publicHost")


def _create_not_found_error(transaction: HttpTransaction) -> MethodNotFound:
    return MethodNotFound(f"No route matches {wire.truncate_text(transaction.path)}")


def _check_card_url(transaction: HttpTransaction, card_url: str, setting_name: str) -> None:
    """A remote client would send its message and credential to a loopback `card_url` on its own machine."""
    requested_host = parse_http_host(f"http://{transaction.headers.get('host', 'localhost')}")
    if is_loopback(parse_http_host(card_url)) and not is_loopback(requested_host):
        raise Unavailable(f"This agent has no address for other machines until {setting_name} is set")


async def _send_card(transaction: HttpTransaction, card: PublishedCard, cache_scope: str) -> None:
    transaction.response_headers |= {
        "Cache-Control": f"{cache_scope}, max-age={CARD_MAX_AGE}",
        "ETag": card.etag,
        "Last-Modified": formatdate(card.modified_at, usegmt=True),
    }
    if _has_current_copy(transaction.headers, card):
        await transaction.send_response(304)
    else:
        await transaction.send_response(200, JSON, card.body)


def _has_current_copy(headers: dict[str, str], card: PublishedCard) -> bool:
    if tags := headers.get("if-none-match"):
        return tags == "*" or card.etag.removeprefix("W/") in tags
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["if-modified-since"]).timestamp() >= int(card.modified_at)
    return False

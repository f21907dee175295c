"""Finds an agent's card from a URL, and authenticates if the card endpoint requires it."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from bridge.client.bindings import decode_agent_json, parse_error_response
from bridge.client.card import Card
from bridge.client.card_verifier import CardVerifier
from bridge.client.credentials import Keyring, OriginCredentials, RequestCredentials
from bridge.client.errors import SignInFailed
from bridge.client.http import HttpClient, Request, Response
from bridge.client.origins import Origin
from bridge.client.schemes import ANONYMOUS, Requirement, infer_requirements
from bridge.protocol.errors import A2AError, AgentNotFound, InvalidAgentResponse, PermissionDenied
from bridge.protocol.model import JsonObject
from bridge.protocol.paths import CARD_PATH, CARD_PATHS, DIRECTORY_PATH

# Matches a path that probably names a card, such as /card.json, /v1/card or /agentCard/v1.0.
_CARD_LIKE_PATH = re.compile(r"(\.json|/card|/agent[-_]?card(/[^/]*)?)$", re.IGNORECASE)
# Includes 429, which a server returns if it rate-limits anonymous requests as authentication failures.
_AUTH_REQUIRED_STATUSES = frozenset({401, 403, 429})
# The statuses with which routers and RPC endpoints reject a GET for a document that they do not have.
_NO_CARD_STATUSES = frozenset({400, 404, 405, 406, 410, 415, 422, 501})
MAX_PARENT_PATHS = 3
# Matches the end of a bridge's URL that names an agent, the directory or the MCP endpoint.
_BRIDGE_ROUTE = re.compile(r"(/projects/[^/]+/agents/.*|/agents|/mcp)?/*$")


class DiscoveryResult(NamedTuple):
    card: Card
    # The security requirement that was satisfied to fetch the card.
    requirement: Requirement
    # The agent's URL, as the card's location implies it.
    base_url: str


class _Candidate(NamedTuple):
    url: str
    # If set, the card must have an endpoint with this path. A parent path may serve another agent's card.
    endpoint_path: str | None = None


class _Directory(Struct):
    agents: list[JsonObject]


class CardFinder:
    """Finds one card. All candidate URLs have the origin `keyring.agent_origin`."""

    def __init__(self, http: HttpClient, verifier: CardVerifier, keyring: Keyring) -> None:
        self._http, self._verifier, self._keyring = http, verifier, keyring
        self._credentials: OriginCredentials | None = None
        self._has_sign_in_failed = False
        self._last_status = 0

    async def find_card(self, url: str) -> DiscoveryResult:
        candidates = _list_candidates(url)
        errors: list[A2AError] = []
        for candidate in candidates:
            try:
                response = await self._fetch_candidate(candidate)
                if response.code in _NO_CARD_STATUSES:
                    continue
                card = await self._parse_card(response)
            except (InvalidAgentResponse, SignInFailed, PermissionDenied) as error:
                # Web applications answer an unknown path with a page, and API gateways with 403.
                if self._last_status in (401, 429) and candidate is candidates[0]:
                    raise
                if candidate.endpoint_path is None:
                    errors.append(error)
                continue
            if candidate.endpoint_path is None or _has_endpoint_path(card, candidate.endpoint_path):
                requirement = self._credentials.requirement if self._credentials else ANONYMOUS
                return DiscoveryResult(card, requirement, _get_base_url(response.url))
        if errors:
            raise errors[0]
        raise AgentNotFound(
            f"There is no agent card at {candidates[0].url}. The agent may be missing, or not exposed"
        )

    async def fetch_directory(self, url: str) -> list[JsonObject]:
        """Return the agents of the bridge at `url`."""
        parts = urlsplit(url)
        path = _BRIDGE_ROUTE.sub("", parts.path, count=1) + DIRECTORY_PATH
        directory_url = parts._replace(path=path, fragment="").geturl()
        response = await self._fetch_candidate(_Candidate(directory_url))
        if response.code in _NO_CARD_STATUSES:
            raise AgentNotFound(
                f"There is no list of agents at {directory_url}. For one agent, read its card"
            )
        if response.code >= 400:
            raise parse_error_response(response)
        directory: _Directory = decode_agent_json(response.body, _Directory, f"The list at {directory_url}")
        return directory.agents

    async def _fetch_candidate(self, candidate: _Candidate) -> Response:
        url, credentials = candidate.url, self._credentials
        if credentials is None:
            response = await self._http.fetch_document(Request("GET", url))
            self._last_status = response.code
            if response.code not in _AUTH_REQUIRED_STATUSES:
                return response
            if response.code == 429 and response.url != url:
                raise parse_error_response(response)
            _require_no_redirect(url, response)
            if self._has_sign_in_failed:
                raise SignInFailed(f"{url} requires a credential")
            requirements = await self._fetch_root_requirements(url)
            credentials = OriginCredentials(
                self._keyring,
                self._keyring.agent_origin,
                requirements or infer_requirements(response.get_header("www-authenticate")),
            )
            self._has_sign_in_failed = True
            try:
                protected_response = await self._fetch_protected_card(url, credentials)
            except SignInFailed:
                if response.code == 429 and (not requirements or response.get_header("retry-after")):
                    raise parse_error_response(response) from None
                raise
            self._credentials, self._has_sign_in_failed = credentials, False
            return protected_response
        return await self._fetch_protected_card(url, credentials)

    async def _fetch_protected_card(self, url: str, credentials: OriginCredentials) -> Response:
        async def fetch_card(request_credentials: RequestCredentials) -> Response:
            response = await self._http.fetch_document(
                Request("GET", url, request_credentials.headers, request_credentials.query)
            )
            if response.code in _AUTH_REQUIRED_STATUSES:
                _require_no_redirect(url, response)
                raise parse_error_response(response)
            return response

        return await credentials.call_authenticated(fetch_card)

    async def _fetch_root_requirements(self, url: str) -> list[Requirement]:
        """A multi-agent server declares its security requirements in the public card at its root."""
        if (root := f"{self._keyring.agent_origin}{CARD_PATH}") != url:
            with suppress(A2AError):
                public = await self._parse_card(await self._http.fetch_document(Request("GET", root)))
                return list(filter(None, public.security.requirements))
        return []

    async def _parse_card(self, response: Response) -> Card:
        if response.code >= 400:
            raise parse_error_response(response)
        if response.code != 200:
            raise InvalidAgentResponse(f"{response.url} answered HTTP {response.code} in place of a card")
        json = decode_agent_json(response.body, dict, f"The card at {response.url}")
        return await self._verifier.verify_signature(json, Origin.from_url(response.url))


def _list_candidates(url: str) -> list[_Candidate]:
    """Return the URLs that may serve the card for `url`, which is a card, base or endpoint URL."""
    parts = urlsplit(url)._replace(fragment="")
    path = parts.path.rstrip("/")

    def list_well_known(base: str, endpoint_path: str | None = None) -> list[_Candidate]:
        urls = (parts._replace(path=base + name).geturl() for name in CARD_PATHS)
        return [_Candidate(each, endpoint_path) for each in urls]

    as_given = _Candidate(parts._replace(path=path if path.endswith(".json") else parts.path).geturl())
    base, well_known_directory, _ = path.partition("/.well-known")
    if well_known_directory:
        return list(dict.fromkeys([as_given, *list_well_known(base)]))
    if _CARD_LIKE_PATH.search(path):
        return [as_given, *list_well_known(path)]
    parents = [path[: match.start()] for match in re.finditer("/", path)][::-1]
    parents = list(dict.fromkeys([*parents[:MAX_PARENT_PATHS], *parents[-1:]]))
    return [
        *list_well_known(path),
        as_given,
        *(candidate for parent in parents for candidate in list_well_known(parent, path)),
    ]


def _get_base_url(card_url: str) -> str:
    """Return `card_url` without the path segments that name the card."""
    parts = urlsplit(card_url)
    path = parts.path.partition("/.well-known/")[0]
    if match := _CARD_LIKE_PATH.search(path):
        path = path[: path.rfind("/", 0, match.start() + 1)]
    return parts._replace(path=path or "/").geturl()


def _has_endpoint_path(card: Card, path: str) -> bool:
    with suppress(ValueError):
        return any(urlsplit(endpoint.url).path.rstrip("/") == path for endpoint in card.endpoints)
    return False


def _require_no_redirect(url: str, response: Response) -> None:
    if response.url != url:
        raise SignInFailed(
            f"{url} redirects to {response.url}, which requires a credential. "
            "Credentials never follow a redirect: use that URL itself"
        )

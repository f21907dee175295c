"""Parses the fields that the client uses from an agent card, and selects an endpoint."""

from typing import Literal

import msgspec

from bridge.client.endpoints import Endpoint, EndpointParser, has_endpoint_url, normalize_grpc_address
from bridge.client.errors import BadInput
from bridge.client.origins import Origin
from bridge.client.schemes import read_security
from bridge.client.tool_specs import Transport
from bridge.protocol import wire
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.model import JsonObject
from bridge.protocol.versions import PROTO_DIALECTS

# "unverified": the card is signed, but no trusted keys are configured.
Signature = Literal["verified", "unverified", "unsigned"]
MAX_ASSUMPTIONS = 20
# A document that lacks a name or a URL counts as a card only if it has one of these fields.
_CARD_FIELDS = frozenset({"capabilities", "skills", "supportedInterfaces", "protocolVersion"})


class Card:
    def __init__(
        self, json: JsonObject, source: Origin, signature: Signature, extended: bool = False
    ) -> None:
        """If `signature` is "verified", `json` contains only the signed fields."""
        self.json, self.source, self.signature, self.extended = json, source, signature, extended
        assumptions: list[str] = []
        fields = wire.normalize_json(json)
        if isinstance(name := json.get("name"), str):
            self.name = name
        elif fields.keys() & _CARD_FIELDS:
            self.name = source.host
            assumptions.append(f"The card has no name: using {source.host}")
        else:
            raise InvalidAgentResponse(f"What {source} serves is not an agent card: it has no name")
        try:
            self.security = read_security(json, assumptions)
        except msgspec.ValidationError as error:
            raise InvalidAgentResponse(f"What {source} serves is not an agent card: {error}") from None
        capabilities = fields.get("capabilities", {})
        if not isinstance(capabilities, dict):
            assumptions.append("The card's capabilities are not an object, and are ignored")
            capabilities = {}
        self.streaming = _is_true(capabilities.get("streaming"))
        self.has_extended = _is_true(
            capabilities.get("extendedAgentCard") or fields.get("supportsAuthenticatedExtendedCard")
        )
        self.endpoints = EndpointParser(source, signature == "verified", assumptions).parse_endpoints(fields)
        # One sentence for each nonstandard value, which says how it was interpreted.
        self.assumptions = list(map(wire.truncate_text, dict.fromkeys(assumptions)))[:MAX_ASSUMPTIONS]

    def assume_missing_endpoint(self, base_url: str) -> None:
        """Use `base_url`, under which the card was found, if the card declares no URL.

        A verified card is left unchanged, because any host can serve a copy of it.
        """
        fields = wire.normalize_json(self.json)
        if fields.keys() & _CARD_FIELDS and not has_endpoint_url(fields) and self.signature != "verified":
            parser = EndpointParser(self.source, False, self.assumptions)
            self.endpoints = parser.parse_endpoints(fields | {"url": base_url})
            self.assumptions.append(wire.truncate_text(f"The card has no url: using {base_url}"))

    def select_endpoint(self, transport: Transport | None, version: str | None, url: str = "") -> Endpoint:
        """Return the closest endpoint of the card, with each argument that is set in place of its value."""
        if version and version not in PROTO_DIALECTS:
            raise BadInput(f"The protocol version {version!r} is not one of {', '.join(PROTO_DIALECTS)}")
        # JSON-RPC and REST can share a URL, but gRPC needs its own address.
        candidates = [
            each
            for each in self.endpoints
            if transport is None or (each.transport == "grpc") == (transport == "grpc")
        ]
        if not (candidates or url):
            raise self._build_no_endpoint_error(transport)
        closest = min(
            candidates,
            key=lambda each: (transport not in (None, each.transport), version not in (None, each.version)),
            default=Endpoint("jsonrpc", "1.0", url),
        )
        transport = transport or closest.transport
        if url and transport == "grpc":
            url = normalize_grpc_address(url, self.source)
        return Endpoint(transport, version or closest.version, url or closest.url, closest.tenant)

    def build_report(self) -> JsonObject:
        report = {"card": self.json, "signature": self.signature, "extended": self.extended}
        return report | ({"assumptions": self.assumptions} if self.assumptions else {})

    def _build_no_endpoint_error(self, transport: Transport | None) -> BadInput | InvalidAgentResponse:
        if self.endpoints:
            offered = ", ".join(dict.fromkeys(f"{each.transport} {each.version}" for each in self.endpoints))
            return BadInput(f"The agent does not offer {transport}. It offers {offered}")
        return InvalidAgentResponse(
            "The card names no JSON-RPC, REST or gRPC endpoint for A2A 1.0 or 0.3. "
            + "".join(f"{assumption}. " for assumption in self.assumptions)
            + "If this is a Scion bridge, give an agent's URL, which ends in /projects/PROJECT/agents/AGENT. "
            "Otherwise give the endpoint's URL with --endpoint"
        )


def _is_true(value: object) -> bool:
    return value in (True, "true", "True")

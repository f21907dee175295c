"""Signs and verifies agent cards.

The specification, the 1.x SDKs and the Python 0.3 SDK each canonicalize a card differently. Signing covers
each distinct payload, and verification accepts any of them.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jwt
import rfc8785
from jwt.utils import base64url_encode

from bridge.protocol.cards import SCHEME_MEMBERS
from bridge.protocol.keys import SigningKey, get_key_algorithms
from bridge.protocol.model import JsonObject

MAX_SIGNATURES = 16


class BadSignature(Exception):
    pass


class VerifiedCard(NamedTuple):
    key_id: str
    # Only the fields that the signature covers. Use this card, since the other fields are unauthenticated.
    card: JsonObject


def sign_card(card: JsonObject, key: SigningKey, jwks_url: str) -> JsonObject:
    payloads = dict.fromkeys(payload for payload, _ in _iter_signing_payloads(card))
    signed = [key.sign(payload, typ="JOSE", jku=jwks_url).split(".") for payload in payloads]
    return card | {
        "signatures": [{"protected": protected, "signature": signature} for protected, _, signature in signed]
    }


def verify_card(card: JsonObject, trusted: Sequence[jwt.PyJWK]) -> VerifiedCard:
    """Require one valid signature by a `trusted` key. The card's own `jku` is untrusted and not fetched."""
    signatures = card.get("signatures")
    if not signatures or not isinstance(signatures, list):
        raise BadSignature("The card is not signed")
    unsigned = {name: value for name, value in card.items() if name != "signatures"}
    try:
        forms = [*_iter_signing_payloads(unsigned), (_canonicalize_json(unsigned), unsigned)]
    except ValueError, OverflowError, RecursionError:
        raise BadSignature("The card has no canonical form, so no signature can cover it") from None
    for payload, covered in forms:
        encoded = base64url_encode(payload).decode()
        for entry in signatures[:MAX_SIGNATURES]:
            for key in trusted:
                if _is_valid_signature(entry, encoded, key):
                    return VerifiedCard(key.key_id or "", covered)
    raise BadSignature("No signature on the card was made by a trusted key over this content")


def _is_valid_signature(entry: Any, encoded_payload: str, key: jwt.PyJWK) -> bool:
    try:
        token = f"{entry['protected']}.{encoded_payload}.{entry['signature']}"
        header = jwt.get_unverified_header(token)
        if header["alg"] not in get_key_algorithms(key) or (key.key_id and key.key_id != header.get("kid")):
            return False
        jwt.api_jws.decode(token, jwt.Key.load(key.key, header["alg"]))
    except jwt.PyJWTError, KeyError, TypeError, ValueError:
        return False
    return True


def _iter_signing_payloads(card: JsonObject) -> Iterator[tuple[bytes, JsonObject]]:
    """Yield each signing payload of `card`, with the fields that it covers."""
    if "supportedInterfaces" in card:
        current = _select_fields(card, _CARD_1_0)
        yield _canonicalize_json(_remove_empty_values(current)), current  # the 1.x SDKs
        yield _canonicalize_json(current), current  # the specification
    if "url" in card:
        legacy = _select_fields(card, _CARD_0_3)
        payload = _remove_empty_values(_select_fields(legacy, _SIGNED_0_3))
        for name, default in (("protocolVersion", "0.3.0"), ("preferredTransport", "JSONRPC")):
            if payload and payload.get(name) == default:
                del payload[name]
        yield json.dumps(payload, separators=(",", ":"), sort_keys=True).encode(), legacy


def _canonicalize_json(value: Any) -> bytes:
    # RFC 8785 reads every number as a double.
    return rfc8785.dumps(json.loads(json.dumps(value), parse_int=float))


def _remove_empty_values(value: Any) -> Any:
    if isinstance(value, dict):
        cleaned = {name: _remove_empty_values(member) for name, member in value.items()}
        return {name: member for name, member in cleaned.items() if member is not None} or None
    if isinstance(value, list):
        return [item for item in map(_remove_empty_values, value) if item is not None] or None
    return None if value == "" else value


# A shape maps each field name to a nested shape, or to None for the entire value. "*" matches any name.
Shape = dict[str, Any]
# Lists the optional fields for which the 1.0 proto does not distinguish the default value from absence.
_UNSET_WHEN_EMPTY = "unset when empty"


def _select_fields(value: Any, shape: Shape | None) -> Any:
    if isinstance(value, list) and shape:
        return [_select_fields(item, shape) for item in value]
    if not (isinstance(value, dict) and shape):
        return value
    return {
        name: _select_fields(member, shape.get(name, shape.get("*")))
        for name, member in value.items()
        if (name in shape or "*" in shape) and name != _UNSET_WHEN_EMPTY and member is not None
        if member or name not in shape.get(_UNSET_WHEN_EMPTY, ())
    }


def _build_shape(field_names: str, unset_when_empty: str = "", **nested: Shape) -> Shape:
    optional = unset_when_empty.split()
    return dict.fromkeys(field_names.split() + optional) | nested | {_UNSET_WHEN_EMPTY: optional}


_CARD = "name description version documentationUrl iconUrl defaultInputModes defaultOutputModes"
_PROVIDER = _build_shape("organization url")
_SCHEME = "name scheme openIdConnectUrl"
_SCHEME_OPTIONS = "description bearerFormat oauth2MetadataUrl"
_FLOW = "authorizationUrl tokenUrl scopes"
_FLOWS_0_3 = ("authorizationCode", "clientCredentials", "implicit", "password")

_REQUIREMENT = _build_shape("", schemes={"*": _build_shape("", "list")})
_FLOWS_1_0 = dict.fromkeys(
    (*_FLOWS_0_3, "deviceCode"), _build_shape(f"{_FLOW} deviceAuthorizationUrl", "refreshUrl pkceRequired")
)
_SCHEME_1_0 = _build_shape(f"{_SCHEME} location", _SCHEME_OPTIONS, flows=_FLOWS_1_0)
_CARD_1_0 = _build_shape(
    _CARD,
    "securitySchemes securityRequirements",
    provider=_PROVIDER,
    supportedInterfaces=_build_shape("url protocolBinding protocolVersion", "tenant"),
    capabilities=_build_shape(
        "streaming pushNotifications extendedAgentCard",
        "extensions",
        extensions=_build_shape("params", "uri description required"),
    ),
    securitySchemes={"*": dict.fromkeys(SCHEME_MEMBERS.values(), _SCHEME_1_0)},
    securityRequirements=_REQUIREMENT,
    skills=_build_shape(
        "id name description tags",
        "examples inputModes outputModes securityRequirements",
        securityRequirements=_REQUIREMENT,
    ),
)

_SCHEME_0_3 = _build_shape(
    f"{_SCHEME} in", _SCHEME_OPTIONS, flows=dict.fromkeys(_FLOWS_0_3, _build_shape(f"{_FLOW} refreshUrl"))
)
_SIGNED_0_3 = _build_shape(
    f"{_CARD} url preferredTransport protocolVersion security supportsAuthenticatedExtendedCard",
    provider=_PROVIDER,
    additionalInterfaces=_build_shape("url transport"),
    capabilities=_build_shape(
        "streaming pushNotifications stateTransitionHistory",
        extensions=_build_shape("uri description required params"),
    ),
    securitySchemes={"*": _SCHEME_0_3},
    skills=_build_shape("id name description tags examples inputModes outputModes security"),
)
# A scheme's type is not signed, but only one type fits the fields that are.
_CARD_0_3 = _SIGNED_0_3 | {"securitySchemes": {"*": _SCHEME_0_3 | {"type": None}}}

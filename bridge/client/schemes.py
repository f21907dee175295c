"""Parses the security schemes and requirements of a 1.0 or 0.3 card."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from bridge.protocol import wire
from bridge.protocol.cards import SCHEME_MEMBERS
from bridge.protocol.model import JsonObject


class Flow(Struct, frozen=True, rename="camel"):
    token_url: str = ""
    refresh_url: str | None = None
    authorization_url: str = ""
    device_authorization_url: str = ""


class Flows(Struct, frozen=True, rename="camel"):
    client_credentials: Flow | None = None
    device_code: Flow | None = None
    authorization_code: Flow | None = None


class Scheme(Struct, frozen=True, rename="camel"):
    type: str = "unknown"
    name: str = ""
    location: str = ""
    location_v03: str = field(name="in", default="")
    scheme: str = ""
    flows: Flows = Flows()
    oauth2_metadata_url: str | None = None
    open_id_connect_url: str = ""

    @property
    def label(self) -> str:
        return self.scheme or self.type

    @property
    def metadata_url(self) -> str:
        return self.open_id_connect_url or self.oauth2_metadata_url or ""


class SchemeRequirement(NamedTuple):
    scheme: Scheme
    scopes: tuple[str, ...] = ()


# A request must satisfy every scheme of at least one requirement.
Requirement = tuple[SchemeRequirement, ...]
ANONYMOUS: Requirement = ()

API_KEY: Requirement = (SchemeRequirement(Scheme("apiKey", name="X-API-Key", location="header")),)
BEARER: Requirement = (SchemeRequirement(Scheme("http", scheme="bearer")),)
BASIC: Requirement = (SchemeRequirement(Scheme("http", scheme="basic")),)


# Nonstandard scheme types, by their lowercase letters and digits. They also identify undeclared schemes.
_SCHEME_ALIASES = {
    **{kind.lower(): Scheme(kind) for kind in SCHEME_MEMBERS},
    **dict.fromkeys(("bearer", "bearertoken", "jwt", "token"), BEARER[0].scheme),
    "basic": BASIC[0].scheme,
    "apikey": API_KEY[0].scheme,
    "oauth": Scheme("oauth2"),
    "oidc": Scheme("openIdConnect"),
    "mtls": Scheme("mutualTLS"),
}
_Entries = list[JsonObject | str] | JsonObject | None


class _SecurityFields(Struct, rename="camel"):
    security_schemes: _Entries = None
    security_requirements: _Entries = None
    security: _Entries = None


class Security(NamedTuple):
    requirements: list[Requirement]
    schemes: list[Scheme]


def read_security(card: JsonObject, assumptions: list[str]) -> Security:
    """Append each correction to `assumptions`. Raises msgspec.ValidationError."""
    # `normalize_json` is not applied to the whole card, because it would alter the names of the schemes.
    names = {"security_schemes": "securitySchemes", "security_requirements": "securityRequirements"}
    declared = msgspec.convert({names.get(name, name): card[name] for name in card}, _SecurityFields)
    definitions = declared.security_schemes or {}
    if isinstance(definitions, list):
        assumptions.append("The card's securitySchemes is a list, and is read as a map")
        definitions = {
            each if isinstance(each, str) else str(each.get("id", each.get("type", index))): each
            for index, each in enumerate(definitions)
        }
    schemes = {name: _parse_scheme(value, assumptions) for name, value in definitions.items()}
    entries = declared.security_requirements or declared.security or []
    requirements = []
    for entry in entries if isinstance(entries, list) else [entries]:
        scopes_by_name: JsonObject = {entry: []} if isinstance(entry, str) else entry
        # 1.0 and the 0.3 proto wrap each entry in `schemes`, and 0.3 JSON does not.
        if isinstance(scopes_by_name.get("schemes"), dict):
            scopes_by_name = scopes_by_name["schemes"]
        elif scopes_by_name and declared.security_requirements:
            assumptions.append("The card's securityRequirements is read in the format of 0.3's security")
        requirements.append(
            tuple(
                SchemeRequirement(
                    schemes.get(name) or _parse_scheme(name, assumptions), _parse_scopes(scopes)
                )
                for name, scopes in scopes_by_name.items()
            )
        )
    return Security(requirements, list(schemes.values()))


def _parse_scopes(value: Any) -> tuple[str, ...]:
    # 1.0 wraps the scopes in `list`. 0.3 and the Go SDK write a bare array.
    scopes = value.get("list") if isinstance(value, dict) else value
    return (
        tuple(scopes.split()) if isinstance(scopes, str) else msgspec.convert(scopes or (), tuple[str, ...])
    )


def _parse_scheme(value: Any, assumptions: list[str]) -> Scheme:
    """Parse a scheme's definition, or infer it from its name. An invalid scheme has the type "unknown"."""
    fields = wire.normalize_json(value) if isinstance(value, dict) else {"type": value}
    for kind, member in SCHEME_MEMBERS.items():
        if isinstance(fields.get(member), dict):
            fields = fields[member] | {"type": kind}
            break
    if not isinstance(fields.get("flows"), dict):
        fields.pop("flows", None)
    try:
        scheme = msgspec.convert(fields, Scheme)
    except msgspec.ValidationError as error:
        assumptions.append(f"An invalid security scheme is ignored: {error}")
        return Scheme()
    is_incomplete = scheme.type == "apiKey" and not ("name" in fields and fields.keys() & {"in", "location"})
    if scheme.type in SCHEME_MEMBERS and not is_incomplete:
        return scheme
    alias = _SCHEME_ALIASES.get(re.sub("[^a-z0-9]|(?<!^o)auth$", "", scheme.type.lower()))
    if alias is None:
        return scheme
    corrected = msgspec.structs.replace(
        scheme,
        type=alias.type,
        scheme=scheme.scheme or alias.scheme,
        name=scheme.name or alias.name,
        location=scheme.location or scheme.location_v03 or alias.location,
    )
    detail = f" in the {corrected.location} {corrected.name}" if alias.type == "apiKey" else ""
    assumptions.append(f"The card's security scheme {scheme.type!r} is read as {corrected.label}{detail}")
    return corrected


def infer_requirements(www_authenticate: str) -> list[Requirement]:
    """Return the requirements to try when no card declares any. API keys have no WWW-Authenticate scheme."""
    return [API_KEY, BEARER, *([BASIC] if "basic" in www_authenticate.lower() else [])]

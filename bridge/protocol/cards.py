"""Builds agent cards: pure 1.0, or the union of 1.0 and 0.3 that clients of both can read."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from bridge import __version__
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.extensions import Extension
from bridge.protocol.model import JsonObject
from bridge.protocol.security import ApiKeyScheme, BearerScheme, OAuth2Scheme, OpenIdScheme, Scheme, Security

JSONRPC, REST, GRPC = "JSONRPC", "HTTP+JSON", "GRPC"
MUTUAL_TLS = "mutualTLS"

# A 0.3 scheme's `type`, and the member that holds the same scheme in 1.0.
SCHEME_MEMBERS = {
    "apiKey": "apiKeySecurityScheme",
    "http": "httpAuthSecurityScheme",
    "oauth2": "oauth2SecurityScheme",
    "openIdConnect": "openIdConnectSecurityScheme",
    MUTUAL_TLS: "mtlsSecurityScheme",
}


class Interface(NamedTuple):
    binding: str
    url: str
    # 0.3 has no tenant, so its clients may need another URL. Empty if they cannot address the agent.
    url_0_3: str
    tenant: str = ""


def build_card(
    agent: AgentInfo,
    interfaces: Sequence[Interface],
    security: Security,
    extensions: Sequence[Extension] = (),
    provider: JsonObject | None = None,
    *,
    pure_v1: bool = False,
) -> JsonObject:
    """`interfaces` are in order of preference. No required field is left empty, as 1.0 forbids that."""
    name = agent.name or agent.ref.slug
    description = agent.description or f"The agent {name}"
    skills = agent.skills or (Skill(agent.ref.slug, name, description),)
    legacy = [] if pure_v1 else [entry for entry in interfaces if entry.url_0_3]
    card: JsonObject = {
        "name": name,
        "description": description,
        "version": __version__,
        "supportedInterfaces": [
            _build_interface(entry.binding, entry.url, "1.0", entry.tenant) for entry in interfaces
        ]
        + [_build_interface(entry.binding, entry.url_0_3, "0.3") for entry in legacy],
        "capabilities": {"streaming": True, "pushNotifications": True, "extendedAgentCard": True},
        "defaultInputModes": list(agent.input_modes),
        "defaultOutputModes": list(agent.output_modes),
        "skills": [_build_skill(skill) for skill in skills],
    }
    if provider:
        card["provider"] = provider
    if extensions:
        # Round-trip through JSON, so that the signed and served values match, even for a YAML date.
        card["capabilities"]["extensions"] = msgspec.json.decode(msgspec.json.encode(extensions))
    card |= _build_security(security, with_0_3=bool(legacy))
    if legacy:
        card |= {
            "protocolVersion": "0.3.0",
            "url": legacy[0].url_0_3,
            "preferredTransport": legacy[0].binding,
            "additionalInterfaces": [{"url": entry.url_0_3, "transport": entry.binding} for entry in legacy],
            "supportsAuthenticatedExtendedCard": True,
        }
    return card


def _build_interface(binding: str, url: str, version: str, tenant: str = "") -> JsonObject:
    return _omit_empty_fields(url=url, protocolBinding=binding, protocolVersion=version, tenant=tenant)


def _build_skill(skill: Skill) -> JsonObject:
    name = skill.name or skill.id
    return {
        "id": skill.id,
        "name": name,
        "description": skill.description or name,
        "tags": list(skill.tags or (skill.id,)),
    }


def _build_security(security: Security, *, with_0_3: bool) -> JsonObject:
    schemes = {scheme.name: _build_scheme(scheme) for scheme in security.schemes}
    alternatives = [{scheme.name: list(scheme.scopes)} for scheme in security.schemes]
    if security.mutual_tls:
        # The SDKs omit a scheme with no description from the signed payload.
        schemes[MUTUAL_TLS] = MUTUAL_TLS, {"description": "A client certificate"}
        alternatives = [requirement | {MUTUAL_TLS: []} for requirement in alternatives or [{}]]
    return _omit_empty_fields(
        securitySchemes={name: _build_union_scheme(*scheme, with_0_3) for name, scheme in schemes.items()},
        securityRequirements=[
            {"schemes": {name: _omit_empty_fields(list=scopes) for name, scopes in requirement.items()}}
            for requirement in alternatives
        ],
        security=with_0_3 and alternatives,
    )


def _build_scheme(scheme: Scheme) -> tuple[str, JsonObject]:
    """Return the 0.3 type and the 1.0 fields of `scheme`."""
    common = _omit_empty_fields(description=scheme.description)
    match scheme:
        case ApiKeyScheme():
            return "apiKey", common | {"location": "header", "name": scheme.header}
        case BearerScheme():
            return "http", common | _omit_empty_fields(scheme="Bearer", bearerFormat=scheme.bearer_format)
        case OpenIdScheme():
            return "openIdConnect", common | {"openIdConnectUrl": scheme.discovery_url}
        case OAuth2Scheme():
            flow = {"tokenUrl": scheme.token_url, "scopes": {scope: scope for scope in scheme.scopes}}
            return "oauth2", common | {
                "oauth2MetadataUrl": scheme.metadata_url,
                "flows": {"clientCredentials": flow},
            }
    raise TypeError(f"Unsupported security scheme type {type(scheme).__name__}")


def _build_union_scheme(kind: str, fields: JsonObject, with_0_3: bool) -> JsonObject:
    scheme: JsonObject = {SCHEME_MEMBERS[kind]: fields}
    if with_0_3:
        scheme |= {"in" if name == "location" else name: value for name, value in fields.items()}
        scheme["type"] = kind
    return scheme


def _omit_empty_fields(**fields: object) -> JsonObject:
    return {name: value for name, value in fields.items() if value}

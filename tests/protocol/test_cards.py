import json

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as types_0_3
from a2a.types import AgentCard
from google.protobuf.json_format import ParseDict
from msgspec.structs import replace
from twisted.internet.task import Clock

from bridge.config.snapshot import Bridge, Cards, Extension, Limits, Snapshot, Tls
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import ExtensionSupportRequired
from bridge.protocol.extensions import ANSWER_ONLY, LIMITS, RESUME, SECURE_PASSPORT, activate_extensions
from bridge.protocol.keys import SigningKey
from bridge.protocol.security import Security
from bridge.server.publisher import CardPublisher, make_single_agent_layout
from tests.support.card_samples import AGENT, SETTINGS, build_publisher, encode_jwk

BASE = "https://a2a.test/projects/shop/agents/helper"


def get_interfaces(card):
    return [tuple(entry.values()) for entry in card.document["supportedInterfaces"]]


def get_extensions(card):
    return {entry["uri"]: entry for entry in card.document["capabilities"]["extensions"]}


def test_official_1_0_and_0_3_models_parse_the_union_card():
    body = build_publisher().get_agent_card(AGENT).body
    current = parse_agent_card(json.loads(body))
    assert current.security_schemes["apiKey"].api_key_security_scheme.location == "header"
    assert current.security_requirements[2].schemes["oidc"].list == ["a2a"]
    assert all("mutualTLS" in requirement.schemes for requirement in current.security_requirements)
    legacy = types_0_3.AgentCard.model_validate_json(body)
    assert (legacy.url, legacy.preferred_transport) == (BASE, "JSONRPC")
    kinds = [scheme.root.type for scheme in legacy.security_schemes.values()]
    assert kinds == ["apiKey", "http", "openIdConnect", "oauth2", "mutualTLS"]
    assert legacy.security[2] == {"oidc": ["a2a"], "mutualTLS": []}


def test_a_pure_card_has_no_field_outside_the_proto_and_no_required_field_empty():
    cards = build_publisher(replace(SETTINGS, cards=Cards(pure_v1=True)))
    for card in (
        cards.get_root_card(),
        cards.get_agent_card(AGENT),
        cards.get_agent_card(replace(AGENT, skills=(), description="")),
    ):
        strict = ParseDict(card.document, AgentCard())
        assert {entry.protocol_version for entry in strict.supported_interfaces} == {"1.0"}
        (skill,) = strict.skills
        assert all([strict.description, strict.provider.url, skill.name, skill.description, skill.tags])


def test_card_lists_only_enabled_features():
    card = build_publisher(
        Snapshot(bridge=Bridge(external_url="https://a2a.test")), Security()
    ).get_agent_card(AGENT)
    assert {binding for _, binding, _ in get_interfaces(card)} == {"JSONRPC", "HTTP+JSON"}
    assert not {"security", "securitySchemes", "securityRequirements", "provider", "signatures"} & set(
        card.document
    )
    assert list(get_extensions(card)) == [RESUME, ANSWER_ONLY]


def test_mutual_tls_without_schemes_is_a_security_requirement():
    assert build_publisher(security=Security(mutual_tls=True)).get_root_card().document["security"] == [
        {"mutualTLS": []}
    ]


def test_grpc_is_offered_to_0_3_clients_only_for_the_default_agent():
    cards = build_publisher(
        replace(SETTINGS, bridge=replace(SETTINGS.bridge, grpc_default_agent="shop/helper"))
    )
    other = replace(AGENT, ref=AgentRef("shop", "other"))
    assert [entry for entry in get_interfaces(cards.get_agent_card(AGENT)) if "GRPC" in entry] == [
        ("a2a.test:9443", "GRPC", "1.0", "shop.helper"),
        ("a2a.test:9443", "GRPC", "0.3"),
    ]
    assert [entry[2:] for entry in get_interfaces(cards.get_agent_card(other)) if "GRPC" in entry] == [
        ("1.0", "shop.other")
    ]
    assert AgentRef.parse("shop.other") == other.ref


def test_single_agent_layout_sets_the_interface_urls():
    bridge = Bridge(external_url="https://[::1]:41241", grpc_listen_address="[::1]:41242", tls=Tls(cert="c"))
    all_bindings_card = build_publisher(
        Snapshot(bridge=bridge), layout=make_single_agent_layout(http=True, grpc=True)
    ).get_agent_card(AGENT)
    assert [url for url, _, version in get_interfaces(all_bindings_card) if version == "1.0"] == [
        "https://[::1]:41241/a2a/jsonrpc",
        "https://[::1]:41241/a2a/rest",
        "https://[::1]:41242",
    ]
    grpc_only_card = build_publisher(
        Snapshot(bridge=bridge), layout=make_single_agent_layout(http=False, grpc=True)
    ).get_agent_card(AGENT)
    assert (grpc_only_card.document["url"], grpc_only_card.document["preferredTransport"]) == (
        "https://[::1]:41242",
        "GRPC",
    )


def test_only_the_extended_card_lists_enabled_limits():
    cards = build_publisher(replace(SETTINGS, limits=Limits(parts=7, tasks_per_minute=0)))
    assert LIMITS not in get_extensions(cards.get_agent_card(AGENT))
    limits = get_extensions(cards.get_agent_card(AGENT, extended_for="1.0"))[LIMITS]["params"]
    assert (limits["maxParts"], limits["outboxMaxFiles"]) == (7, 15)
    assert not {"tasksPerMinute", "requestsPerSecond"} & set(limits)


def test_the_extended_card_has_0_3_fields_only_for_a_0_3_caller():
    cards = build_publisher()
    assert ParseDict(cards.get_agent_card(AGENT, extended_for="1.0").document, AgentCard()).name == AGENT.name
    assert (
        types_0_3.AgentCard.model_validate(cards.get_agent_card(AGENT, extended_for="0.3").document).url
        == BASE
    )


def test_extensions_are_deduplicated_and_required_ones_must_be_requested():
    card_settings = Cards(extensions=(Extension(uri=SECURE_PASSPORT, required=True),))
    declared = build_publisher(replace(SETTINGS, cards=card_settings)).list_extensions()
    assert [entry.uri for entry in declared] == [SECURE_PASSPORT, RESUME, ANSWER_ONLY]
    assert activate_extensions(declared, [f"urn:unknown , {SECURE_PASSPORT}"]) == [SECURE_PASSPORT]
    with pytest.raises(ExtensionSupportRequired, match="secure-passport"):
        activate_extensions(declared, [RESUME])


def test_etag_depends_on_the_content_and_matches_across_replicas():
    key, snapshot, clock = SigningKey(encode_jwk("ES256")), SETTINGS, Clock()
    cards = CardPublisher(lambda snapshot: Security(), key, clock)
    first = cards.get_agent_card(snapshot, AGENT)
    clock.advance(5)
    assert cards.get_agent_card(snapshot, AGENT) is first
    assert build_publisher(security=Security(), key=key).get_agent_card(AGENT).etag == first.etag
    assert (
        build_publisher(security=Security(), key=SigningKey(encode_jwk("EdDSA"))).get_agent_card(AGENT).etag
        != first.etag
    )
    assert cards.get_agent_card(snapshot, replace(AGENT, description="New")).etag != first.etag
    snapshot = replace(SETTINGS, cards=Cards())
    assert cards.get_agent_card(snapshot, AGENT).etag != first.etag
    assert cards.get_agent_card(snapshot, AGENT).modified_at == 5

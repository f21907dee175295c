import json
from functools import partial
from types import SimpleNamespace

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from twisted.internet.task import Clock

from bridge.config.snapshot import Bridge, Cards, Extension, Provider, Snapshot
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.caller import AgentRef
from bridge.protocol.security import ApiKeyScheme, BearerScheme, OAuth2Scheme, OpenIdScheme, Security
from bridge.server.publisher import CardPublisher, list_hub_interfaces

AGENT = AgentInfo(
    AgentRef("shop", "helper"),
    "Hjälpare 😀",
    "Line\u2028break",
    (Skill("find", "", ""),),
    limits=(("outboxMaxFiles", 15),),
)
EVERY_SCHEME = Security(
    (
        ApiKeyScheme(name="apiKey", description="A key"),
        BearerScheme(name="bearer", bearer_format="JWT"),
        OpenIdScheme(name="oidc", discovery_url="https://id.test/discovery", scopes=("a2a",)),
        OAuth2Scheme(
            name="oauth", metadata_url="https://id.test/metadata", token_url="https://id.test/token"
        ),
    ),
    mutual_tls=True,
)
EDGE_CASE_PARAMS = {
    "big": 2**53 + 1,
    "small": 1e-7,
    "whole": 2.0,
    "no": False,
    "none": None,
    "😀": 0,
    "\ufb33": [""],
}
SETTINGS = Snapshot(
    bridge=Bridge(
        external_url="https://a2a.test/", grpc_listen_address=":9443", provider=Provider(organization="Örg")
    ),
    cards=Cards(extensions=(Extension(uri="urn:test:x", required=True, params=EDGE_CASE_PARAMS),)),
)
PRIVATE_KEYS = {
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "ES512": ec.generate_private_key(ec.SECP521R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    "RS256": rsa.generate_private_key(65537, 2048),
}


def encode_pem(key, encryption=None):
    encryption = encryption or serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


def encode_jwk(algorithm, **members):
    key = jwt.get_algorithm_by_name(algorithm).to_jwk(PRIVATE_KEYS[algorithm], as_dict=True)
    return json.dumps(key | members).encode()


def build_publisher(settings=SETTINGS, security=EVERY_SCHEME, key=None, layout=list_hub_interfaces):
    """Return the methods of a `CardPublisher`, with `settings` as their snapshot."""
    cards = CardPublisher(lambda snapshot: security, key, Clock(), layout)
    names = ("get_agent_card", "get_root_card", "list_extensions")
    return SimpleNamespace(**{name: partial(getattr(cards, name), settings) for name in names})

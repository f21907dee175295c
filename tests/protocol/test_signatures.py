import copy
import json
import random
import subprocess

import jwt
import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace

from bridge.protocol.keys import InvalidKey, SigningKey, read_key_set
from bridge.protocol.signatures import BadSignature, verify_card
from tests.support import peers
from tests.support.card_samples import AGENT, PRIVATE_KEYS, SETTINGS, build_publisher, encode_jwk, encode_pem
from tests.support.tools import require_program

KEYS = [
    *(SigningKey(encode_pem(key)) for key in PRIVATE_KEYS.values()),
    *(SigningKey(encode_jwk(algorithm, kid="named")) for algorithm in PRIVATE_KEYS),
    SigningKey(encode_jwk("RS256", alg="PS256")),
]
KEY = KEYS[0]

# Each peer verifies the bridge's cards, then re-signs the last one.
PYTHON_0_3 = """
import json, sys, jwt
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
job = json.load(sys.stdin)
for card, key in job["cards"]:
    card = AgentCard.model_validate(card)
    create_signature_verifier(lambda kid, jku: jwt.PyJWK(key), [key["alg"]])(card)
card.signatures = None
card = create_agent_card_signer(job["pem"], job["header"])(card)
print(card.model_dump_json(exclude_none=True))
"""
JS = """
import { readFileSync } from "node:fs";
import { createPrivateKey, createPublicKey } from "node:crypto";
import { generateAgentCardSignature, verifyAgentCardSignature } from "@a2a-js/sdk";
const job = JSON.parse(readFileSync(0, "utf8"));
for (const [card, key] of job.cards)
  await verifyAgentCardSignature(async () => createPublicKey({ key, format: "jwk" }))(card);
const card = { ...job.cards.at(-1)[0], signatures: [] };
console.log(JSON.stringify(await generateAgentCardSignature(createPrivateKey(job.pem), job.header)(card)));
"""
HEADER = {"kid": KEY.id, "alg": "ES256", "typ": "JOSE"}


def build_signed_card(key=KEY, settings=SETTINGS):
    return json.loads(build_publisher(settings, key=key).get_agent_card(AGENT, extended_for="0.3").body)


def build_trusted_keys(key):
    return read_key_set(json.dumps(key.jwks).encode())


def cross_verify_with_peer(command, **options):
    job = {
        "cards": [(build_signed_card(key), key.jwks["keys"][0]) for key in KEYS],
        "pem": encode_pem(PRIVATE_KEYS["ES256"]).decode(),
        "header": HEADER,
    }
    result = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return verify_card(json.loads(result.stdout), build_trusted_keys(KEY))


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("key", KEYS, ids=lambda key: key.algorithm)
def test_python_sdk_and_our_client_verify_our_cards(key, pure):
    card = build_signed_card(key, replace(SETTINGS, cards=replace(SETTINGS.cards, pure_v1=pure)))
    assert verify_card(card, build_trusted_keys(key)).key_id == key.id
    key_set = jwt.PyJWKSet.from_dict(key.jwks)
    create_signature_verifier(lambda kid, jku: key_set[kid], [key.algorithm])(parse_agent_card(card))


def test_card_signed_by_the_python_sdk_is_verified():
    card = parse_agent_card(json.loads(build_publisher().get_agent_card(AGENT).body))
    create_agent_card_signer(encode_pem(PRIVATE_KEYS["ES256"]), HEADER)(card)
    for with_defaults in (False, True):
        served = MessageToDict(card, always_print_fields_with_no_presence=with_defaults)
        assert verify_card(served, build_trusted_keys(KEY)).card["name"] == AGENT.name


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_signatures_interoperate_with_the_python_0_3_sdk():
    verified = cross_verify_with_peer([peers.install_python_environment(*peers.PYTHON_0_3), "-c", PYTHON_0_3])
    assert verified.card["url"] == build_signed_card()["url"]
    assert verified.card["securitySchemes"]["apiKey"]["type"] == "apiKey"


@pytest.mark.timeout(600)
def test_signatures_interoperate_with_the_js_sdk():
    command = [require_program("node"), "--input-type=module", "-e", JS]
    verified = cross_verify_with_peer(command, cwd=peers.install_node_packages(*peers.JS_1))
    assert verified.card["supportedInterfaces"] == build_signed_card()["supportedInterfaces"]


def test_verified_card_omits_unsigned_fields():
    forged = build_signed_card() | {"url": "https://forged.test"}
    forged["securitySchemes"]["oauth"]["oauth2MetadataUrl"] = "https://forged.test"
    assert "forged" not in json.dumps(verify_card(forged, build_trusted_keys(KEY)).card)
    forged = build_signed_card()
    forged["supportedInterfaces"][0]["url"] = "https://forged.test"
    assert "forged" not in json.dumps(verify_card(forged, build_trusted_keys(KEY)).card)


@pytest.mark.slow
def test_random_card_mutations_are_rejected_or_omitted():
    def iter_members(value):
        for name in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, name
            if isinstance(value[name], dict | list):
                yield from iter_members(value[name])

    rng, original, trusted, rejected_count = random.Random(7), build_signed_card(), build_trusted_keys(KEY), 0
    for _ in range(300):
        card = copy.deepcopy(original)
        container, name = rng.choice(list(iter_members(card)))
        container[name] = rng.choice(["forged", ["forged"], {"forged": 1}, "\ud800forged", 10**400, None])
        try:
            assert "forged" not in json.dumps(verify_card(card, trusted).card)
        except BadSignature:
            rejected_count += 1
    assert rejected_count > 50


def test_unsigned_card_or_untrusted_key_is_rejected():
    with pytest.raises(BadSignature, match="not signed"):
        verify_card(build_publisher().get_root_card().document, build_trusted_keys(KEY))
    with pytest.raises(BadSignature, match="trusted key"):
        verify_card(build_signed_card(KEYS[5]), build_trusted_keys(KEYS[6]))  # the same kid


def test_the_key_set_is_public_and_the_id_is_the_rfc_7638_thumbprint():
    assert not any({"d", "p", "q"} & set(key.jwks["keys"][0]) for key in KEYS)
    rfc_8037 = {
        "kty": "OKP",
        "crv": "Ed25519",
        "d": "nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A",
        "x": "11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo",
    }
    assert SigningKey(json.dumps(rfc_8037).encode()).id == "kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"


@pytest.mark.parametrize(
    "content", [encode_pem(PRIVATE_KEYS["ES256"]), encode_jwk("ES256")], ids=["pem", "jwk"]
)
def test_key_file_with_bom_and_crlf_is_loaded(content):
    assert SigningKey(b"\xef\xbb\xbf \r\n" + content.replace(b"\n", b"\r\n") + b"\r\n").id == KEY.id


INVALID_KEYS = {
    "empty": b"",
    "binary": b"\xff\x00",
    "broken JSON": b"{",
    "public": json.dumps(KEY.jwks["keys"][0]).encode(),
    "shared secret": b'{"kty": "oct", "k": "c2VjcmV0"}',
    "encrypted": encode_pem(PRIVATE_KEYS["ES256"], serialization.BestAvailableEncryption(b"secret")),
    "short": encode_pem(rsa.generate_private_key(65537, 1024)),
}


@pytest.mark.parametrize("kind", INVALID_KEYS)
def test_invalid_signing_key_is_rejected(kind):
    with pytest.raises(InvalidKey, match="private key"):
        SigningKey(INVALID_KEYS[kind])


@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"keys": 1}', b'{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}']
)
def test_invalid_key_set_is_rejected(content):
    with pytest.raises(InvalidKey):
        read_key_set(content)

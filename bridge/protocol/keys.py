"""The key that signs cards and webhook deliveries, and the key sets that verify them."""

import hashlib
import json
from typing import Any

import jwt
import rfc8785
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from jwt.utils import base64url_encode

from bridge.protocol.model import JsonObject

MIN_RSA_BITS = 2048
_CURVE_ALGORITHMS = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_KEY_ERRORS = (ValueError, TypeError, KeyError, AttributeError, UnsupportedAlgorithm, jwt.PyJWTError)


class InvalidKey(ValueError):
    """The message is for the operator and contains no key material."""


class SigningKey:
    def __init__(self, content: bytes) -> None:
        """`content` is a private EC, Ed25519 or RSA key, as PEM or JWK."""
        try:
            text = content.decode("utf-8-sig").strip()
            jwk_fields = json.loads(text) if text.startswith("{") else {}
            key: Any = jwt.PyJWK(jwk_fields).key if jwk_fields else load_pem_private_key(text.encode(), None)
        except _KEY_ERRORS:
            raise InvalidKey("it is not an unencrypted private key in PEM or JWK form") from None
        self.algorithm = _select_algorithm(key, jwk_fields.get("alg"))
        self._key = jwt.Key.load(key, self.algorithm)
        public = self._key.Algorithm.to_jwk(key.public_key(), as_dict=True)
        public.pop("key_ops", None)
        thumbprint = base64url_encode(hashlib.sha256(rfc8785.dumps(public)).digest()).decode()  # RFC 7638
        self.id = str(jwk_fields.get("kid") or thumbprint)
        self.jwks: JsonObject = {"keys": [public | {"kid": self.id, "alg": self.algorithm, "use": "sig"}]}

    def sign(self, payload: bytes, **header: str) -> str:
        """Return a compact JWS of `payload`."""
        return jwt.api_jws.encode(payload, self._key, self.algorithm, {"kid": self.id, **header})


def read_key_set(content: bytes) -> list[jwt.PyJWK]:
    """Return the public signature keys in a JWKS or JWK. Symmetric keys prove no origin and are skipped."""
    try:
        document = json.loads(content)
        entries = document.get("keys", [document])
        usable = [
            {name: value for name, value in entry.items() if name != "d"}
            for entry in entries
            if entry.get("kty") != "oct" and entry.get("use", "sig") == "sig"
        ]
        return jwt.PyJWKSet(usable).keys
    except (*_KEY_ERRORS, RecursionError):
        raise InvalidKey("it is not a JSON Web Key Set that holds an EC, Ed25519 or RSA key") from None


def get_key_algorithms(key: jwt.PyJWK) -> tuple[str, ...]:
    """Return the signature algorithms of `key`. Only an RSA key has more than one."""
    return RSA_ALGORITHMS if key.key_type == "RSA" else (key.algorithm_name,)


def _select_algorithm(key: object, requested_algorithm: str | None) -> str:
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "EdDSA"
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVE_ALGORITHMS:
        return _CURVE_ALGORITHMS[key.curve.name]
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= MIN_RSA_BITS:
        return requested_algorithm or RSA_ALGORITHMS[0]
    raise InvalidKey(
        f"it must be a private key: EC (P-256, P-384, P-521), Ed25519, or RSA ({MIN_RSA_BITS}+ bits)"
    )

"""A certificate authority whose key exists only in this process's memory.

The callers' HTTP listener trusts it beside `bridge.tls.client_ca`, so that the playground can call it.
"""

from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY_NAME = "scion-a2a-bridge playground"
# The keys end with the process, so the certificates need no expiry.
_NOT_BEFORE, _NOT_AFTER = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class KeyPair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


@cache
def get_authority() -> KeyPair:
    return _create_key_pair(_AUTHORITY_NAME, None)


def issue_certificate(common_name: str) -> KeyPair:
    return _create_key_pair(common_name, get_authority().key)


def _create_key_pair(common_name: str, issuer_key: ec.EllipticCurvePrivateKey | None) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    issuer, subject = (
        x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, name)]) for name in (_AUTHORITY_NAME, common_name)
    )
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), _NOT_BEFORE, _NOT_AFTER
    ).add_extension(x509.BasicConstraints(issuer_key is None, None), critical=True)
    return KeyPair(builder.sign(issuer_key or key, hashes.SHA256()), key)

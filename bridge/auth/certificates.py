"""Derives a `Caller` from a verified client certificate."""

from functools import lru_cache

from cryptography import x509

from bridge.auth.names import sanitize_name
from bridge.protocol.caller import Caller
from bridge.protocol.errors import Unauthenticated

_MAX_CACHED_CERTIFICATES = 1024


def authenticate_certificate(pem: bytes, now: float) -> Caller:
    caller, expires_at = _parse_certificate(pem)
    # The certificate can expire while its connection is still open.
    if now > expires_at:
        raise Unauthenticated("The client certificate has expired")
    return caller


@lru_cache(_MAX_CACHED_CERTIFICATES)
def _parse_certificate(pem: bytes) -> tuple[Caller, float]:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        subject = certificate.subject.rfc4514_string()
        common_names = [
            name.value for name in certificate.subject.get_attributes_for_oid(x509.OID_COMMON_NAME)
        ]
        alternative_names = [
            name.value
            for extension in certificate.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
        ]
    except ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType:
        raise Unauthenticated("The client certificate cannot be read") from None
    name = sanitize_name(next(iter(common_names + alternative_names), subject))
    if not (name and subject.isprintable()):
        raise Unauthenticated("The client certificate names no caller")
    # Without a CN, as in workload certificates, many callers share a subject.
    identity = subject if common_names else f"{subject} {name}"
    return Caller(f"mtls:{identity}", name), certificate.not_valid_after_utc.timestamp()

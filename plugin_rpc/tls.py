"""TLS for the plugin port. It terminates here, not in grpcio, so that both protocols share one policy."""

import base64
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL, crypto
from twisted.internet.interfaces import IProtocolFactory
from twisted.internet.ssl import Certificate, CertificateOptions, trustRootFromCertificates
from twisted.protocols.tls import TLSMemoryBIOFactory

from plugin_rpc.errors import PortError
from plugin_rpc.settings import PortSettings

AUTO_CERTIFICATE_LIFETIME = timedelta(days=30 * 365)  # the private key exists only in this process's memory


def wrap_with_tls_files(reactor: Any, settings: PortSettings, inner: IProtocolFactory) -> TLSMemoryBIOFactory:
    if not (settings.tls_cert_file and settings.tls_key_file):
        raise PortError("TLS on the plugin port needs both a certificate file and a key file")
    chain = _load_pem_file("certificate", settings.tls_cert_file, x509.load_pem_x509_certificates)
    key = _load_pem_file(
        "key", settings.tls_key_file, lambda pem: serialization.load_pem_private_key(pem, None)
    )
    if key.public_key() != chain[0].public_key():
        raise PortError(f"the key {settings.tls_key_file} is not that of {settings.tls_cert_file}")
    authorities = []
    if settings.tls_client_ca_file:
        authorities = _load_pem_file(
            "client CA", settings.tls_client_ca_file, x509.load_pem_x509_certificates
        )
    return _wrap_factory(reactor, inner, key, chain, authorities)


def wrap_with_auto_mtls(
    reactor: Any, host_pem: str, inner: IProtocolFactory
) -> tuple[TLSMemoryBIOFactory, str]:
    """go-plugin's AutoMTLS: trust only `host_pem`. Also returns the certificate for the handshake line."""
    try:
        host = x509.load_pem_x509_certificates(host_pem.encode())
    except ValueError:
        raise PortError("PLUGIN_CLIENT_CERT is not a PEM certificate") from None
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(
            name,
            name,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(minutes=1),
            now + AUTO_CERTIFICATE_LIFETIME,
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    encoded_certificate = (
        base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode().rstrip("=")
    )
    return _wrap_factory(reactor, inner, key, [certificate], host), encoded_certificate


def _load_pem_file[T](description: str, path: str | Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(Path(path).read_bytes())
    except OSError as error:
        raise PortError(f"cannot read the plugin port's TLS {description} {path}: {error.strerror}") from None
    except ValueError, TypeError:
        raise PortError(f"the plugin port's TLS {description} {path} is not unencrypted PEM") from None


def _wrap_factory(
    reactor: Any,
    inner: IProtocolFactory,
    key: Any,
    chain: list[x509.Certificate],
    authorities: list[x509.Certificate],
) -> TLSMemoryBIOFactory:
    leaf, *intermediates = map(crypto.X509.from_cryptography, chain)
    trusted = [Certificate(crypto.X509.from_cryptography(authority)) for authority in authorities]
    options = CertificateOptions(
        privateKey=crypto.PKey.from_cryptography_key(key),
        certificate=leaf,
        extraCertChain=intermediates,
        trustRoot=trustRootFromCertificates(trusted) if trusted else None,
        acceptableProtocols=[b"h2"],  # grpc-go requires ALPN; go-plugin's net/rpc does not use it
    )
    try:
        options.getContext()
    except SSL.Error as error:
        raise PortError(f"OpenSSL rejects the plugin port's certificate: {error}") from None
    return TLSMemoryBIOFactory(options, False, inner, reactor)

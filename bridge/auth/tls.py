"""The server certificate for Twisted and gRPC, reloaded whenever its files change."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from OpenSSL import SSL, crypto
from twisted.internet.interfaces import IOpenSSLServerConnectionCreator
from txaio.tx import make_logger
from zope.interface import implementer
lazy import grpc

from bridge.auth import process_ca
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Tls

log = make_logger()

_PEM = serialization.Encoding.PEM
_TLS_1_2_CIPHERS = b"ECDHE+AESGCM:ECDHE+CHACHA20"
_HTTP_1_1 = b"http/1.1"


class _TlsMaterial(NamedTuple):
    context: SSL.Context
    chain: bytes
    key: bytes
    client_ca: bytes


@implementer(IOpenSSLServerConnectionCreator)
class ServerTls:
    """Pass it to `TLSMemoryBIOFactory` or `listenSSL`. Raises ConfigError for files that cannot be used."""

    def __init__(self, settings: Tls, section: str = "bridge.tls") -> None:
        self._settings = settings
        self._section = section
        self._file_signature = self._read_file_signature()
        self._material = self._load_material()

    def serverConnectionForTLS(self, tlsProtocol: Any) -> SSL.Connection:
        return SSL.Connection(self._get_current_material().context)

    def build_grpc_credentials(self) -> grpc.ServerCredentials:
        served = self._material

        def build_configuration() -> grpc.ServerCertificateConfiguration:
            pairs = [(served.key, served.chain)]
            return grpc.ssl_server_certificate_configuration(pairs, served.client_ca or None)

        def fetch_renewed_configuration() -> Any:
            nonlocal served
            previous, served = served, self._get_current_material()
            return None if served is previous else build_configuration()

        return grpc.dynamic_ssl_server_credentials(
            build_configuration(), fetch_renewed_configuration, bool(served.client_ca)
        )

    def _get_current_material(self) -> _TlsMaterial:
        signature = self._read_file_signature()
        if signature != self._file_signature:
            self._file_signature = signature
            try:
                self._material = self._load_material()
            except ConfigError as error:
                # A renewal writes two files, so the certificate and key can be mismatched temporarily.
                log.warn("Keeping the previous certificate. {problem}", problem=str(error))
            else:
                log.info("Loaded a new certificate for {section}", section=self._section)
        return self._material

    def _read_file_signature(self) -> object:
        paths = (self._settings.cert, self._settings.key, self._settings.client_ca)
        try:
            return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, filter(None, paths))]
        except OSError:
            return None

    def _load_material(self) -> _TlsMaterial:
        chain = self._load_certificates("cert")
        authorities = self._load_certificates("client_ca") if self._settings.client_ca else []
        try:
            key = serialization.load_pem_private_key(self._read_file("key"), password=None)
        except ValueError, TypeError, UnsupportedAlgorithm:
            raise self._build_error("key", "must hold a PEM private key with no password") from None
        if key.public_key() != chain[0].public_key():
            raise self._build_error(
                "key", f"is not the key of the first certificate in {self._settings.cert}"
            )
        try:
            context = _create_context(chain, key, authorities)
        except (SSL.Error, TypeError) as error:
            raise self._build_error("cert", f"was refused by OpenSSL: {error}") from None
        key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return _TlsMaterial(context, _encode_pem(chain), key_pem, _encode_pem(authorities))

    def _load_certificates(self, field: str) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(self._read_file(field))
        except ValueError:
            raise self._build_error(field, "must hold one or more PEM certificates") from None

    def _read_file(self, field: str) -> bytes:
        try:
            return Path(getattr(self._settings, field)).read_bytes()
        except OSError as error:
            raise self._build_error(field, f"cannot be read: {error.strerror}") from None

    def _build_error(self, field: str, reason: str) -> ConfigError:
        return ConfigError(f"{self._section}.{field}", f"{getattr(self._settings, field)} {reason}")


def get_peer_certificate(transport: Any) -> bytes:
    """The verified client certificate of a Twisted transport, for `Credentials.certificate`."""
    certificate = transport.getPeerCertificate() if hasattr(transport, "getPeerCertificate") else None
    return crypto.dump_certificate(crypto.FILETYPE_PEM, certificate) if certificate else b""


def _create_context(
    chain: list[x509.Certificate], key: Any, authorities: list[x509.Certificate]
) -> SSL.Context:
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_cipher_list(_TLS_1_2_CIPHERS)
    context.set_options(SSL.OP_NO_COMPRESSION | SSL.OP_NO_RENEGOTIATION)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    # Without an id, OpenSSL fails every resumed handshake that has a client certificate.
    context.set_session_id(b"scion-a2a-bridge")
    context.set_alpn_select_callback(
        lambda _, offered: _HTTP_1_1 if _HTTP_1_1 in offered else SSL.NO_OVERLAPPING_PROTOCOLS
    )
    context.use_certificate(chain[0])
    for intermediate in chain[1:]:
        context.add_extra_chain_cert(intermediate)
    context.use_privatekey(key)
    store = context.get_cert_store()
    if authorities and store is not None:
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
        # Allow an intermediate CA as the trust anchor, as gRPC does.
        store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
        for authority in authorities:
            store.add_cert(crypto.X509.from_cryptography(authority))
            context.add_client_ca(authority)
        store.add_cert(crypto.X509.from_cryptography(process_ca.get_authority().certificate))
    return context


def _encode_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)

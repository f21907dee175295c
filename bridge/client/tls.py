"""The trusted CAs and the client certificate, shared by HTTP and gRPC."""

import os
import ssl
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from OpenSSL import crypto
from twisted.internet.ssl import Certificate, optionsForClientTLS, trustRootFromCertificates

from bridge.client.errors import BadInput
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions

_PEM = serialization.Encoding.PEM


class ClientTls:
    def __init__(self, options: ClientOptions) -> None:
        self._options = options

    @cached_property
    def roots(self) -> list[bytes]:
        """CA certificates as PEM. Unlike pyOpenSSL and gRPC, `ssl` finds the system CAs on every platform."""
        if self._options.client_tls_ca:
            return [certificate.public_bytes(_PEM) for certificate in self._load_pem("client_tls_ca")]
        system = ssl.create_default_context().get_ca_certs(binary_form=True)
        return [ssl.DER_cert_to_PEM_cert(certificate).encode() for certificate in system]

    @cached_property
    def identity(self) -> tuple[bytes, list[bytes]]:
        """The private key and chain as PEM. Without `client_tls_key`, the key is in `client_tls_cert`."""
        chain = self._load_pem("client_tls_cert")
        field = "client_tls_key" if self._options.client_tls_key else "client_tls_cert"
        key = self._load_pem(
            field, lambda pem: serialization.load_pem_private_key(pem, None), "an unencrypted key"
        )
        if key.public_key() != chain[0].public_key():
            raise BadInput(f"{OPTIONS_BY_FIELD[field]} does not hold the key of the client certificate")
        pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return pem, [certificate.public_bytes(_PEM) for certificate in chain]

    def build_connection_creator(self, host: str, use_certificate: bool) -> Any:
        extra: dict[str, Any] = {}
        if use_certificate:
            key, chain = self.identity
            leaf, *issuers = (Certificate.loadPEM(certificate).original for certificate in chain)
            private_key = crypto.load_privatekey(crypto.FILETYPE_PEM, key)
            extra = {"privateKey": private_key, "certificate": leaf, "extraCertChain": issuers}
        return optionsForClientTLS(host, self._trust_root, extraCertificateOptions=extra)

    @cached_property
    def _trust_root(self) -> Any:
        return trustRootFromCertificates(map(Certificate.loadPEM, self.roots)) if self.roots else None

    def _load_pem(
        self, field: str, parse: Any = x509.load_pem_x509_certificates, description: str = "a certificate"
    ) -> Any:
        path = Path(os.path.expanduser(getattr(self._options, field)))
        try:
            return parse(path.read_text("utf-8-sig").encode())
        except OSError as error:
            raise BadInput(f"{OPTIONS_BY_FIELD[field]}: cannot read {path}: {error.strerror}") from None
        except ValueError, TypeError:
            raise BadInput(
                f"{OPTIONS_BY_FIELD[field]}: {path} does not hold {description} in PEM form"
            ) from None

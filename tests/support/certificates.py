"""A temporary certificate authority for tests."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
LOOPBACK = [x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))]


class CertificateFiles(NamedTuple):
    """Paths of PEM files."""

    cert: str
    key: str


class CertificateAuthority:
    def __init__(self, directory, name="ca"):
        self._directory = Path(directory)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        extensions = [(x509.BasicConstraints(True, None), True), (usage, True)]
        self.cert = self._write_file(
            f"{name}.pem", self._sign_certificate(self._name, self._key, extensions, days=2)
        )

    def issue_certificate(self, name="localhost", *, subject=None, alternative_names=LOOPBACK, days=1):
        """Issue a loopback server or client certificate. Reusing `name` overwrites its files."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject_name = x509.Name.from_rfc4514_string(f"CN={name}" if subject is None else subject)
        extensions = [(x509.SubjectAlternativeName(alternative_names), not subject_name)]
        key_pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return CertificateFiles(
            self._write_file(f"{name}.pem", self._sign_certificate(subject_name, key, extensions, days)),
            self._write_file(f"{name}.key", key_pem),
        )

    def create_client_context(self, pair=None):
        """Return a context that trusts this authority and uses `pair` as the client certificate."""
        context = ssl.create_default_context(cafile=self.cert)
        if pair:
            context.load_cert_chain(*pair)
        return context

    def _sign_certificate(self, subject, key, extensions, days):
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder(self._name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=7))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension, critical in extensions:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)

    def _write_file(self, name, content):
        path = self._directory / name
        path.write_bytes(content)
        return str(path)

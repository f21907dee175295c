from pathlib import Path

import pytest
from cryptography import x509

from bridge.auth.tls import ServerTls
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Tls
from tests.support.auth import MUTUAL_TLS, build_credentials, build_snapshot, get_auth_result, start_coroutine
from tests.support.certificates import CertificateAuthority


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


def read_pem(pair):
    return Path(pair.cert).read_bytes()


def test_certificate_alone_authenticates_until_expiry(auth, authority, clock):
    snapshot, certificate = (
        build_snapshot(sections=MUTUAL_TLS),
        read_pem(authority.issue_certificate("billing")),
    )
    [caller] = start_coroutine(auth.authenticate(snapshot, build_credentials(certificate=certificate)))
    assert (caller.id, caller.name) == ("mtls:CN=billing", "billing")
    assert get_auth_result(auth, snapshot) == 401
    clock.advance(2 * 86400)
    assert get_auth_result(auth, snapshot, certificate=certificate) == 401


def test_mutual_tls_requires_certificate_and_configured_credential(auth, authority):
    snapshot, certificate = (
        build_snapshot(api_key="k", sections=MUTUAL_TLS),
        read_pem(authority.issue_certificate("billing")),
    )
    assert get_auth_result(auth, snapshot, key="k", certificate=certificate) == "api-key"
    assert get_auth_result(auth, snapshot, certificate=certificate) == 401
    assert get_auth_result(auth, snapshot, key="k") == 401
    assert (
        get_auth_result(auth, build_snapshot(scheme="apiKey", sections=MUTUAL_TLS), certificate=certificate)
        == 401
    )


def test_distinct_subjects_have_distinct_caller_ids(auth, authority):
    identities = [
        ("CN=a,O=one", "a"),
        ("CN=a,O=two", "a"),
        ("O=one", "a"),
        ("O=one", "b"),
        ("", "a"),
        ("", "b"),
    ]
    callers = set()
    for subject, workload in identities:
        names = [x509.UniformResourceIdentifier(f"spiffe://example.com/{workload}")]
        certificate = read_pem(
            authority.issue_certificate("client", subject=subject, alternative_names=names)
        )
        callers.add(get_auth_result(auth, build_snapshot(sections=MUTUAL_TLS), certificate=certificate))
    assert len(callers - {401}) == len(identities)


def test_invalid_tls_file_error_names_the_setting(authority):
    pair, other = authority.issue_certificate(), authority.issue_certificate("other")
    for tls, error in [
        (Tls("absent.pem", pair.key), "tls.cert: absent.pem cannot be read"),
        (Tls(pair.key, pair.key), "tls.cert: .* PEM certificates"),
        (Tls(pair.cert, pair.cert), "tls.key: .* private key"),
        (Tls(pair.cert, other.key), "tls.key: .* not the key of"),
        (Tls(*pair, pair.key), "tls.client_ca: .* PEM certificates"),
    ]:
        with pytest.raises(ConfigError, match=error):
            ServerTls(tls)


def test_pem_files_with_bom_and_crlf_load(authority):
    pair = authority.issue_certificate()
    for path in map(Path, (*pair, authority.cert)):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert ServerTls(Tls(*pair, authority.cert)).serverConnectionForTLS(None).get_certificate()

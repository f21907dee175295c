"""HTTP_PROXY, HTTPS_PROXY and NO_PROXY as people write them. No connection is opened."""

import base64
import random

import pytest

from bridge.http.origin import Origin
from bridge.http.proxies import ProxyError, is_proxy_bypassed, select_proxy

AGENT = Origin.from_url("https://agent.test")


@pytest.mark.parametrize(
    ("no_proxy", "bypassed_host", "proxied_host"),
    [
        ("", "localhost", "localhost.corp.test"),
        ("", "127.0.0.1:8080", "127.0.0.2"),
        ("", "[::1]", "app.localhost"),
        ("corp.test", "corp.test", "notcorp.test"),
        ("corp.test", "a.b.corp.test", "corp.test.other.test"),
        (".corp.test", "corp.test", "notcorp.test"),
        ("*.corp.test", "a.corp.test", "notcorp.test"),
        ("CORP.test.", "A.Corp.Test.", "other.test"),
        ('"a.test, b.test;c.test  d.test,"', "c.test", "e.test"),
        (",.,", "localhost", "agent.test."),
        ("corp.test:8443", "a.corp.test:8443", "a.corp.test"),
        ("corp.test:443", "corp.test", "corp.test:8443"),
        ("https://corp.test/", "corp.test", "other.test"),
        ("10.1.2.3", "10.1.2.3", "110.1.2.3"),
        ("2.3", "localhost", "10.1.2.3"),
        ("10.1.2.3:8443", "10.1.2.3:8443", "10.1.2.3"),
        ("10.0.0.1/8", "10.200.0.1", "11.0.0.1"),
        ("192.168.*", "192.168.4.5", "192.169.4.5"),
        ("fd00:0::1", "[fd00::1]", "[fd00::2]"),
        ("[fd00::1]:8443", "[fd00::1]:8443", "[fd00::1]"),
        ("fd00::/8", "[fd12::1]", "10.0.0.1"),
    ],
)
@pytest.mark.parametrize("name", ["no_proxy", "NO_PROXY"])
def test_no_proxy_forms(monkeypatch, name, no_proxy, bypassed_host, proxied_host):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv(name, no_proxy)
    assert select_proxy(Origin.from_url(f"https://{bypassed_host}")) is None
    assert select_proxy(Origin.from_url(f"https://{proxied_host}")).origin == ("http", "proxy.test", 3128)


def test_asterisk_bypasses_every_host(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    assert all(is_proxy_bypassed(AGENT._replace(host=host)) for host in ("a.test", "10.0.0.1", "fd00::1"))


def test_variable_is_selected_by_scheme_and_lower_case_takes_precedence(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://plain.test")
    assert select_proxy(AGENT) is None
    monkeypatch.setenv("HTTPS_PROXY", " HTTPS://upper.test/ ")
    monkeypatch.setenv("https_proxy", "")
    assert select_proxy(AGENT).origin == ("https", "upper.test", 443)
    monkeypatch.setenv("https_proxy", "http://[fd00::1]:3128")
    assert select_proxy(AGENT).origin == ("http", "fd00::1", 3128)
    assert select_proxy(AGENT._replace(scheme="http")).origin == ("http", "plain.test", 80)


@pytest.mark.parametrize(
    ("userinfo", "expected"),
    [("CORP%5Cann:p%40ss", "CORP\\ann:p@ss"), ("ann:p@s/s#:é", "ann:p@s/s#:é"), ("token", "token:")],
)
def test_proxy_credentials_are_decoded_and_never_printed(monkeypatch, userinfo, expected):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{userinfo}@proxy.test:3128")
    proxy = select_proxy(AGENT)
    assert proxy.authorization == "Basic " + base64.b64encode(expected.encode()).decode()
    assert f"{proxy}" == "the proxy proxy.test:3128"


@pytest.mark.parametrize("url", ["socks5://a:secret@proxy.test", "http://a:secret@", "http://a:secret"])
def test_invalid_proxy_is_an_error_that_names_the_variable(monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(ProxyError, match="HTTPS_PROXY must be") as error:
        select_proxy(AGENT)
    assert "secret" not in str(error.value)
    assert select_proxy(AGENT._replace(host="localhost")) is None


def test_unrelated_no_proxy_text_never_matches_or_raises(monkeypatch):
    generator = random.Random(1)
    for _ in range(500):
        monkeypatch.setenv("NO_PROXY", "".join(generator.choices("xy9.:/[],; -é", k=12)))
        assert not any(is_proxy_bypassed(AGENT._replace(host=host)) for host in ("agent.test", "10.0.0.1"))

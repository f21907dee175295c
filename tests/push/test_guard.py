"""These tests use a fake clock and a fake resolver, so they connect to no address."""

import random
import socket
import threading
from contextlib import suppress
from functools import partial

import pytest
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import Clock

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Push, Snapshot
from bridge.protocol.errors import InvalidParams
from bridge.push.guard import LOOKUP_TIMEOUT, AddressGuard
from bridge.push.resolver import MAX_LOOKUPS, SystemResolver
from tests.support.core import get_result
from tests.support.reactor import call_in_reactor, reactor
from tests.support.waiting import wait_until

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.0.1 172.16.0.1 192.0.0.9
    192.0.2.1 192.88.99.1 192.168.0.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 ::ffff:a00:1 ::ffff:0:a00:1 64:ff9b::7f00:1 64:ff9b::e000:1
    64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fd00::1 fe80::1 fec0::1 ff02::1 ff0e::1
""".split()  # noqa: SIM905
PUBLIC = ["11.0.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]


def check_url(url, resolves_to=(), allow=()):
    async def resolve_host(host):
        return list(resolves_to)

    clock = Clock()
    guard = AddressGuard(clock, LiveConfig(Snapshot(push=Push(allow_networks=allow))), resolve_host)
    return get_result(clock, guard.check_url(url))


def build_literal_url(address):
    return f"http://[{address}]/" if ":" in address else f"http://{address}/"


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_non_public_address_is_rejected_as_a_literal_and_as_a_dns_result(address):
    for url in (build_literal_url(address), "https://hook.test/"):
        with pytest.raises(InvalidParams, match=r"push\.allow_networks"):
            check_url(url, [address])


@pytest.mark.parametrize("address", PUBLIC)
def test_a_public_address_is_accepted(address):
    assert check_url(build_literal_url(address)) is None
    assert check_url("HTTPS://Bücher.test:8443/å?b#c", [address]) is None


def test_allow_networks_matches_ipv4_ipv6_and_mapped_addresses():
    for address in ("10.1.2.3", "::ffff:10.1.2.3", "fd00::5"):
        assert check_url(build_literal_url(address), allow=("10.1.0.0/16", "fd00::/64")) is None
    with pytest.raises(InvalidParams):
        check_url("http://10.2.0.1/", allow=("10.1.0.0/16",))


def test_unknown_and_private_hosts_raise_the_same_error():
    messages = set()
    for addresses in ([], ["10.0.0.1"]):
        with pytest.raises(InvalidParams) as error:
            check_url("http://inside.test/", addresses)
        messages.add(error.value.message)
    assert len(messages) == 1


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hook.test",
        "ftp://hook.test/",
        "http://",
        "http://hook.test:99999/",
        "http://hook.test/\r\nX: y",
        "http://[::1/",
        "http://user:secret@hook.test/",
        "http://hook.test/" + "a" * 9000,
    ],
    ids=range(9),
)
def test_invalid_url_is_rejected_and_omitted_from_the_error(url):
    with pytest.raises(InvalidParams) as error:
        check_url(url, PUBLIC)
    assert "hook.test" not in error.value.message


def test_no_url_crashes_the_check_or_reaches_a_private_host():
    fragments = [
        *"[]:/@#?%\\.-_ü\u3002",
        "::1",
        "127.0.0.1",
        "hook.test",
        "%2f",
        "%zz",
        "80",
        "xn--",
        "a" * 64,
        "\ud800",
    ]
    rng = random.Random(3)
    for _ in range(3000):
        url = "http://" + "".join(rng.choices(fragments, k=rng.randint(1, 5)))
        with pytest.raises(InvalidParams):
            check_url(url, ["127.0.0.1"])
        with suppress(InvalidParams):
            check_url(url, PUBLIC)


def test_lookup_timeout_rejects_the_url():
    clock, failures = Clock(), []
    guard = AddressGuard(clock, LiveConfig(Snapshot()), lambda host: Deferred())
    Deferred.fromCoroutine(guard.check_url("http://slow.test/")).addErrback(failures.append)
    clock.advance(LOOKUP_TIMEOUT)
    assert failures[0].check(InvalidParams)


def test_a_host_whose_lookup_hangs_takes_one_thread_and_delays_no_other():
    resolved_hosts, release, results = [], threading.Event(), []

    def getaddrinfo(host, port, type):
        resolved_hosts.append(host)
        if host == "slow.test":
            release.wait()
            raise socket.gaierror
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", 0))]

    resolver = SystemResolver(reactor, getaddrinfo)
    call_in_reactor(lambda: [resolver("slow.test").addCallback(results.append) for _ in range(100)])
    assert call_in_reactor(resolver, "quick.test") == ["127.0.0.1"]
    release.set()
    wait_until(lambda: results == [[]] * 100)
    assert sorted(resolved_hosts) == ["quick.test", "slow.test"]


def test_cancelled_queued_lookups_are_skipped():
    resolved_hosts, release = [], threading.Event()

    def getaddrinfo(host, port, type):
        resolved_hosts.append(host)
        release.wait()
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", 0))]

    def start_and_cancel_lookups():
        blocked_lookups = [resolver(f"held-{number}.test") for number in range(MAX_LOOKUPS)]
        for number in range(2000):
            resolver(f"left-{number}.test").addErrback(lambda failure: None).cancel()
        release.set()
        return gatherResults([*blocked_lookups, resolver("wanted.test")])

    resolver = SystemResolver(reactor, getaddrinfo)
    assert call_in_reactor(start_and_cancel_lookups) == [["127.0.0.1"]] * (MAX_LOOKUPS + 1)
    assert len(resolved_hosts) == MAX_LOOKUPS + 1


def test_blocked_registration_lookups_do_not_delay_delivery(monkeypatch):
    release = threading.Event()

    def getaddrinfo(host, port, type):
        if host != "quick.test":
            release.wait()
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", 0))]

    async def resolve_during_blocked_registrations():
        for number in range(MAX_LOOKUPS):
            Deferred.fromCoroutine(guard.check_url(f"http://slow-{number}.test/")).addErrback(
                lambda failure: None
            )
        return await guard.resolve_host("quick.test")

    monkeypatch.setattr("bridge.push.guard.SystemResolver", partial(SystemResolver, getaddrinfo=getaddrinfo))
    guard = AddressGuard(reactor, LiveConfig(Snapshot(push=Push(allow_networks=("127.0.0.0/8",)))))
    try:
        assert [str(address) for address in call_in_reactor(resolve_during_blocked_registrations)] == [
            "127.0.0.1"
        ]
    finally:
        release.set()

"""The cache behind the OIDC proxy, which unauthenticated callers can reach."""

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from bridge.http.client_request import TransportError
from bridge.server.hub_routes import FAILURE_TTL, DocumentCache
from tests.support.reactor import call_in_reactor


@pytest.mark.parametrize("failed_reply", [TransportError("HTTP 404", sent=True), b"<html>", b"[]"])
def test_a_failed_fetch_is_not_repeated_for_each_request(failed_reply):
    clock, replies = Clock(), [failed_reply, b"{}"]

    async def fetch_document(path):
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    def get_status():
        return call_in_reactor(lambda: Deferred.fromCoroutine(cache.get_document("/keys"))).status

    cache = DocumentCache(clock, fetch_document)
    assert [get_status(), get_status()] == [500 if isinstance(failed_reply, bytes) else 502] * 2
    clock.advance(FAILURE_TTL)
    assert [get_status(), get_status()] == [200, 200]

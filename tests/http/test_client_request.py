"""The encoding of an outgoing request."""

import sys

from bridge.http.client_request import BufferedRequest


def test_credential_is_not_retained_after_its_request():
    authorization = " ".join(["Bearer", "token"])
    reference_count = sys.getrefcount(authorization)
    request = BufferedRequest("GET", "/x", {"Authorization": authorization}, None, 1, 1000)
    assert request.encoded == b"GET /x HTTP/1.1\r\nAuthorization: Bearer token\r\n\r\n"
    request.finish()
    assert sys.getrefcount(authorization) == reference_count

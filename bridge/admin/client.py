"""A blocking client of the admin API, for the commands."""

import getpass
import os
import ssl
from collections.abc import Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import msgspec
lazy from cryptography import x509

from bridge.admin.errors import AdminError
from bridge.admin.token_file import OPERATOR_HEADER, AdminEndpoint

CONNECT_TIMEOUT = 10
# Erasing a caller's tasks can take minutes.
RESPONSE_TIMEOUT = 3600


class _ErrorResponse(msgspec.Struct):
    error: str


class AdminClient:
    """Connects directly, so that no proxy receives the token. Each method raises `AdminError`."""

    def __init__(self, endpoint: AdminEndpoint, response_timeout: float = RESPONSE_TIMEOUT) -> None:
        self._response_timeout = response_timeout
        self._endpoint = endpoint

    def get[T](self, path: str, result_type: type[T], **query: object) -> T:
        return self._send_request("GET", f"{path}?{urlencode(_omit_unset(query))}", None, result_type)

    def post[T](self, path: str, result_type: type[T], **fields: object) -> T:
        return self._send_request("POST", path, msgspec.json.encode(_omit_unset(fields)), result_type)

    def _send_request[T](self, method: str, target: str, body: bytes | None, result_type: type[T]) -> T:
        headers = {
            "Authorization": f"Bearer {self._endpoint.token}",
            "Content-Type": "application/json",
            OPERATOR_HEADER: _get_user_name().encode(errors="replace"),
        }
        try:
            with closing(self._connect()) as connection:
                connection.request(method, target, body, headers)  # type: ignore[arg-type]
                response = connection.getresponse()
                content = response.read()
            if response.status == HTTPStatus.OK:
                return msgspec.json.decode(content, type=result_type)
            raise AdminError(msgspec.json.decode(content, type=_ErrorResponse).error)
        except (OSError, HTTPException, ValueError) as error:
            raise AdminError(f"The request to the bridge at {self._endpoint.url} failed: {error}") from None

    def _connect(self) -> HTTPConnection:
        address, certificate_path = urlsplit(self._endpoint.url).netloc, self._endpoint.certificate_path
        if not certificate_path:
            connection = HTTPConnection(address, timeout=CONNECT_TIMEOUT)
            connection.connect()
        else:
            # The certificate need not name the local address, so it is compared with the file instead.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            expected = x509.load_pem_x509_certificates(Path(certificate_path).read_bytes())[0]
            connection = HTTPSConnection(address, timeout=CONNECT_TIMEOUT, context=context)
            connection.connect()
            if x509.load_der_x509_certificate(connection.sock.getpeercert(True) or b"") != expected:
                connection.close()
                raise AdminError(
                    f"The certificate of {self._endpoint.url} is not the one in {certificate_path}"
                )
        connection.sock.settimeout(self._response_timeout)
        return connection


def _omit_unset(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _get_user_name() -> str:
    with suppress(OSError):
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"

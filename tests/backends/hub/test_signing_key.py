import base64
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.cloud import secretmanager
from google.cloud.secretmanager_v1.services.secret_manager_service.transports import (
    SecretManagerServiceGrpcTransport,
)

from bridge.backends.hub.signing_key import load_signing_key
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Hub

KEY = bytes(range(224, 256))
ENCODED_KEY = base64.b64encode(KEY)
SECRET = "projects/p/secrets/hub-key"


@pytest.mark.parametrize(
    "file_content",
    [
        ENCODED_KEY,
        b"\xef\xbb\xbf" + ENCODED_KEY + b"\r\n",
        b" \t" + ENCODED_KEY[:20] + b"\n" + ENCODED_KEY[20:] + b"\n\n",
        ENCODED_KEY[:-1],
    ],
)
def test_key_file_accepts_bom_whitespace_and_missing_padding(tmp_path, file_content):
    (tmp_path / "key").write_bytes(file_content)
    assert load_signing_key(Hub(signing_key=str(tmp_path / "key"))) == KEY


@pytest.mark.parametrize("file_content", [b"", b"hunter2 is not base64!", KEY])
def test_invalid_key_error_names_the_setting_but_omits_the_value(tmp_path, file_content):
    (tmp_path / "key").write_bytes(file_content)
    with pytest.raises(ConfigError, match=r"^hub\.signing_key: .*base64") as error_info:
        load_signing_key(Hub(signing_key=str(tmp_path / "key")))
    assert "hunter2" not in str(error_info.value)


def test_missing_file_raises_and_unset_key_returns_none(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_signing_key(Hub(signing_key=str(tmp_path / "absent")))
    with pytest.raises(ConfigError, match="No such file"):
        load_signing_key(Hub(signing_key="~no-such-user/key"))
    assert load_signing_key(Hub()) is None


@pytest.fixture
def secret_manager(monkeypatch):
    """Connect Google's client to a local fake server, so that it does not look up credentials."""

    def access_secret_version(request, context):
        if request.name != f"{SECRET}/versions/latest":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such secret")
        return secretmanager.AccessSecretVersionResponse(payload={"data": ENCODED_KEY + b"\n"})

    method = grpc.unary_unary_rpc_method_handler(
        access_secret_version,
        secretmanager.AccessSecretVersionRequest.deserialize,
        secretmanager.AccessSecretVersionResponse.serialize,
    )
    service = "google.cloud.secretmanager.v1.SecretManagerService"
    handler = grpc.method_handlers_generic_handler(service, {"AccessSecretVersion": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    client = secretmanager.SecretManagerServiceClient

    def create_local_client():
        return client(transport=SecretManagerServiceGrpcTransport(channel=grpc.insecure_channel(address)))

    monkeypatch.setattr(secretmanager, "SecretManagerServiceClient", create_local_client)
    yield
    server.stop(0)


def test_key_is_loaded_from_secret_manager(secret_manager):
    assert load_signing_key(Hub(signing_key_secret=SECRET)) == KEY
    with pytest.raises(ConfigError, match=r"^hub\.signing_key_secret: .*no such secret"):
        load_signing_key(Hub(signing_key_secret=f"{SECRET}/versions/7"))

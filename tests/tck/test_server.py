"""A smoke test of the TCK server, because the TCK itself is run manually."""

import httpx
import pytest

from tests.support.server_harness import build_envelope, build_send_params, get_state
from tests.tck.server import run_tck_server


@pytest.mark.parametrize(
    ("options", "expected_state"),
    [({"pure_v1": True}, "COMPLETED"), ({"at_root": True, "always_ask": True}, "INPUT_REQUIRED")],
)
def test_a_repeated_message_with_no_credential_starts_a_new_task(tmp_path, options, expected_state):
    body = build_envelope("SendMessage", build_send_params("hi", message={"messageId": "tck-artifact-text"}))
    with run_tck_server(tmp_path, **options) as url, httpx.Client(trust_env=False) as client:
        first, second = (client.post(url, json=body).json()["result"]["task"] for _ in range(2))
    assert (get_state(first), get_state(second)) == (expected_state, expected_state)
    assert first["id"] != second["id"]

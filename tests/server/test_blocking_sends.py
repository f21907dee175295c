import pytest

from bridge.protocol import operations as ops
from bridge.protocol.error_details import read_error
from bridge.protocol.errors import TaskStillRunning
from tests.support.binding_clients import BINDING_CLIENTS, build_send_request, serve_http_and_grpc


@pytest.mark.parametrize("client", BINDING_CLIENTS, ids=str)
def test_timeout_is_an_error_with_the_task_id(tmp_path, client):
    with serve_http_and_grpc(tmp_path) as clients:
        clients.server.update_config("timeouts", send_message=0.05)
        response = client.call_operation(clients, ops.SEND, build_send_request("hold"))
        [task_id] = clients.server.backend.blocked_turns
    if client.binding == "grpc":  # this client does not decode the status details
        assert response.status == "DEADLINE_EXCEEDED" and task_id in str(response.body)
        return
    error = read_error(response.body, response.status)
    assert (type(error), error.task_id) == (TaskStillRunning, task_id)
    assert task_id in error.message

"""Each operation over a real socket, including inputs that other servers are known to mishandle."""

import json
import random
import subprocess

import pytest

from bridge.config.snapshot import Extension
from bridge.protocol import errors, jsonrpc, rest, wire
from bridge.protocol import operations as ops
from bridge.protocol.dialect import V1
from bridge.protocol.dialect_v03_jsonrpc import V03_JSONRPC
from bridge.protocol.dialect_v03_proto import V03_PROTO
from bridge.protocol.error_details import read_error
from bridge.protocol.model import PushAuthentication, PushConfig, TaskState
from bridge.protocol.requests import ListTasksRequest, PushConfigRequest, TaskRequest
from tests.support import protocol_samples
from tests.support.core import build_send_request, get_text
from tests.support.server_harness import (
    KEY,
    OTHER_KEY,
    build_envelope,
    build_send_params,
    build_send_params_0_3,
    get_state,
    parse_events,
)
from tests.support.tools import require_program

PROTOCOLS = [("jsonrpc", V1), ("jsonrpc", V03_JSONRPC), ("rest", V1), ("rest", V03_PROTO)]
parametrize_protocols = pytest.mark.parametrize(
    "protocol", PROTOCOLS, ids=lambda pair: f"{pair[0]}-{pair[1].version}"
)


def invoke_operation(server, protocol, operation, request, key=KEY):
    """Return the result, or all of a stream's events."""
    (binding, dialect), headers = protocol, {"X-API-Key": key, "Content-Type": "application/json"}
    if binding == "rest":
        call = rest.write_call(operation, dialect, request)
        url = f"{server.agent_url}/rest{call.path}"
        response = server.client.request(call.method, url, params=call.query, json=call.body, headers=headers)
    else:
        body = jsonrpc.write_call(1, operation, dialect, dialect.write_request(operation, request))
        response = server.client.post(f"{server.agent_url}/jsonrpc", content=body, headers=headers)
    if response.is_error:
        raise read_error(response.json(), response.status_code)
    unwrap = jsonrpc.read_response if binding == "jsonrpc" else lambda value: value
    if response.headers["content-type"] == "text/event-stream":
        return [dialect.read_event(unwrap(item)) for _, item in parse_events(response.iter_lines())]
    return dialect.read_result(operation, unwrap(wire.decode_json(response.content)))


@parametrize_protocols
def test_every_operation_returns_the_expected_result(server, protocol):
    completed_task = invoke_operation(server, protocol, ops.SEND, build_send_request("hello", message_id="1"))
    assert (completed_task.status.state, get_text(completed_task)) == (TaskState.COMPLETED, "hello")
    assert invoke_operation(server, protocol, ops.GET, TaskRequest(completed_task.id)) == completed_task
    page = invoke_operation(
        server,
        protocol,
        ops.LIST,
        ListTasksRequest(completed_task.context_id, TaskState.COMPLETED, page_size=1),
    )
    assert ([task.id for task in page.tasks], page.total_size) == ([completed_task.id], 1)
    assert (
        get_text(invoke_operation(server, protocol, ops.SEND, build_send_request("direct", message_id="2")))
        == "at once"
    )
    _, _, output, last = invoke_operation(
        server, protocol, ops.STREAM, build_send_request("streamed", message_id="3")
    )
    assert (get_text(output.artifact), last.status.state) == ("streamed", TaskState.COMPLETED)

    task_id = server.start_blocked_task()
    secret = PushConfig(
        "https://example.com/h", "h", task_id, "token", PushAuthentication("Bearer", "secret")
    )
    redacted = PushConfig("https://example.com/h", "h", task_id, "", PushAuthentication("Bearer"))
    assert invoke_operation(server, protocol, ops.CREATE_WEBHOOK, secret) == redacted
    assert invoke_operation(server, protocol, ops.GET_WEBHOOK, PushConfigRequest(task_id, "h")) == redacted
    assert invoke_operation(server, protocol, ops.LIST_WEBHOOKS, PushConfigRequest(task_id)) == [redacted]
    invoke_operation(server, protocol, ops.DELETE_WEBHOOK, PushConfigRequest(task_id, "h"))
    assert invoke_operation(server, protocol, ops.LIST_WEBHOOKS, PushConfigRequest(task_id)) == []
    assert (
        invoke_operation(server, protocol, ops.CANCEL, TaskRequest(task_id)).status.state
        is TaskState.CANCELED
    )
    with pytest.raises(errors.TaskNotCancelable):
        invoke_operation(server, protocol, ops.CANCEL, TaskRequest(task_id))
    with pytest.raises(errors.UnsupportedOperation):
        invoke_operation(server, protocol, ops.SUBSCRIBE, TaskRequest(task_id))
    assert invoke_operation(server, protocol, ops.EXTENDED_CARD, None)["name"] == "echo"


@parametrize_protocols
def test_task_of_another_caller_is_reported_as_not_found(server, protocol):
    def iter_error_messages(task_id):
        requests = {
            **dict.fromkeys(
                [ops.SEND, ops.STREAM], build_send_request("hi", message_id="1", task_id=task_id)
            ),
            **dict.fromkeys([ops.GET, ops.CANCEL, ops.SUBSCRIBE], TaskRequest(task_id)),
            **dict.fromkeys([ops.GET_WEBHOOK, ops.DELETE_WEBHOOK], PushConfigRequest(task_id, "h")),
            ops.LIST_WEBHOOKS: PushConfigRequest(task_id),
            ops.CREATE_WEBHOOK: PushConfig("https://example.com/h", "h", task_id),
        }
        for operation, request in requests.items():
            with pytest.raises(errors.TaskNotFound) as caught:
                invoke_operation(server, protocol, operation, request, OTHER_KEY)
            yield caught.value.message.replace(task_id, "ID")

    assert list(iter_error_messages(server.start_blocked_task())) == list(iter_error_messages("no-such-task"))
    assert invoke_operation(server, protocol, ops.LIST, ListTasksRequest(), OTHER_KEY).tasks == []


def test_go_bridge_curl_example_succeeds(server):
    body = """{
        "jsonrpc": "2.0", "id": "desktop-test-1", "method": "message/send",
        "params": {"message": {"role": "user", "parts": [{"kind": "text", "text": "Are you connected?"}]}}
    }"""
    command = [
        require_program("curl"),
        "-qs",
        "--noproxy",
        "*",
        "-X",
        "POST",
        f"{server.agent_url}/jsonrpc",
        "-d",
        body,
    ]
    command += ["-H", f"Authorization: Bearer {KEY}"]
    for extra_arguments in (["-H", "Content-Type: application/json"], [], ["--http2"], ["--http1.0"]):
        response = json.loads(subprocess.check_output(command + extra_arguments))
        assert (response["id"], response["result"]["status"]["state"]) == ("desktop-test-1", "completed")
        assert response["result"]["artifacts"][0]["parts"] == [{"kind": "text", "text": "Are you connected?"}]


def test_go_bridge_custom_methods_are_supported(server):
    params = {"contextId": "talk", "message": {"parts": [{"text": "hi"}]}}
    sent = [server.call_method("message/send", params)["id"] for _ in range(101)]
    assert sorted(task["id"] for task in server.call_method("tasks/list", {"contextId": "talk"})) == sorted(
        sent
    )
    task = {"taskId": server.start_blocked_task()}
    webhook = server.call_method(
        "tasks/pushNotification/set", task | {"url": "https://example.com/h", "token": "secret"}
    )
    assert (webhook["TaskID"], webhook["URL"]) == (task["taskId"], "https://example.com/h")
    assert "secret" not in json.dumps(webhook)
    assert server.call_method("tasks/pushNotification/get", task) == [webhook]
    assert server.call_method("tasks/pushNotification/delete", task | {"id": webhook["ID"]}) == {"ok": True}
    assert server.call_method("tasks/pushNotification/get", task) == []


@pytest.mark.parametrize(
    ("method", "params"),
    [("SendStreamingMessage", build_send_params), ("message/stream", build_send_params_0_3)],
)
def test_unicode_line_breaks_are_escaped_in_streams(server, method, params):
    text = "one\u2028two\u2029three\x85four"
    response = server.post_rpc(method, params(text))
    assert response.content.isascii()
    assert json.dumps(text) in json.dumps(list(parse_events(response.iter_lines()))[2])


def test_integers_stay_exact(server):
    task_id = server.call_method(
        "SendMessage", build_send_params("", {"data": {"revision": 1, "n": 2**53 + 1}})
    )["task"]["id"]
    for response in (
        server.post_rpc("GetTask", {"id": task_id}),
        server.post_rpc("tasks/get", {"id": task_id}),
        server.client.get(f"{server.agent_url}/rest/tasks/{task_id}"),
        server.client.get(f"{server.agent_url}/rest/v1/tasks/{task_id}"),
    ):
        assert b'{"revision":1,"n":9007199254740993}' in response.content


@pytest.mark.parametrize("prefix", ["projects", "groves"])
@pytest.mark.parametrize("end", ["", "/", "/jsonrpc", "/jsonrpc/"])
def test_json_rpc_is_served_at_each_address_with_no_redirect(server, prefix, end):
    url = f"{server.url}/{prefix}/demo/agents/echo{end}"
    assert get_state(
        server.client.post(url, json=build_envelope("SendMessage", build_send_params("hi"))).json()["result"][
            "task"
        ]
    ) == ("COMPLETED")


def test_a_follow_up_with_only_a_task_id_keeps_the_context(server):
    first = server.call_method("SendMessage", build_send_params("ask"))["task"]
    for text, expected in (("ask", "INPUT_REQUIRED"), ("done", "COMPLETED")):
        task = server.call_method("SendMessage", build_send_params(text, message={"taskId": first["id"]}))[
            "task"
        ]
        assert (task["id"], task["contextId"], get_state(task)) == (first["id"], first["contextId"], expected)
    assert {message["contextId"] for message in task["history"]} == {first["contextId"]}


def test_a_0_3_configuration_without_blocking_still_waits(server):
    assert (
        get_state(
            server.call_method(
                "message/send", build_send_params_0_3("hi", acceptedOutputModes=["text/plain"])
            )
        )
        == "completed"
    )


def test_rest_subscribes_on_get_and_cancels_with_a_null_body(server):
    url = f"{server.agent_url}/rest/tasks/{server.start_blocked_task()}"
    with server.client.stream("GET", f"{url}:subscribe") as response:
        stream = parse_events(response.iter_lines())
        assert get_state(next(stream)[1]["task"]) == "WORKING"
        assert get_state(server.client.post(f"{url}:cancel", content=b"null").json()) == "CANCELED"
        assert [get_state(item["statusUpdate"]) for _, item in stream] == ["CANCELED"]


def test_0_3_rest_uses_the_0_3_proto_schema(server):
    message = {"messageId": "1", "role": "ROLE_USER", "content": [{"text": "hold"}]}
    base = f"{server.agent_url}/rest/v1"
    task = server.client.post(f"{base}/message:send", json={"message": message, "configuration": {}}).json()[
        "task"
    ]
    assert task["history"][0]["content"] == [{"text": "hold"}]
    assert get_state(server.client.post(f"{base}/tasks/{task['id']}:cancel").json()) == "CANCELLED"


def test_version_negotiation(server):
    assert server.call_method("ListTasks", params={}, headers={"A2A-Version": "1.0.1"})["tasks"] == []
    url = f"{server.agent_url}/jsonrpc?A2A-Version="
    assert "result" in server.client.post(url + "1.0", json=build_envelope("ListTasks")).json()
    assert server.client.post(url + "2.0", json=build_envelope("ListTasks")).json()["error"]["code"] == -32009
    future = {"A2A-Version": "1.7"}
    assert (
        server.client.post(url + "1.0", json=build_envelope("New"), headers=future).json()["error"]["code"]
        == -32009
    )
    response = server.client.get(f"{server.agent_url}/rest/tasks", headers=future)
    assert (response.status_code, response.json()["error"]["details"][0]["reason"]) == (
        400,
        "VERSION_NOT_SUPPORTED",
    )


def test_extensions_are_required_and_listed(server):
    server.update_config("cards", extensions=(Extension(uri="urn:needed", required=True),))
    assert server.post_rpc("SendMessage", build_send_params("hi")).json()["error"]["code"] == -32008
    assert server.call_method("GetExtendedAgentCard")["name"] == "echo"
    for method, params, header in (
        ("SendMessage", build_send_params("hi"), "A2A-Extensions"),
        ("message/stream", build_send_params_0_3("hi"), "X-A2A-Extensions"),
    ):
        response = server.post_rpc(method, params, headers={header: "urn:unknown, urn:needed"})
        assert response.headers[header] == "urn:needed"


def test_tenant_must_match_the_url(server):
    assert server.call_method("ListTasks", {"tenant": "demo.echo"})["totalSize"] == 0
    assert server.post_rpc("ListTasks", {"tenant": "demo.other"}).json()["error"]["code"] == -32602
    assert server.client.get(f"{server.agent_url}/rest/tasks?tenant=demo.other").status_code == 400


def test_path_task_id_overrides_the_body(server):
    path_task_id, body_task_id = server.start_blocked_task(), server.start_blocked_task()
    body = {"taskId": body_task_id, "task_id": body_task_id, "url": "https://example.com/h"}
    created = server.client.post(
        f"{server.agent_url}/rest/tasks/{path_task_id}/pushNotificationConfigs", json=body
    )
    assert created.json()["taskId"] == path_task_id


def test_only_json_content_types_are_accepted(server):
    plain = {"content": json.dumps(build_send_params("hi")), "headers": {"Content-Type": "text/plain"}}
    assert server.client.post(f"{server.agent_url}/jsonrpc", **plain).json()["error"]["code"] == -32005
    url = f"{server.agent_url}/rest/message:send"
    assert server.client.post(url, **plain).status_code == 415
    for media_type in ("application/json", "application/a2a+json"):
        response = server.client.post(
            url, json=build_send_params("hi"), headers={"Content-Type": f"{media_type}; charset=UTF-8"}
        )
        assert (response.status_code, response.headers["content-type"]) == (200, media_type)


def test_rest_errors_have_the_media_type_of_their_version(server):
    for path, media_type in (("tasks/none", "application/a2a+json"), ("v1/tasks/none", "application/json")):
        response = server.client.get(f"{server.agent_url}/rest/{path}")
        assert (response.status_code, response.headers["content-type"]) == (404, media_type)


@pytest.mark.parametrize(
    ("part", "is_accepted"),
    [
        ({"text": "a"}, True),
        ({"raw": "AAAA", "mediaType": "IMAGE/png; a=b"}, True),
        ({"text": "a", "mediaType": "text/html"}, False),
        ({"url": "https://a.example/a.pdf", "mediaType": "application/pdf"}, False),
        ({"raw": "AAAA"}, False),
    ],
)
def test_parts_are_checked_against_the_cards_input_modes(server, part, is_accepted):
    server.backend.get_input_modes = lambda snapshot, agent: ("text/plain", "image/*")
    assert server.client.get(server.agent_url).json()["defaultInputModes"] == ["text/plain", "image/*"]
    response = server.post_rpc("SendMessage", build_send_params("", message={"parts": [part]})).json()
    assert response.get("error", {}).get("code") == (None if is_accepted else -32005)
    assert len(server.call_method("ListTasks")["tasks"]) == is_accepted


def test_unexposed_missing_and_invalid_agents_get_identical_responses(server):
    responses = set()
    for project, agent in (("hidden", "echo"), ("demo", "missing"), ("demo", "..%2Fx")):
        url = f"{server.url}/projects/{project}/agents/{agent}"
        card, call = (
            server.client.get(url),
            server.client.post(url, json=build_envelope("SendMessage", build_send_params("hi"))),
        )
        responses.add((card.status_code, (card.text + call.text).replace(f"{project}/{agent}", "")))
    assert [status for status, _ in responses] == [404]


def test_internal_error_is_logged_and_redacted_in_the_response(server, log_records):
    response = server.post_rpc("SendMessage", build_send_params("crash"), headers={"X-Request-ID": "req-7"})
    assert response.json()["error"]["code"] == -32603
    assert "req-7" in response.text and "inner detail" not in response.text
    [record] = [record for record in log_records if "log_failure" in record]
    assert (record["request_id"], record["log_failure"].type) == ("req-7", RuntimeError)
    log_records.clear()


def test_only_a_valid_traceparent_reaches_the_backend(server):
    valid = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    for traceparent in (valid, "nonsense"):
        server.call_method("SendMessage", build_send_params("hi"), headers={"traceparent": traceparent})
    assert [turn.trace for turn in server.backend.turns] == [valid, ""]


@pytest.mark.slow
@parametrize_protocols
def test_fuzzed_requests_cause_no_internal_error(server, protocol):
    (binding, dialect), rng, task_id = protocol, random.Random(7), server.start_blocked_task()
    for operation in [operation for operation in ops.OPERATIONS if operation is not ops.SUBSCRIBE] * 25:
        request = protocol_samples.generate_request(rng, operation)
        if operation.request in (PushConfig, PushConfigRequest):
            request.task_id = task_id
        if binding == "rest":
            call = rest.write_call(operation, dialect, request)
            query = {name: rng.choice([value, "-1", "9" * 30, "\0"]) for name, value in call.query.items()}
            url, body = f"{server.agent_url}/rest{call.path}", protocol_samples.corrupt_json(rng, call.body)
            response = server.client.request(call.method, url, params=query, json=body)
        else:
            body = json.loads(
                jsonrpc.write_call(1, operation, dialect, dialect.write_request(operation, request))
            )
            response = server.client.post(server.agent_url, json=protocol_samples.corrupt_json(rng, body))
        assert response.status_code < 500 and "INTERNAL_ERROR" not in response.text

"""A task is reported as not found unless its owner requests it through its own agent."""

from uuid import uuid4

import pytest

from bridge.protocol import operations as ops
from bridge.protocol.model import PushConfig, TaskState
from bridge.protocol.requests import ListTasksRequest, PushConfigRequest, TaskRequest
from tests.support.binding_clients import (
    AGENT,
    ALICE,
    BINDING_CLIENTS,
    TASK_REQUEST_FACTORIES,
    build_send_request,
    serve_http_and_grpc,
)
from tests.support.mcp_client import VERSIONS, parse_result, post_tool_call, read_result
from tests.support.server_harness import OTHER_KEY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


OWNER_CLIENT = BINDING_CLIENTS[0]
LISTING_CLIENTS = [
    binding_client for binding_client in BINDING_CLIENTS if ops.LIST in binding_client.operations
]
CASES = [
    pytest.param(binding_client, operation, id=f"{binding_client}-{operation}")
    for binding_client in BINDING_CLIENTS
    for operation in binding_client.operations
    if operation not in (ops.LIST, ops.EXTENDED_CARD)
]


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with serve_http_and_grpc(tmp_path_factory.mktemp("isolation")) as clients:
        yield clients


@pytest.fixture(params=["another caller", "another agent"])
def unauthorized_context(request):
    return ({"x-api-key": OTHER_KEY}, AGENT) if request.param == "another caller" else (ALICE, "demo/other")


def create_owned_task(clients, text, state):
    webhook = PushConfig(url="https://owner.invalid/", id="hook")
    task_id = OWNER_CLIENT.fetch_result(
        clients, ops.SEND, build_send_request(text, wait=False, webhook=webhook)
    ).id
    wait_until(lambda: fetch_owner_state(clients, task_id)[0].status.state is state)
    return task_id


def fetch_owner_state(clients, task_id):
    task = OWNER_CLIENT.fetch_result(clients, ops.GET, TaskRequest(task_id))
    return task, OWNER_CLIENT.fetch_result(clients, ops.LIST_WEBHOOKS, PushConfigRequest(task_id))


@pytest.fixture(scope="module")
def tasks(clients):
    states = {"hold": TaskState.WORKING, "ask": TaskState.INPUT_REQUIRED, "hi": TaskState.COMPLETED}
    return [create_owned_task(clients, text, state) for text, state in states.items()]


@pytest.mark.parametrize(("binding_client", "operation"), CASES)
def test_unauthorized_response_matches_task_not_found(
    clients, tasks, unauthorized_context, binding_client, operation
):
    build_request, missing_id = TASK_REQUEST_FACTORIES[operation.request], str(uuid4())
    expected = binding_client.call_operation(
        clients, operation, build_request(missing_id), *unauthorized_context
    )
    assert f"There is no task {missing_id}" in str(expected.body)
    for task_id in tasks:
        before = fetch_owner_state(clients, task_id)
        response = binding_client.call_operation(
            clients, operation, build_request(task_id), *unauthorized_context
        )
        assert (response.status, str(response.body).replace(task_id, missing_id)) == (
            expected.status,
            str(expected.body),
        )
        assert set(response.headers) == set(expected.headers)
        assert fetch_owner_state(clients, task_id) == before


@pytest.mark.parametrize(("binding_client", "operation"), CASES)
def test_the_same_request_works_for_the_owner(clients, binding_client, operation):
    task_id = create_owned_task(clients, "ask", TaskState.INPUT_REQUIRED)
    assert not binding_client.call_operation(
        clients, operation, TASK_REQUEST_FACTORIES[operation.request](task_id)
    ).failed


@pytest.mark.parametrize("binding_client", LISTING_CLIENTS, ids=str)
def test_contexts_and_page_tokens_disclose_no_tasks_to_other_callers(
    clients, unauthorized_context, binding_client
):
    context = uuid4().hex
    owned = {
        binding_client.fetch_result(clients, ops.SEND, build_send_request("hi", context_id=context)).id
        for _ in range(2)
    }
    first = binding_client.fetch_result(clients, ops.LIST, ListTasksRequest(context, page_size=1))
    next_page_request = ListTasksRequest(context, page_size=1, page_token=first.next_page_token)
    assert {
        first.tasks[0].id,
        binding_client.fetch_result(clients, ops.LIST, next_page_request).tasks[0].id,
    } == owned

    invalid_token_response = binding_client.call_operation(
        clients, ops.LIST, ListTasksRequest(context, page_size=1, page_token="AAAA"), *unauthorized_context
    )
    assert invalid_token_response.failed
    assert (
        binding_client.call_operation(clients, ops.LIST, next_page_request, *unauthorized_context)[:3]
        == invalid_token_response[:3]
    )
    other_task = binding_client.fetch_result(
        clients, ops.SEND, build_send_request("hi", context_id=context), *unauthorized_context
    )
    page = binding_client.fetch_result(
        clients, ops.LIST, ListTasksRequest(context, page_size=10), *unauthorized_context
    )
    assert ([task.id for task in page.tasks], page.total_size) == ([other_task.id], 1)
    full_page = binding_client.fetch_result(
        clients, ops.LIST, ListTasksRequest(page_size=100), *unauthorized_context
    )
    assert not owned & {task.id for task in full_page.tasks}


def test_message_deduplication_is_scoped_to_caller_and_agent(clients, unauthorized_context, binding_client):
    request = build_send_request("hi")
    owned = binding_client.fetch_result(clients, ops.SEND, request).id
    assert binding_client.fetch_result(clients, ops.SEND, request, *unauthorized_context).id != owned
    assert binding_client.fetch_result(clients, ops.SEND, request).id == owned


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("send", {"message": "mine now"}),
        ("send", {"message": "", "approvalId": "0", "userDecision": "allow"}),
        ("get_task", {}),
        ("get_task", {"wait": True}),
        ("cancel_task", {}),
    ],
    ids=str,
)
def test_an_unauthorized_mcp_result_matches_task_not_found(
    clients, tasks, unauthorized_context, version, tool, arguments
):
    headers, agent = unauthorized_context

    def call_tool(task_id):
        all_arguments = arguments | {"agent": agent, "taskId": task_id}
        response = post_tool_call(
            clients.http, "", tool, all_arguments, headers, version=version, can_elicit=True
        )
        return response.status_code, response.text.replace(task_id, "TASK"), set(response.headers)

    expected = call_tool(str(uuid4()))
    assert "There is no task TASK" in expected[1]
    for task_id in tasks:
        before = fetch_owner_state(clients, task_id)
        assert call_tool(task_id) == expected
        assert fetch_owner_state(clients, task_id) == before


@pytest.mark.parametrize("version", VERSIONS)
def test_mcp_lists_and_idempotency_keys_are_scoped_to_caller_and_agent(
    clients, unauthorized_context, version
):
    def call_tool(tool, headers, agent, **arguments):
        arguments |= {"agent": agent, "contextId": context}
        return parse_result(
            read_result(post_tool_call(clients.http, "", tool, arguments, headers, version=version))
        )

    context, task_ids = uuid4().hex, set()
    for caller in ((ALICE, AGENT), unauthorized_context, (ALICE, AGENT)):
        task_id = call_tool("send", *caller, message="hi", idempotencyKey="shared")["taskId"]
        assert [task["taskId"] for task in call_tool("list_tasks", *caller)["tasks"]] == [task_id]
        task_ids.add(task_id)
    assert len(task_ids) == 2

"""The gRPC port, through the official SDK's generated stubs."""

import threading
from contextlib import suppress
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from uuid import uuid4

import grpc
import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2 as pb_0_3
from a2a.types import a2a_pb2 as pb_1_0
from a2a.types import a2a_pb2_grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from bridge.config.errors import ConfigError
from bridge.config.snapshot import Auth, Extension, Limits, Tls
from bridge.protocol.extensions import LIMITS, RESUME
from bridge.server import grpc_health, grpc_public
from bridge.server.grpc_server import GrpcServer
from bridge.tasks.backend import Readiness
from tests.support.certificates import CertificateAuthority
from tests.support.grpc_harness import (
    AUTH_METADATA,
    CHANNEL_OPTIONS,
    ECHO_METADATA,
    serve_grpc,
)
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import (
    OTHER_KEY,
    SNAPSHOT,
    build_send_params,
    build_send_params_0_3,
    parse_events,
    serve_http,
)
from tests.support.waiting import wait_until

Code = grpc.StatusCode
SEND_PATH = "/lf.a2a.v1.A2AService/SendMessage"


def build_request(*arguments, tenant="", **options):
    return ParseDict(
        build_send_params(*arguments, **options) | {"tenant": tenant}, pb_1_0.SendMessageRequest()
    )


def capture_error(call, *arguments, metadata=ECHO_METADATA):
    """Invoke `call`, which must fail. Return the status code, the ErrorInfo reason and the trailers."""
    with pytest.raises(grpc.RpcError) as raised:
        list(call(*arguments, metadata=metadata))
    trailers, info = dict(raised.value.trailing_metadata()), error_details_pb2.ErrorInfo()
    if details := trailers.get("grpc-status-details-bin"):
        status = status_pb2.Status.FromString(details)
        assert (status.code, status.message) == (raised.value.code().value[0], raised.value.details())
        assert status.details[0].Unpack(info)
    return raised.value.code(), info.reason, trailers


def test_parts_round_trip_unchanged(harness):
    parts = [
        {"raw": "AP8=", "filename": "å.bin"},
        {"data": {"n": 1, "x": [0.5, None]}},
        {"text": "x" * 200_000},
    ]
    task = harness.stub_1_0.SendMessage(build_request("", *parts), metadata=ECHO_METADATA).task
    assert MessageToDict(task.artifacts[0])["parts"] == [{"text": ""}, *parts]
    assert '"n":1,' in harness.post_rpc("GetTask", {"id": task.id}).text.replace('"n":1}', '"n":1,')
    assert (
        harness.stub_1_0.SendMessage(build_request("direct"), metadata=ECHO_METADATA).message.parts[0].text
        == "at once"
    )


def test_1_0_serves_task_list_webhooks_and_extended_card(harness):
    task_id = harness.start_blocked_task()
    assert [
        task.id
        for task in harness.stub_1_0.ListTasks(pb_1_0.ListTasksRequest(), metadata=ECHO_METADATA).tasks
    ] == [task_id]
    config = pb_1_0.TaskPushNotificationConfig(
        task_id=task_id, id="a", url="https://hook.test/", token="secret"
    )
    created = harness.stub_1_0.CreateTaskPushNotificationConfig(config, metadata=ECHO_METADATA)
    assert (created.id, created.url, created.token) == ("a", config.url, "")
    get = pb_1_0.GetTaskPushNotificationConfigRequest(task_id=task_id, id="a")
    assert harness.stub_1_0.GetTaskPushNotificationConfig(get, metadata=ECHO_METADATA) == created
    list_request = pb_1_0.ListTaskPushNotificationConfigsRequest(task_id=task_id)
    assert list(
        harness.stub_1_0.ListTaskPushNotificationConfigs(list_request, metadata=ECHO_METADATA).configs
    ) == [created]
    delete = pb_1_0.DeleteTaskPushNotificationConfigRequest(task_id=task_id, id="a")
    harness.stub_1_0.DeleteTaskPushNotificationConfig(delete, metadata=ECHO_METADATA)
    assert capture_error(harness.stub_1_0.GetTaskPushNotificationConfig, get)[:2] == (
        Code.NOT_FOUND,
        "TASK_NOT_FOUND",
    )
    card = harness.stub_1_0.GetExtendedAgentCard(pb_1_0.GetExtendedAgentCardRequest(), metadata=ECHO_METADATA)
    assert LIMITS in [extension.uri for extension in card.capabilities.extensions]


def test_0_3_serves_streams_webhooks_and_card(harness):
    items = list(harness.stub_0_3.SendStreamingMessage(build_request_0_3("ask"), metadata=ECHO_METADATA))
    assert (items[-1].status_update.final, items[-2].status_update.final) == (True, False)
    parent = f"tasks/{items[0].task.id}"
    config = {"push_notification_config": {"url": "https://hook.test/"}}
    create = pb_0_3.CreateTaskPushNotificationConfigRequest(parent=parent, config_id="a", config=config)
    created = harness.stub_0_3.CreateTaskPushNotificationConfig(create, metadata=ECHO_METADATA)
    get = pb_0_3.GetTaskPushNotificationConfigRequest(name=f"{parent}/pushNotificationConfigs/a")
    assert harness.stub_0_3.GetTaskPushNotificationConfig(get, metadata=ECHO_METADATA) == created
    list_request = pb_0_3.ListTaskPushNotificationConfigRequest(parent=parent)
    assert list(
        harness.stub_0_3.ListTaskPushNotificationConfig(list_request, metadata=ECHO_METADATA).configs
    ) == [created]
    delete = pb_0_3.DeleteTaskPushNotificationConfigRequest(name=created.name)
    harness.stub_0_3.DeleteTaskPushNotificationConfig(delete, metadata=ECHO_METADATA)
    assert not harness.stub_0_3.ListTaskPushNotificationConfig(list_request, metadata=ECHO_METADATA).configs
    card = harness.stub_0_3.GetAgentCard(pb_0_3.GetAgentCardRequest(), metadata=ECHO_METADATA)
    assert card.url == harness.agent_url
    assert (
        {name for requirement in card.security for name in requirement.schemes}
        == set(card.security_schemes)
        != set()
    )


def build_request_0_3(text):
    message = pb_0_3.Message(message_id=uuid4().hex, role=pb_0_3.ROLE_USER, content=[pb_0_3.Part(text=text)])
    return pb_0_3.SendMessageRequest(request=message, configuration={"blocking": False})


def test_the_agent_is_chosen_by_tenant_or_metadata_or_default(harness):
    def resolve_agent(tenant="", metadata=AUTH_METADATA):
        harness.stub_1_0.SendMessage(build_request("hi", tenant=tenant), metadata=metadata)
        return harness.backend.turns[-1].agent.slug

    assert (
        capture_error(harness.stub_1_0.SendMessage, build_request("hi"), metadata=AUTH_METADATA)[0]
        == Code.INVALID_ARGUMENT
    )
    harness.update_config("bridge", grpc_default_agent="demo/usual")
    assert (resolve_agent(), resolve_agent("demo.named"), resolve_agent(metadata=ECHO_METADATA)) == (
        "usual",
        "named",
        "echo",
    )
    assert (
        capture_error(harness.stub_1_0.SendMessage, build_request("hi", tenant="demo.other"))[0]
        == Code.INVALID_ARGUMENT
    )
    for tenant in ("hidden.echo", "demo.missing", "../x", "é" * 50_000):
        error = capture_error(
            harness.stub_1_0.SendMessage, build_request("hi", tenant=tenant), metadata=AUTH_METADATA
        )
        assert error[:2] == (Code.NOT_FOUND, "AGENT_NOT_FOUND")


def test_errors_have_a_status_and_a_reason(harness):
    task_id = harness.start_blocked_task()
    code, _, trailers = capture_error(
        harness.stub_1_0.GetTask, pb_1_0.GetTaskRequest(id=task_id), metadata=()
    )
    assert code == Code.UNAUTHENTICATED and "realm" in trailers["www-authenticate"]
    other_caller_metadata = (("authorization", f"Bearer {OTHER_KEY}"), ECHO_METADATA[1])
    subscribe = harness.stub_1_0.SubscribeToTask, pb_1_0.SubscribeToTaskRequest(id=task_id)
    assert capture_error(*subscribe, metadata=other_caller_metadata)[:2] == (Code.NOT_FOUND, "TASK_NOT_FOUND")
    assert (
        capture_error(*subscribe, metadata=(*ECHO_METADATA, ("a2a-version", "1.7")))[1]
        == "VERSION_NOT_SUPPORTED"
    )
    code, _, trailers = capture_error(harness.stub_1_0.SendMessage, pb_1_0.SendMessageRequest())
    details = status_pb2.Status.FromString(trailers["grpc-status-details-bin"]).details
    assert error_details_pb2.BadRequest.FromString(details[1].value).field_violations[0].field == "message"
    harness.update_config("rate_limit", enabled=True, burst=1, requests_per_sec=0.5)
    harness.stub_1_0.ListTasks(pb_1_0.ListTasksRequest(), metadata=ECHO_METADATA)
    code, _, trailers = capture_error(harness.stub_1_0.ListTasks, pb_1_0.ListTasksRequest())
    assert (code, trailers["retry-after"]) == (Code.RESOURCE_EXHAUSTED, "2")
    assert harness.get_metric("grpc_requests_total", method="ListTasks", status="RESOURCE_EXHAUSTED") == 1


def test_values_not_convertible_between_json_and_protobuf_are_rejected(harness):
    not_a_number = build_request("hi")
    not_a_number.message.metadata["x"] = float("nan")
    for data in (b"\xff\xff", not_a_number.SerializeToString()):
        assert capture_error(harness.channel.unary_unary(SEND_PATH), data)[:2] == (
            Code.INVALID_ARGUMENT,
            "PARSE_ERROR",
        )
    assert capture_error(harness.channel.stream_unary(SEND_PATH), iter(()))[0] == Code.INVALID_ARGUMENT
    nested = {}
    for _ in range(40):
        nested = {"a": nested}
    task_id = harness.call_method("SendMessage", build_send_params("hi", {"data": nested}))["task"]["id"]
    assert (
        capture_error(harness.stub_1_0.GetTask, pb_1_0.GetTaskRequest(id=task_id))[1]
        == "UNSUPPORTED_OPERATION"
    )


def test_an_integer_that_a_double_would_round_keeps_its_digits(harness):
    data = {"ids": [2**53, 2**53 + 1, -(2**63), 10**400], "flag": True}
    task_id = harness.call_method("SendMessage", build_send_params("hi", {"data": data}))["task"]["id"]
    task = harness.stub_1_0.GetTask(pb_1_0.GetTaskRequest(id=task_id), metadata=ECHO_METADATA)
    expected = {"ids": [2**53, *map(str, data["ids"][1:])], "flag": True}
    assert MessageToDict(task.artifacts[0].parts[1].data) == expected


def test_request_is_read_after_authentication_with_a_timeout(harness):
    release_request, send_message = threading.Event(), harness.channel.stream_unary(SEND_PATH)
    harness.update_config("limits", request_deadline=0.1)
    assert (
        capture_error(send_message, iter(release_request.wait, True), metadata=())[0] == Code.UNAUTHENTICATED
    )
    assert capture_error(send_message, iter(release_request.wait, True))[0] == Code.INVALID_ARGUMENT
    release_request.set()


@pytest.mark.slow
def test_request_size_limit_is_enforced_and_reloadable(tmp_path):
    with (
        serve_http(tmp_path, replace(SNAPSHOT, limits=Limits(request_bytes=10_000))) as harness,
        serve_grpc(harness),
    ):
        assert (
            capture_error(harness.stub_1_0.SendMessage, build_request("x" * 20_000))[0]
            == Code.RESOURCE_EXHAUSTED
        )
        assert harness.stub_1_0.SendMessage(build_request("x" * 9_000), metadata=ECHO_METADATA).task.artifacts

        def get_status_for_size(size):
            try:
                harness.stub_1_0.SendMessage(
                    build_request("x" * size), metadata=ECHO_METADATA, wait_for_ready=True
                )
            except grpc.RpcError as error:
                return error.code()
            return Code.OK

        task_id = harness.start_blocked_task()
        stream = harness.stub_1_0.SubscribeToTask(
            pb_1_0.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA
        )
        next(stream)
        harness.update_config("limits", request_bytes=1000)
        assert (
            capture_error(harness.stub_1_0.SendMessage, build_request("x" * 9_000))[1] == "REQUEST_TOO_LARGE"
        )
        harness.update_config("limits", request_bytes=30_000)
        wait_until(lambda: get_status_for_size(20_000) == Code.OK)
        harness.complete_task(task_id)
        assert [item.status_update.status.state for item in stream] == [pb_1_0.TASK_STATE_COMPLETED]


def test_reload_updates_the_connection_limit(tmp_path):
    def is_connection_accepted():
        with grpc.insecure_channel(harness.address, CHANNEL_OPTIONS) as channel:
            stub = a2a_pb2_grpc.A2AServiceStub(channel)
            return (
                capture_error(stub.ListTasks, pb_1_0.ListTasksRequest(), metadata=())[0]
                == Code.UNAUTHENTICATED
            )

    with (
        serve_http(tmp_path, replace(SNAPSHOT, limits=Limits(connections=1))) as harness,
        serve_grpc(harness),
    ):
        harness.stub_1_0.ListTasks(pb_1_0.ListTasksRequest(), metadata=ECHO_METADATA)
        assert not is_connection_accepted()
        harness.update_config("limits", connections=5)
        wait_until(is_connection_accepted)
        harness.stub_1_0.ListTasks(pb_1_0.ListTasksRequest(), metadata=ECHO_METADATA, wait_for_ready=True)
        assert is_connection_accepted()


def test_error_response_contains_no_message(harness):
    replies = harness.channel.unary_stream(SEND_PATH)(b"")
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        next(replies)


def test_stalled_subscriber_is_aborted_with_unavailable(harness):
    task_id = harness.start_blocked_task()
    with grpc.insecure_channel(harness.address, [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]) as channel:
        subscribe = a2a_pb2_grpc.A2AServiceStub(channel).SubscribeToTask
        stream = subscribe(pb_1_0.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA)
        next(stream)
        harness.update_config("limits", request_deadline=0.1)
        harness.emit_chunks(task_id, *["x" * 200_000] * 50)
        wait_until(lambda: harness.get_metric("active_grpc_streams") == 0)
        assert capture_error(lambda metadata: stream)[:2] == (Code.UNAVAILABLE, "UNAVAILABLE")


def test_required_extension_must_be_requested_and_is_echoed(harness):
    harness.update_config("cards", extensions=(Extension(uri="urn:needed", required=True),))
    assert capture_error(harness.stub_1_0.SendMessage, build_request("hi"))[1] == "EXTENSION_SUPPORT_REQUIRED"
    metadata = (*ECHO_METADATA, ("a2a-extensions", "urn:other"), ("a2a-extensions", "urn:needed"))
    _, call = harness.stub_1_0.SendMessage.with_call(build_request("hi"), metadata=metadata)
    assert dict(call.initial_metadata())["a2a-extensions"] == "urn:needed"


def test_resumed_stream_replays_exactly_the_missed_events(harness):
    def get_payload(item):
        return getattr(item, item.WhichOneof("payload"))

    stream = harness.stub_1_0.SendStreamingMessage(
        build_request("hold"), metadata=(*ECHO_METADATA, ("a2a-extensions", RESUME))
    )
    task_id = next(stream).task.id
    harness.emit_chunks(task_id, "a")
    last_seen = get_payload(next(item for item in stream if item.HasField("artifact_update"))).metadata[
        RESUME
    ]
    stream.cancel()
    wait_until(lambda: harness.get_metric("active_grpc_streams") == 0)
    harness.emit_chunks(task_id, "b", "c")
    harness.complete_task(task_id)
    subscribe = pb_1_0.SubscribeToTaskRequest(id=task_id)
    missed = list(
        harness.stub_1_0.SubscribeToTask(subscribe, metadata=(*ECHO_METADATA, ("last-event-id", last_seen)))
    )
    assert [item.artifact_update.artifact.parts[0].text for item in missed[:-1]] == ["b", "c"]
    assert missed[-1].status_update.status.state == pb_1_0.TASK_STATE_COMPLETED
    assert not any(get_payload(item).metadata for item in missed)


def test_client_cancellation_releases_the_stream_and_keeps_the_task(harness):
    harness.update_config("limits", streams_per_caller=1)
    blocking = harness.stub_1_0.SendMessage.future(build_request("hold"), metadata=ECHO_METADATA)
    (task_id,) = wait_until(lambda: list(harness.backend.blocked_turns))
    blocking.cancel()
    wait_until(lambda: harness.get_metric("grpc_requests_total", method="SendMessage", status="CANCELLED"))
    for _ in range(3):
        stream = harness.stub_1_0.SubscribeToTask(
            pb_1_0.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA
        )
        assert next(stream).task.status.state == pb_1_0.TASK_STATE_WORKING
        harness.emit_chunks(task_id, *["x" * 100_000] * 10)
        stream.cancel()
        wait_until(lambda: harness.get_metric("active_grpc_streams") == 0)
    harness.complete_task(task_id)


def test_drain_aborts_streams_and_returns_task_ids_to_blocking_sends(harness):
    blocking = harness.stub_1_0.SendMessage.future(build_request("hold"), metadata=ECHO_METADATA)
    (task_id,) = wait_until(lambda: list(harness.backend.blocked_turns))
    stream = harness.stub_1_0.SubscribeToTask(
        pb_1_0.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA
    )
    next(stream)
    draining = threading.Thread(target=call_in_reactor, args=(harness.grpc.drain, 30))
    draining.start()
    assert capture_error(lambda metadata: stream)[:2] == (Code.UNAVAILABLE, "UNAVAILABLE")
    details = dict(blocking.exception().trailing_metadata())["grpc-status-details-bin"]
    assert b"TASK_STILL_RUNNING" in details and b"taskId" in details and task_id.encode() in details
    draining.join()


def test_health_and_reflection_need_no_credential(harness):
    for service in ("", "lf.a2a.v1.A2AService", "a2a.v1.A2AService"):
        response = health_pb2_grpc.HealthStub(harness.channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert response.status == response.SERVING
    reflected = ProtoReflectionDescriptorDatabase(harness.channel)
    assert {"lf.a2a.v1.A2AService", "a2a.v1.A2AService"} < set(reflected.get_services())
    assert reflected.FindFileContainingSymbol("lf.a2a.v1.A2AService").package == "lf.a2a.v1"


def test_unauthenticated_streams_are_limited_per_method(harness, monkeypatch):
    monkeypatch.setattr(grpc_public, "MAX_OPEN_CALLS", 2)
    health, check_request = health_pb2_grpc.HealthStub(harness.channel), health_pb2.HealthCheckRequest()
    watches = [health.Watch(check_request) for _ in range(2)]
    assert [next(watch).status for watch in watches] == [health.Check(check_request).status] * 2
    assert capture_error(health.Watch, check_request)[0] == Code.RESOURCE_EXHAUSTED
    watches[0].cancel()

    def is_watch_accepted():
        with suppress(grpc.RpcError):
            return next(health.Watch(check_request))

    wait_until(is_watch_accepted)


def test_health_check_evicts_calls_without_a_request(harness, monkeypatch):
    monkeypatch.setattr(grpc_public, "MAX_OPEN_CALLS", 2)
    check, request_queue = harness.channel.stream_stream("/grpc.health.v1.Health/Check"), SimpleQueue()
    pending_calls = [check(iter(request_queue.get, None)) for _ in range(3)]
    try:
        wait_until(lambda: any(call.done() for call in pending_calls))
        response = health_pb2_grpc.HealthStub(harness.channel).Check(health_pb2.HealthCheckRequest())
        assert response.status == health_pb2.HealthCheckResponse.SERVING
        assert {call.code() for call in pending_calls if call.done()} == {Code.DEADLINE_EXCEEDED}
    finally:
        for _ in pending_calls:
            request_queue.put(None)


def test_public_methods_reject_oversized_malformed_and_late_requests(harness, monkeypatch):
    check = harness.channel.stream_stream("/grpc.health.v1.Health/Check")
    large = health_pb2.HealthCheckRequest(service="x" * grpc_public.MAX_REQUEST_BYTES)
    assert capture_error(check, iter([large.SerializeToString()]))[0] == Code.RESOURCE_EXHAUSTED
    assert capture_error(check, iter([b"\xff"]))[0] == Code.INVALID_ARGUMENT
    monkeypatch.setattr(grpc_public, "REQUEST_TIMEOUT", 0.05)
    request_queue = SimpleQueue()
    assert capture_error(check, iter(request_queue.get, None))[0] == Code.DEADLINE_EXCEEDED
    request_queue.put(None)


def test_health_status_reflects_readiness_and_shutdown(harness, monkeypatch):
    monkeypatch.setattr(grpc_health, "WATCH_INTERVAL", 0.01)
    health, check_request = health_pb2_grpc.HealthStub(harness.channel), health_pb2.HealthCheckRequest()
    name = health_pb2.HealthCheckResponse.ServingStatus.Name
    statuses = (name(response.status) for response in health.Watch(check_request))
    for ready, status in ((True, "SERVING"), (False, "NOT_SERVING"), (True, "SERVING")):
        harness.readiness = Readiness(ready, {})
        assert name(health.Check(check_request).status) == next(statuses) == status
    assert capture_error(health.Check, health_pb2.HealthCheckRequest(service="other"))[0] == Code.NOT_FOUND
    call_in_reactor(harness.grpc.drain, 30)
    assert list(statuses) == ["NOT_SERVING"]


def test_a_second_server_cannot_share_the_port(harness):
    with pytest.raises(ConfigError, match="in use"):
        call_in_reactor(
            GrpcServer(harness.gateway, CollectorRegistry(), harness.get_readiness).listen, harness.address
        )


def test_mutual_tls_identifies_the_caller_and_reloads_certificates(tmp_path):
    initial_authority, renewed = CertificateAuthority(tmp_path), CertificateAuthority(tmp_path, "renewed")
    tls = Tls(**initial_authority.issue_certificate()._asdict(), client_ca=initial_authority.cert)
    settings = replace(SNAPSHOT, auth=Auth(), bridge=replace(SNAPSHOT.bridge, tls=tls))

    def send_with_certificate(authority, pair=()):
        files = [Path(path).read_bytes() for path in (authority.cert, *reversed(pair))]
        with grpc.secure_channel(
            harness.address, grpc.ssl_channel_credentials(*files), CHANNEL_OPTIONS
        ) as channel:
            a2a_pb2_grpc.A2AServiceStub(channel).SendMessage(build_request("hi", tenant="demo.echo"))
        return harness.backend.turns[-1].caller.name

    with serve_http(tmp_path, settings) as harness, serve_grpc(harness):
        assert (
            send_with_certificate(initial_authority, initial_authority.issue_certificate("partner"))
            == "partner"
        )
        for pair in ((), renewed.issue_certificate("stranger")):
            with pytest.raises(grpc.RpcError):
                send_with_certificate(initial_authority, pair)
        renewed.issue_certificate()
        assert send_with_certificate(renewed, initial_authority.issue_certificate("later")) == "later"


class JsonRpc:
    def __init__(self, harness):
        self.server = harness

    def start_task(self):
        return self.server.call_method("SendMessage", build_send_params("hold", returnImmediately=True))[
            "task"
        ]["id"]

    def get_task(self, task_id):
        return self.server.call_method("GetTask", {"id": task_id})

    def subscribe_to_task(self, task_id):
        with self.server.open_stream("SubscribeToTask", {"id": task_id}) as items:
            yield from items

    def cancel_task(self, task_id):
        return self.server.call_method("CancelTask", {"id": task_id})


class JsonRpc03(JsonRpc):
    def start_task(self):
        return self.server.call_method("message/send", build_send_params_0_3("hold", blocking=False))["id"]

    def get_task(self, task_id):
        return self.server.call_method("tasks/get", {"id": task_id})

    def subscribe_to_task(self, task_id):
        with self.server.open_stream("tasks/resubscribe", {"id": task_id}) as items:
            yield from items

    def cancel_task(self, task_id):
        return self.server.call_method("tasks/cancel", {"id": task_id})


class Rest:
    prefix = "/rest"

    def __init__(self, harness):
        self.client, self.url = harness.client, harness.agent_url + self.prefix

    def build_body(self):
        return build_send_params("hold", returnImmediately=True)

    def start_task(self):
        return self.client.post(f"{self.url}/message:send", json=self.build_body()).json()["task"]["id"]

    def get_task(self, task_id):
        return self.client.get(f"{self.url}/tasks/{task_id}").json()

    def subscribe_to_task(self, task_id):
        with self.client.stream("GET", f"{self.url}/tasks/{task_id}:subscribe") as response:
            yield from parse_events(response.iter_lines())

    def cancel_task(self, task_id):
        return self.client.post(f"{self.url}/tasks/{task_id}:cancel").json()


class Rest03(Rest):
    prefix = "/rest/v1"

    def build_body(self):
        return MessageToDict(build_request_0_3("hold"))


class Grpc:
    def __init__(self, harness):
        self.stub_1_0, self.stub_0_3 = harness.stub_1_0, harness.stub_0_3

    def start_task(self):
        return self.stub_1_0.SendMessage(
            build_request("hold", returnImmediately=True), metadata=ECHO_METADATA
        ).task.id

    def get_task(self, task_id):
        return self.stub_1_0.GetTask(pb_1_0.GetTaskRequest(id=task_id), metadata=ECHO_METADATA)

    def subscribe_to_task(self, task_id):
        return self.stub_1_0.SubscribeToTask(
            pb_1_0.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA
        )

    def cancel_task(self, task_id):
        return self.stub_1_0.CancelTask(pb_1_0.CancelTaskRequest(id=task_id), metadata=ECHO_METADATA)


class Grpc03(Grpc):
    def start_task(self):
        return self.stub_0_3.SendMessage(build_request_0_3("hold"), metadata=ECHO_METADATA).task.id

    def get_task(self, task_id):
        return self.stub_0_3.GetTask(pb_0_3.GetTaskRequest(name=f"tasks/{task_id}"), metadata=ECHO_METADATA)

    def subscribe_to_task(self, task_id):
        return self.stub_0_3.TaskSubscription(
            pb_0_3.TaskSubscriptionRequest(name=f"tasks/{task_id}"), metadata=ECHO_METADATA
        )

    def cancel_task(self, task_id):
        return self.stub_0_3.CancelTask(
            pb_0_3.CancelTaskRequest(name=f"tasks/{task_id}"), metadata=ECHO_METADATA
        )


def test_get_subscribe_and_cancel_work_across_bindings(harness):
    bindings = [binding_class(harness) for binding_class in (JsonRpc, JsonRpc03, Rest, Rest03, Grpc, Grpc03)]
    for first, second in product(bindings, repeat=2):
        task_id = first.start_task()
        wait_until(lambda: task_id in harness.backend.blocked_turns)  # noqa: B023
        assert task_id in str(second.get_task(task_id))
        stream = second.subscribe_to_task(task_id)
        assert task_id in str(next(stream))
        harness.emit_chunks(task_id, "some output")
        assert any("some output" in str(item) for item in stream)
        assert "cancel" in str(second.cancel_task(task_id)).lower()
        assert ["cancel" in str(item).lower() for item in stream] == [True]
        assert "cancel" in str(first.get_task(task_id)).lower()

import json
import random
from contextlib import suppress

import msgspec
import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2, types
from a2a.types import a2a_pb2
from google.protobuf.json_format import ParseDict

from bridge.protocol import errors, jsonrpc, rest, wire
from bridge.protocol import operations as ops
from bridge.protocol.dialect import V1
from bridge.protocol.dialect_v03_jsonrpc import V03_JSONRPC
from bridge.protocol.dialect_v03_proto import V03_PROTO
from bridge.protocol.error_details import read_error, write_rest_error
from bridge.protocol.model import Part, PushAuthentication, Role
from bridge.protocol.versions import check_version
from tests.support import protocol_samples

ROUNDS = 60
UNARY = [operation for operation in ops.OPERATIONS if not operation.streams]
each_dialect = pytest.mark.parametrize(
    "dialect", [V1, V03_JSONRPC, V03_PROTO], ids=lambda d: type(d).__name__
)


def encode_raw(value):
    return msgspec.Raw(json.dumps(value).encode())


def round_trip_json(value):
    return wire.decode_json(msgspec.json.encode(value))


def build_send_params(*parts, **message):
    return {"message": {"messageId": "m", "role": "ROLE_USER", "parts": list(parts)} | message}


@pytest.mark.slow
@each_dialect
def test_every_value_round_trips(dialect):
    rng = random.Random(1)
    for _ in range(ROUNDS):
        for operation in ops.OPERATIONS:
            request = protocol_samples.generate_request(rng, operation)
            assert (
                dialect.read_request(operation, encode_raw(dialect.write_request(operation, request)))
                == request
            )
        for operation in UNARY:
            result = protocol_samples.generate_result(rng, operation)
            assert (
                dialect.read_result(operation, round_trip_json(dialect.write_result(operation, result)))
                == result
            )
        event = protocol_samples.generate_event(rng)
        assert dialect.read_event(round_trip_json(dialect.write_event(event))) == event


@pytest.mark.parametrize("dialect", [V1, V03_PROTO], ids=["1.0", "0.3"])
def test_rest_requests_match_their_route(dialect):
    rng = random.Random(2)
    for operation in ops.OPERATIONS:
        request = protocol_samples.generate_request(rng, operation)
        if operation is ops.GET:
            request.id = "odd/id:cancel?"
        call = rest.write_call(operation, dialect, request)
        route = rest.match_routes(call.path)[call.method]
        assert (route.operation, route.dialect) == (operation, dialect)
        assert (
            dialect.read_request(operation, round_trip_json(call.body or call.query) | route.ids) == request
        )


@pytest.mark.parametrize(
    ("dialect", "module", "name"),
    [(V1, a2a_pb2, "name"), (V03_PROTO, a2a_v0_3_pb2, "grpc_v03")],
    ids=["1.0", "0.3"],
)
def test_official_protos_parse_all_encoded_values(dialect, module, name):
    rng = random.Random(3)
    methods = module.DESCRIPTOR.services_by_name["A2AService"].methods_by_name
    for operation in [op for op in ops.OPERATIONS if getattr(op, name) and op.request] * 20:
        method = methods[getattr(operation, name)]
        request = dialect.write_request(operation, protocol_samples.generate_request(rng, operation))
        ParseDict(request, method.input_type._concrete_class())
        if operation.streams:
            written = dialect.write_event(protocol_samples.generate_event(rng), final=True)
        else:
            written = dialect.write_result(operation, protocol_samples.generate_result(rng, operation))
        ParseDict(round_trip_json(written), method.output_type._concrete_class())


def test_the_official_models_accept_0_3_json_rpc():
    rng = random.Random(4)
    for operation in [op for op in ops.OPERATIONS if op is not ops.LIST] * 20:
        params = V03_JSONRPC.write_request(operation, protocol_samples.generate_request(rng, operation))
        types.A2ARequest.model_validate_json(jsonrpc.write_call(1, operation, V03_JSONRPC, params))
        event = V03_JSONRPC.write_event(protocol_samples.generate_event(rng))
        types.SendStreamingMessageSuccessResponse.model_validate_json(jsonrpc.write_result(1, event))


@pytest.mark.slow
@each_dialect
def test_corrupt_json_raises_only_protocol_errors(dialect):
    rng = random.Random(5)
    for _ in range(ROUNDS * 2):
        for operation in ops.OPERATIONS:
            params = round_trip_json(
                dialect.write_request(operation, protocol_samples.generate_request(rng, operation))
            )
            with suppress(errors.InvalidParams):
                dialect.read_request(operation, encode_raw(protocol_samples.corrupt_json(rng, params)))
        for operation in UNARY:
            result = round_trip_json(
                dialect.write_result(operation, protocol_samples.generate_result(rng, operation))
            )
            with suppress(errors.InvalidAgentResponse):
                dialect.read_result(operation, protocol_samples.corrupt_json(rng, result))
        body = write_rest_error(errors.InvalidParams("no", field="a", retry_after=1))
        assert isinstance(read_error(protocol_samples.corrupt_json(rng, body), 400), errors.A2AError)


@pytest.mark.parametrize(
    ("dialect", "params", "field"),
    [
        (V1, {}, "message"),
        (V1, build_send_params({"raw": "!!!"}), "message.parts[0].raw"),
        (V1, build_send_params({"text": "a"}, {"file": {"uri": "u"}}), "message.parts[1]"),
        (V1, build_send_params({"text": "a", "url": "u"}), "message.parts[0]"),
        (V1, build_send_params({"text": 5}), "message.parts[0].text"),
        (V1, build_send_params({"text": "a"}, role="user"), "message.role"),
        (V1, build_send_params({"text": "a"}, messageId=""), "message.messageId"),
        (
            V03_JSONRPC,
            build_send_params({"kind": "file", "file": {"bytes": "!"}}),
            "message.parts[0].file.bytes",
        ),
        (V03_JSONRPC, build_send_params({"kind": "video", "text": "a"}), "message.parts[0]"),
        (V03_JSONRPC, build_send_params() | {"configuration": {"blocking": "no"}}, "configuration.blocking"),
        (V03_PROTO, {"message": {"role": 1, "content": [{"text": []}]}}, "message.content[0].text"),
        (V03_PROTO, {"message": {"role": 1, "content": [{"data": {"a": 1}}]}}, "message.content[0]"),
    ],
)
def test_errors_use_the_field_path_of_the_request_dialect(dialect, params, field):
    with pytest.raises(errors.InvalidParams) as caught:
        dialect.read_request(ops.SEND, encode_raw(params))
    assert caught.value.field == field
    assert caught.value.message.startswith(field + ": ")


def test_every_protojson_variant_is_parsed():
    message = {"message_id": "m", "context_id": "c", "taskId": None, "role": 1}
    parts = [{"raw": "-_8", "media_type": "a/b"}, {"data": {"keep_me": None}}]
    params = {"message": message | {"parts": parts}, "configuration": {"history_length": "2"}, "future": 1}
    request = V1.read_request(ops.SEND, encode_raw(params))
    assert (request.message.context_id, request.message.role) == ("c", Role.USER)
    assert request.message.parts == [Part(raw=b"\xfb\xff", media_type="a/b"), Part(data={"keep_me": None})]
    assert request.configuration.history_length == 2


def test_the_go_bridges_params_are_read():
    parts = [{"text": "hi"}, {"url": "https://example.com/a", "mediaType": "a/b"}]
    request = V03_JSONRPC.read_request(
        ops.SEND, {"message": {"parts": parts}, "contextId": "c", "taskId": "t"}
    )
    assert (request.message.context_id, request.message.task_id, request.message.role) == (
        "c",
        "t",
        Role.USER,
    )
    assert request.message.parts == [Part(text="hi"), Part(url="https://example.com/a", media_type="a/b")]
    flat = {"taskId": "t", "url": "https://example.com", "authScheme": "Basic", "authCredentials": "x"}
    assert V03_JSONRPC.read_request(ops.CREATE_WEBHOOK, flat).authentication == PushAuthentication(
        "Basic", "x"
    )


@pytest.mark.parametrize(
    ("dialect", "configuration", "waits"),
    [(V03_JSONRPC, {}, True), (V03_PROTO, {}, False), (V03_PROTO, None, True), (V1, {}, True)],
)
def test_default_blocking_mode_depends_on_the_dialect(dialect, configuration, waits):
    request = dialect.read_request(
        ops.SEND, build_send_params({"text": "a"}) | {"configuration": configuration}
    )
    assert request.configuration.return_immediately is not waits


def compute_depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(compute_depth, value.values() if isinstance(value, dict) else value), default=0)


def test_depth_limit_is_exact_for_any_string_content():
    rng = random.Random(6)
    for _ in range(500):
        value = [[protocol_samples.generate_json_value(rng, 6) for _ in range(4)]]
        document, depth = json.dumps(value).encode(), compute_depth(value)
        assert wire.decode_json(document, max_depth=depth) == value
        with pytest.raises(errors.InvalidRequest, match="nested"):
            wire.decode_json(document, max_depth=depth - 1)


def count_values(value):
    if not isinstance(value, dict | list):
        return 1
    return 1 + (sum(map(count_values, value.values() if isinstance(value, dict) else value)) or 1)


def test_value_limit_is_exact_for_any_string_content():
    rng = random.Random(7)
    for _ in range(500):
        value = [protocol_samples.generate_json_value(rng, 6), ',"[,', {"a,": "\\", "": ""}]
        document, count = json.dumps(value).encode(), count_values(value)
        assert wire.decode_json(document, max_depth=64, max_values=count) == value
        with pytest.raises(errors.InvalidRequest, match="too many values"):
            wire.decode_json(document, max_depth=64, max_values=count - 1)


def test_value_limits_apply_and_data_is_exempt_from_the_member_limit():
    for element in (b"{},", b"0,", b'",",'):
        with pytest.raises(errors.InvalidRequest, match="too many values"):
            wire.decode_json(b"[" + element * 1000 + b"0]", max_values=1000)
    large_list = [0] * wire.MAX_PROTOCOL_MEMBERS
    assert V03_JSONRPC.read_request(ops.SEND, build_send_params({"data": large_list})).message.parts == [
        Part(data=large_list)
    ]
    for unknown in (large_list, json.loads("[" * 500 + "]" * 500)):
        with pytest.raises(errors.InvalidParams):
            V03_JSONRPC.read_request(ops.SEND, build_send_params({"text": "a"}, unknown=unknown))


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b'{"id": {}, "method', -32700),
        (b'{"method": "\xff"}', -32700),
        (b"[]", -32600),
        (b'{"params":' + b"[" * 100_000, -32600),
        (b'{"jsonrpc": "2.0", "id": true, "method": "GetTask"}', -32600),
        (b'{"jsonrpc": "1.0", "id": 1, "method": "GetTask"}', -32600),
        (b'\xef\xbb\xbf{"jsonrpc": "2.0", "id": 1, "method": "Nope"}', -32601),
    ],
    ids=range(8),
)
def test_invalid_envelope_raises_the_expected_error_code(body, code):
    with pytest.raises(errors.A2AError) as caught:
        jsonrpc.read_envelope(body, 64, 1000).resolve_method()
    assert caught.value.jsonrpc_code == code


@pytest.mark.parametrize("kind", [errors.TaskNotCancelable, errors.AgentNotFound, errors.LimitExceeded])
def test_errors_round_trip_on_each_binding(kind):
    error = kind("why", field="a.b", retry_after=2)
    for body in (
        json.loads(jsonrpc.write_error(1, error)),
        write_rest_error(error),
        write_rest_error(error, "0.3"),
    ):
        decoded = read_error(body)
        assert (type(decoded), decoded.message, decoded.field, decoded.retry_after) == (kind, "why", "a.b", 2)


def test_errors_without_details_fall_back_on_their_code_or_status():
    assert type(read_error({"error": {"code": -32001, "message": "gone"}})) is errors.TaskNotFound
    assert type(read_error({"error": {"code": -32600}}, 401)) is errors.Unauthenticated
    assert type(read_error({"message": "slow down"}, "RESOURCE_EXHAUSTED")) is errors.LimitExceeded
    assert read_error("Bad gateway", 502).message == "Bad gateway"


def test_check_version_accepts_only_supported_versions():
    for version in ("", " ", "1.0", "1.0.1", "0.3.0"):
        check_version(version)
    for version in ("1.7", "1", "0.2", "latest"):
        with pytest.raises(errors.VersionNotSupported):
            check_version(version)

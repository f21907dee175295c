"""Every binding and dialect, and webhooks: the server's CPU for one task."""

from functools import partial

import grpc
from a2a.compat.v0_3 import a2a_v0_3_pb2, a2a_v0_3_pb2_grpc
from a2a.types import a2a_pb2, a2a_pb2_grpc
from msgspec import json

from bridge.server.grpc_binding import AGENT_METADATA
from tests.bench.calls import (
    COMPLETED,
    build_message,
    decode_result,
    encode_request,
    expect_echo,
    get_agent_path,
    get_answer,
    join_artifact_text,
    make_unique_text,
)
from tests.bench.environment import API_KEY, BRIDGE
from tests.bench.load import repeat_calls_after_warm_up
from tests.bench.programs.hub import AGENTS
from tests.bench.row import Row
from tests.bench.webhooks import ALLOW_LOOPBACK, Receiver
from tests.bench.wide.sizes import HUB_TEXTS, MEGABYTE_TEXT, format_cost
from tests.bench.wire import WrongAnswer, expect
from tests.support.sockets import reserve_port

# Each of these sends the text, waits for the task to complete, and returns its answer.


async def _send_jsonrpc_0_3(connection, agent, text):
    sent = build_message(text, kind="message", role="user", parts=[{"kind": "text", "text": text}])
    body = encode_request("message/send", {"message": sent, "configuration": {"blocking": True}})
    task = decode_result(await connection.send_request("POST", f"{get_agent_path(agent)}/jsonrpc", body))
    expect(task["status"]["state"] == "completed", task)
    return join_artifact_text(task["artifacts"])


async def _send_rest(connection, agent, text):
    body = json.encode({"message": build_message(text)})
    reply = await connection.send_request("POST", f"{get_agent_path(agent)}/rest/message:send", body)
    return get_answer(json.decode(reply)["task"])


async def _send_rest_0_3(connection, agent, text):
    sent = build_message(text)
    sent["content"] = sent.pop("parts")
    body = json.encode({"message": sent, "configuration": {"blocking": True}})
    reply = await connection.send_request("POST", f"{get_agent_path(agent)}/rest/v1/message:send", body)
    return get_answer(json.decode(reply)["task"])


async def _call_grpc(stub, types, request, agent):
    metadata = (("x-api-key", API_KEY), (AGENT_METADATA, f"bench/{agent}"))
    try:
        task = (await stub.SendMessage(request, metadata=metadata)).task
    except grpc.RpcError as error:
        raise WrongAnswer(repr(error)) from None
    expect(types.TaskState.Name(task.status.state) == COMPLETED, task)
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


async def _send_grpc(stub, agent, text):
    sent = {"message_id": make_unique_text("message"), "role": "ROLE_USER", "parts": [{"text": text}]}
    return await _call_grpc(stub, a2a_pb2, a2a_pb2.SendMessageRequest(message=sent), agent)


async def _send_grpc_0_3(stub, agent, text):
    sent = {"message_id": make_unique_text("message"), "role": "ROLE_USER", "content": [{"text": text}]}
    request = a2a_v0_3_pb2.SendMessageRequest(request=sent, configuration={"blocking": True})
    return await _call_grpc(stub, a2a_v0_3_pb2, request, agent)


def _build_senders(dialect, server, channel, agent):
    """By binding: a function from text to answer."""
    caller = server.create_caller(agent, {"X-API-Key": API_KEY, "A2A-Version": dialect})
    if dialect == "0.3":
        return {
            "JSON-RPC": partial(_send_jsonrpc_0_3, caller.connection, agent),
            "REST": partial(_send_rest_0_3, caller.connection, agent),
            "gRPC": partial(_send_grpc_0_3, a2a_v0_3_pb2_grpc.A2AServiceStub(channel), agent),
        }
    return {
        "JSON-RPC": caller.fetch_answer,
        "REST": partial(_send_rest, caller.connection, agent),
        "gRPC": partial(_send_grpc, a2a_pb2_grpc.A2AServiceStub(channel), agent),
        "JSON-RPC stream": caller.fetch_streamed_answer,
    }


async def _check_echo(make_text, send):
    await expect_echo(send, make_text())


async def _measure_megabyte(send):
    answer = await send(MEGABYTE_TEXT)
    expect(answer == f"length {len(MEGABYTE_TEXT)}", answer)


async def _time_bindings(environment, dialect, seconds, hub, agents, checks):
    address = f"127.0.0.1:{reserve_port()}"
    server, figures = await environment.start_bridge(hub, bridge={"grpc_listen_address": address}), {}
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        senders = [_build_senders(dialect, server, channel, agent) for agent in agents]
        for size, check in checks.items():
            for binding in senders[0]:
                calls = [partial(check, each[binding]) for each in senders]
                figures |= format_cost(
                    f"{binding}, {size}", await repeat_calls_after_warm_up(calls, seconds / 4, server)
                )
    return figures


async def measure_bindings(environment, dialect, seconds):
    echoes = {size: partial(_check_echo, make_text) for size, make_text in HUB_TEXTS.items()}
    relayed = await _time_bindings(
        environment, dialect, seconds, await environment.start_hub(), AGENTS, echoes
    )
    megabyte = {"1 MB, scripted": _measure_megabyte}
    return relayed | await _time_bindings(environment, dialect, seconds, None, ["scripted"], megabyte)


async def measure_webhooks(environment, implementation, seconds):
    server = await environment.start_bridge(await environment.start_hub(), push=ALLOW_LOOPBACK)
    receiver, figures = await Receiver().start(environment), {}
    callers = [server.create_caller(agent) for agent in AGENTS]
    for size, make_text in HUB_TEXTS.items():
        calls = [
            partial(_check_echo, make_text, partial(receiver.fetch_answer, caller)) for caller in callers
        ]
        load = await repeat_calls_after_warm_up(calls, seconds / 2, server)
        figures |= format_cost(size, load) | {f"{size}: tasks a second": load.rate}
    return figures


BINDINGS = Row(
    "bindings",
    "A task on each binding and dialect; large is 14,000 characters",
    measure_bindings,
    ("1.0", "0.3"),
)
WEBHOOKS = Row("webhooks", "A task whose events go to a webhook, 32 callers", measure_webhooks, (BRIDGE,))

"""An agent on the official Python SDK, serving three bindings in 1.0 and 0.3. Prints its URL.

Each agent in this directory selects its behavior by the first word of the message:
    direct      returns a message and no task
    ask         requests input
    fail        fails
    hold DIR    emits "one ", then "two " once DIR/1 exists, then "three" once DIR/2 exists
    (other)     echoes the text in two chunks, and any other parts as a second artifact

With the arguments CERT KEY CA, this agent serves mutual TLS.
"""

import asyncio
import socket
import ssl
import sys
from pathlib import Path

import grpc
import uvicorn
from a2a.compat.v0_3 import a2a_v0_3_pb2_grpc
from a2a.compat.v0_3.grpc_handler import CompatGrpcHandler
from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, a2a_pb2_grpc
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.get_user_input()
        command, _, argument = text.partition(" ")
        if command == "direct":
            await event_queue.enqueue_event(new_text_message("no task needed"))
            return
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work(task.new_agent_message([Part(text="thinking")]))
        if command == "ask":
            await task.requires_input(task.new_agent_message([Part(text="Which colour?")]))
            return
        if command == "fail":
            await task.failed(task.new_agent_message([Part(text="It broke")]))
            return
        for index, chunk in enumerate(["one ", "two ", "three"] if command == "hold" else ["echo: ", text]):
            while command == "hold" and index and not Path(argument, str(index)).exists():
                await asyncio.sleep(0.01)
            await task.add_artifact([Part(text=chunk)], "answer", "answer", append=index > 0)
        if others := [part for part in context.message.parts if not part.HasField("text")]:
            await task.add_artifact(others, "others", "others")
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def build_card(description, interfaces):
    fields = {
        "name": "Echo",
        "description": description,
        "version": "1",
        "capabilities": {"streaming": True, "extendedAgentCard": True},
        "defaultInputModes": ["*/*"],
        "defaultOutputModes": ["*/*"],
        "skills": [{"id": "echo", "name": "Echo", "description": "Repeats", "tags": ["test"]}],
        "supportedInterfaces": [
            {"protocolBinding": binding, "url": url, "protocolVersion": version}
            for version in ("1.0", "0.3")
            for binding, url in interfaces.items()
        ],
    }
    return ParseDict(fields, AgentCard())


async def main(cert=None, key=None, ca=None):
    listener = socket.create_server(("127.0.0.1", 0))
    rpc = grpc.aio.server()
    if cert:
        pair = (Path(key).read_bytes(), Path(cert).read_bytes())
        credentials = grpc.ssl_server_credentials([pair], Path(ca).read_bytes(), require_client_auth=True)
        rpc_port = rpc.add_secure_port("127.0.0.1:0", credentials)
    else:
        rpc_port = rpc.add_insecure_port("127.0.0.1:0")
    url = f"{'https' if cert else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
    interfaces = {"JSONRPC": f"{url}/rpc", "HTTP+JSON": f"{url}/rest", "GRPC": f"127.0.0.1:{rpc_port}"}
    public = build_card("Public", interfaces)
    handler = DefaultRequestHandler(
        Executor(), InMemoryTaskStore(), public, extended_agent_card=build_card("Extended", interfaces)
    )
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), rpc)
    a2a_v0_3_pb2_grpc.add_A2AServiceServicer_to_server(CompatGrpcHandler(handler), rpc)
    await rpc.start()
    routes = [
        *create_agent_card_routes(public),
        *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
        *create_rest_routes(handler, enable_v0_3_compat=True, path_prefix="/rest"),
    ]
    tls = {"ssl_certfile": cert, "ssl_keyfile": key, "ssl_ca_certs": ca, "ssl_cert_reqs": ssl.CERT_REQUIRED}
    config = uvicorn.Config(Starlette(routes=routes), log_level="critical", **(tls if cert else {}))
    print(url, flush=True)
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

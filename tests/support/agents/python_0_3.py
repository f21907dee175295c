"""The agent of python_1.py on the last 0.3 release of the official Python SDK, with a pure 0.3 card."""

import asyncio
import socket
from pathlib import Path

import grpc
import uvicorn
from a2a import types, utils
from a2a.grpc.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from a2a.server import apps, request_handlers, tasks
from a2a.server.agent_execution import AgentExecutor


class Executor(AgentExecutor):
    async def execute(self, context, queue):
        text, build_message = context.get_user_input(), utils.new_agent_text_message
        if text == "direct":
            return await queue.enqueue_event(build_message("no task needed"))
        if context.current_task is None:
            await queue.enqueue_event(utils.new_task(context.message))
        updater = tasks.TaskUpdater(queue, context.task_id, context.context_id)
        await updater.start_work(build_message("thinking"))
        if text == "ask":
            return await updater.requires_input(build_message("Which colour?"), final=True)
        if text == "fail":
            return await updater.failed(build_message("It broke"))
        signal_directory = Path(text.removeprefix("hold ")) if text.startswith("hold ") else None
        for index, chunk in enumerate(["one ", "two ", "three"] if signal_directory else ["echo: ", text]):
            while signal_directory and index and not (signal_directory / str(index)).exists():
                await asyncio.sleep(0.01)
            await updater.add_artifact([types.TextPart(text=chunk)], "answer", "answer", append=index > 0)
        if attached := [part for part in context.message.parts if part.root.kind != "text"]:
            await updater.add_artifact(attached, "others", "others")
        return await updater.complete()

    async def cancel(self, context, queue):
        await tasks.TaskUpdater(queue, context.task_id, context.context_id).cancel()


async def main():
    listener, rpc = socket.create_server(("127.0.0.1", 0)), grpc.aio.server()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    card = types.AgentCard(
        name="Echo",
        description="Public",
        version="1",
        url=f"{url}/rpc",
        additional_interfaces=[
            {"transport": "HTTP+JSON", "url": url},
            {"transport": "GRPC", "url": f"127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"},
        ],
        capabilities={"streaming": True},
        default_input_modes=["*/*"],
        default_output_modes=["*/*"],
        skills=[],
    )
    handler = request_handlers.DefaultRequestHandler(Executor(), tasks.InMemoryTaskStore())
    add_A2AServiceServicer_to_server(request_handlers.GrpcHandler(card, handler), rpc)
    await rpc.start()
    app = apps.A2ARESTFastAPIApplication(card, handler).build()
    apps.A2AStarletteApplication(card, handler).add_routes_to_app(app, rpc_url="/rpc")
    print(url, flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="critical")).serve([listener])


if __name__ == "__main__":
    asyncio.run(main())

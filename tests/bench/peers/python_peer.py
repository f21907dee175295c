"""The peer on the official Python SDK: its database store, uvicorn on uvloop and httptools, and aiohttp."""

import asyncio
import hmac
import json
import secrets
import sys
from pathlib import Path

import aiohttp
import uvicorn
import uvloop
from a2a.helpers.proto_helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Part
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.responses import Response

SETTINGS = json.loads(Path(sys.argv[1]).read_text())
TAG_LENGTH = len("[a2a:12345678]")


class Hub:
    def __init__(self, session):
        self._session = session
        self._streams = {}
        self._listeners = []
        self._replies = {}

    async def fetch_reply(self, slug, text):
        url = SETTINGS["agents"][slug]
        if slug not in self._streams:
            self._streams[slug] = asyncio.create_task(self._open_stream(url))
        await self._streams[slug]
        tag = f"[a2a:{secrets.token_hex(4)}]"
        reply = self._replies[tag] = asyncio.get_running_loop().create_future()
        message = SETTINGS["envelope"] | {"msg": f"{text}\n\n{SETTINGS['instruction']} {tag}"}
        async with self._session.post(f"{url}/message", json={"structured_message": message}) as response:
            await response.read()
        return await reply

    async def _open_stream(self, url):
        response = await self._session.get(f"{url}/messages/stream")
        self._listeners.append(asyncio.create_task(self._read_stream(response)))

    async def _read_stream(self, response):
        async for line in response.content:
            if line.startswith(b"data:"):
                row = json.loads(line[5:])
                if row["sender"].startswith("agent:"):
                    text, tag = row["msg"][: -TAG_LENGTH - 1], row["msg"][-TAG_LENGTH:]
                    if reply := self._replies.pop(tag, None):
                        reply.set_result(text)


class Executor(AgentExecutor):
    def __init__(self, hub):
        self._hub = hub
        self._released = asyncio.Event()

    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        slug, text = context.call_context.state["headers"]["x-agent"], context.get_user_input()
        if slug == "scripted":
            await self._run_script(task, text)
        else:
            await task.add_artifact([Part(text=await self._hub.fetch_reply(slug, text))], name="answer")
        await task.complete()

    async def _run_script(self, task, text):
        word, _, count = text.partition(" ")
        if word == "release":
            self._released.set()
        if word == "held":
            await self._released.wait()
        if word not in ("chunks", "held"):
            await task.add_artifact([Part(text=f"length {len(text)}")], name="answer")
            return
        for index in range(int(count)):
            await task.add_artifact([Part(text=f"chunk {index} ")], "answer", append=index > 0)
            await asyncio.sleep(0)

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def add_authentication(app):
    key = SETTINGS["api_key"].encode()

    async def check_api_key(scope, receive, send):
        if not hmac.compare_digest(dict(scope["headers"]).get(b"x-api-key", b""), key):
            return await Response(status_code=401)(scope, receive, send)
        scope["headers"].append((b"x-agent", scope["path"].split("/")[-2].encode()))
        return await app(scope, receive, send)

    return check_api_key


async def open_store():
    # SQLite has one writer, so more connections would only wait for each other's locks.
    url = f"sqlite+aiosqlite:///{SETTINGS['database']}"
    engine = create_async_engine(url, pool_size=1, max_overflow=0, pool_timeout=600)

    @event.listens_for(engine.sync_engine, "connect")
    def configure_connection(connection, _):
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(f"PRAGMA synchronous = {SETTINGS['synchronous']}")

    store = DatabaseTaskStore(engine)
    await store.initialize()
    return store


async def main():
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {SETTINGS['hub_token']}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )
    card = AgentCard(name="Peer", capabilities=AgentCapabilities(streaming=True))
    handler = DefaultRequestHandler(Executor(Hub(session)), await open_store(), card)
    app = Starlette(routes=create_jsonrpc_routes(handler, "/projects/bench/agents/{slug}/jsonrpc"))
    config = uvicorn.Config(
        add_authentication(app), port=SETTINGS["port"], http="httptools", lifespan="off", log_level="warning"
    )
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main())

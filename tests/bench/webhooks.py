"""A webhook receiver on loopback."""

import asyncio

import httptools
from msgspec import json

from tests.bench.calls import expect_completed, get_streamed_artifacts, join_artifact_text

# The bridge's `push` section, which lets it reach the receiver.
ALLOW_LOOPBACK = {"allow_networks": ["127.0.0.1/32"]}


class _Protocol(asyncio.Protocol):
    def __init__(self, deliver):
        self.data_received = httptools.HttpRequestParser(self).feed_data
        self._deliver = deliver

    def connection_made(self, transport):
        self._transport = transport

    def on_message_begin(self):
        self._path = self._body = b""

    def on_url(self, piece):
        self._path += piece

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        self._transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        self._deliver(self._path.decode(), json.decode(self._body))


class Receiver:
    async def start(self, environment):
        self._inboxes = {}
        server = await asyncio.get_running_loop().create_server(
            lambda: _Protocol(self._deliver_event), "127.0.0.1"
        )
        environment.callback(server.close)
        self._url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return self

    async def fetch_answer(self, caller, text):
        """Start a task, and wait until its webhook has delivered the answer and the final status."""
        path, events = f"/{caller.agent}/{hash(text)}", []
        inbox = self._inboxes[path] = asyncio.Queue()
        await caller.start_task(text, taskPushNotificationConfig={"url": self._url + path, "token": "bench"})
        while not get_streamed_artifacts(events) or "statusUpdate" not in events[-1]:
            events.append(await inbox.get())
        del self._inboxes[path]
        expect_completed(events)
        return join_artifact_text(get_streamed_artifacts(events))

    def _deliver_event(self, path, event):
        self._inboxes[path].put_nowait(event)

"""A2A 1.0 calls over JSON-RPC, identical for every implementation, and the checks on their results."""

import itertools

from msgspec import json

from tests.bench.wire import expect

COMPLETED = "TASK_STATE_COMPLETED"

_serial = itertools.count()


def get_agent_path(agent):
    return f"/projects/bench/agents/{agent}"


def make_unique_text(text="Summarise the open incidents for the morning report"):
    """Append a serial number, so that another task's answer cannot match this one's."""
    return f"{text} #{next(_serial)}"


def build_message(text, **fields):
    return {
        "messageId": make_unique_text("message"),
        "role": "ROLE_USER",
        "parts": [{"text": text}],
        **fields,
    }


def encode_request(method, params):
    return json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def decode_result(body):
    reply = json.decode(body)
    expect("result" in reply, reply)
    return reply["result"]


def join_artifact_text(artifacts):
    return "".join(part["text"] for artifact in artifacts for part in artifact["parts"])


def get_answer(task):
    expect(task["status"]["state"] == COMPLETED, task)
    return join_artifact_text(task["artifacts"])


def decode_events(response):
    """Return the complete events that the stream has received so far."""
    lines = b"".join(response.chunks).split(b"\n")[:-1]
    return [decode_result(line[5:]) for line in lines if line.startswith(b"data:")]


async def read_first_event(response):
    while not (events := decode_events(response)):
        expect(not response.ended.done(), (response.status, response.chunks))
        await response.wait_for_data()
    expect("task" in events[0], events[0])
    return events[0]["task"]


def get_streamed_artifacts(events):
    return [event["artifactUpdate"]["artifact"] for event in events if "artifactUpdate" in event]


def expect_completed(events):
    expect(
        events and events[-1].get("statusUpdate", {}).get("status", {}).get("state") == COMPLETED, events[-1:]
    )


async def expect_echo(send, text):
    answer = await send(text)
    expect(answer == f"echo: {text}", answer)


class Caller:
    """One connection to one agent."""

    def __init__(self, connection, agent):
        self.connection, self.agent = connection, agent
        self._path = f"{get_agent_path(agent)}/jsonrpc"

    async def start_call(self, method, params):
        return await self.connection.start_request("POST", self._path, encode_request(method, params))

    async def call_method(self, method, params):
        return decode_result(await (await self.start_call(method, params)).read_body())

    async def send_message(self, text, configuration=None, **fields):
        params = {"message": build_message(text, **fields)}
        if configuration:
            params["configuration"] = configuration
        return (await self.call_method("SendMessage", params))["task"]

    async def start_task(self, text, **configuration):
        """Start a task without waiting for it."""
        return await self.send_message(text, {"returnImmediately": True, **configuration})

    async def open_stream(self, text):
        return await self.start_call("SendStreamingMessage", {"message": build_message(text)})

    async def check_echo(self, text=None, **fields):
        text = text or make_unique_text()
        task = await self.send_message(text, **fields)
        expect(get_answer(task) == f"echo: {text}", task)
        return task

    async def fetch_answer(self, text):
        return get_answer(await self.send_message(text))

    async def fetch_streamed_answer(self, text):
        response = await self.open_stream(text)
        await response.read_body()
        events = decode_events(response)
        expect_completed(events)
        return join_artifact_text(get_streamed_artifacts(events)[-1:])

    async def check_text_length(self, text):
        """Check that the scripted agent reports the length of `text`."""
        answer = await self.fetch_answer(text)
        expect(answer == f"length {len(text)}", answer)

"""Runs the scenario with the official Python SDK 0.3. Its arguments are those of `client_1.py`."""

import asyncio
import json
import sys
from uuid import uuid4

import grpc
import httpx
import jwt
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.utils.signing import create_signature_verifier

URL, KEY, BINDING, _, TEXT = sys.argv[1:]


class UnaryAuthInterceptor(grpc.aio.UnaryUnaryClientInterceptor):
    """Adds the API key, because this SDK has no option for gRPC credentials."""

    async def intercept_unary_unary(self, continuation, details, request):
        return await continuation(details._replace(metadata=grpc.aio.Metadata(("x-api-key", KEY))), request)


class StreamAuthInterceptor(grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = UnaryAuthInterceptor.intercept_unary_unary


def summarize_event(item):
    task, update = item
    if isinstance(update, types.TaskArtifactUpdateEvent):
        return update.artifact.parts[0].root.text
    return (update or task).status.state.value


def send_message(client, text, *parts, task_id=None):
    parts = [{"kind": "text", "text": text}, *parts]
    return client.send_message(
        types.Message(message_id=str(uuid4()), role="user", task_id=task_id, parts=parts)
    )


async def get_last_task(items):
    return [task async for task, _ in items][-1]


async def main():
    http = httpx.AsyncClient(trust_env=False, timeout=60, headers={"x-api-key": KEY})
    verify = create_signature_verifier(
        lambda kid, jku: jwt.PyJWKSet.from_dict(httpx.get(jku, trust_env=False).json())[kid], ["ES256"]
    )
    card = await A2ACardResolver(http, URL).get_agent_card(signature_verifier=verify)
    client, streaming, polling = (
        ClientFactory(
            ClientConfig(
                httpx_client=http,
                grpc_channel_factory=lambda url: grpc.aio.insecure_channel(
                    url, interceptors=[UnaryAuthInterceptor(), StreamAuthInterceptor()]
                ),
                supported_transports=[BINDING],
                **mode,
            )
        ).create(card)
        for mode in ({"streaming": False}, {}, {"streaming": False, "polling": True})
    )
    report = {}
    parts = {"kind": "data", "data": {"n": "one"}}, {"kind": "file", "file": {"uri": "https://example.com/a"}}
    completed_task = await get_last_task(
        send_message(client, TEXT, *parts, {"kind": "file", "file": {"bytes": "/wD+"}})
    )
    fetched_task = await client.get_task(types.TaskQueryParams(id=completed_task.id))
    text, data, file, attached = (part.root for part in fetched_task.artifacts[0].parts)
    assert attached.file.bytes == "/wD+"
    report["answer"] = [completed_task.status.state.value, text.text, data.data, file.file.uri]
    report["stream"] = [summarize_event(item) async for item in send_message(streaming, TEXT)]
    interrupted_task = await get_last_task(send_message(client, "ask"))
    resumed_task = await get_last_task(send_message(client, "this", task_id=interrupted_task.id))
    report["question"] = [interrupted_task.status.state.value, resumed_task.status.state.value]

    task_id = (await get_last_task(send_message(polling, "hold"))).id
    webhook = types.PushNotificationConfig(id="hook", url="http://127.0.0.1:1/hook")
    await client.set_task_callback(
        types.TaskPushNotificationConfig(task_id=task_id, push_notification_config=webhook)
    )
    stored_webhook = await client.get_task_callback(
        types.GetTaskPushNotificationConfigParams(id=task_id, push_notification_config_id="hook")
    )
    report["webhook"] = stored_webhook.push_notification_config.url

    events = streaming.resubscribe(types.TaskIdParams(id=task_id))
    await anext(events)
    await asyncio.sleep(0.1)  # long enough for several keep-alives
    canceled = await client.cancel_task(types.TaskIdParams(id=task_id))
    report["cancel"] = [canceled.status.state.value, [summarize_event(item) async for item in events][-1]]
    try:
        await client.get_task(types.TaskQueryParams(id="missing"))
    except Exception as error:
        report["missing"] = f"{type(error).__name__} {error}"
    report["extensions"] = [extension.uri for extension in (await client.get_card()).capabilities.extensions]
    print(json.dumps(report))


asyncio.run(main())

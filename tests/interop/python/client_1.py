"""Runs the scenario with the official Python SDK 1.x. Arguments: URL, key, binding, version, text."""

import asyncio
import json
import sys
from uuid import uuid4

import grpc
import httpx
import jwt
from a2a import types
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, ClientFactory
from a2a.utils.signing import create_signature_verifier
from google.protobuf.json_format import MessageToDict, ParseDict

URL, KEY, BINDING, VERSION, TEXT = sys.argv[1:]
AUTH_OPTIONS = {"context": ClientCallContext(service_parameters={"x-api-key": KEY})}


def get_state_name(status):
    return types.TaskState.Name(status.state).removeprefix("TASK_STATE_").lower().replace("_", "-")


def summarize_event(item):
    kind = item.WhichOneof("payload")
    return (
        item.artifact_update.artifact.parts[0].text
        if kind == "artifact_update"
        else get_state_name(getattr(item, kind).status)
    )


async def send_message(client, text, *parts, task_id="", **configuration):
    message = {
        "messageId": str(uuid4()),
        "role": "ROLE_USER",
        "taskId": task_id,
        "parts": [{"text": text}, *parts],
    }
    request = ParseDict({"message": message, "configuration": configuration}, types.SendMessageRequest())
    return [item async for item in client.send_message(request, **AUTH_OPTIONS)]


async def main():
    http = httpx.AsyncClient(trust_env=False, timeout=60)
    verify = create_signature_verifier(
        lambda kid, jku: jwt.PyJWKSet.from_dict(httpx.get(jku, trust_env=False).json())[kid], ["ES256"]
    )
    card = await A2ACardResolver(http, URL).get_agent_card(
        http_kwargs={"headers": {"x-api-key": KEY}}, signature_verifier=verify
    )
    interfaces = [entry for entry in card.supported_interfaces if entry.protocol_version.startswith(VERSION)]
    card.ClearField("supported_interfaces")
    card.supported_interfaces.extend(interfaces)
    client, streaming = (
        ClientFactory(
            ClientConfig(
                streaming=streams,
                httpx_client=http,
                grpc_channel_factory=grpc.aio.insecure_channel,
                supported_protocol_bindings=[BINDING],
            )
        ).create(card)
        for streams in (False, True)
    )
    report = {}
    [completed] = await send_message(
        client, TEXT, {"data": {"n": "one"}}, {"url": "https://example.com/a"}, {"raw": "/wD+"}
    )
    fetched_task = await client.get_task(types.GetTaskRequest(id=completed.task.id), **AUTH_OPTIONS)
    text, data, file, attached = fetched_task.artifacts[0].parts
    assert attached.raw == b"\xff\x00\xfe"
    report["answer"] = [get_state_name(completed.task.status), text.text, MessageToDict(data.data), file.url]
    report["stream"] = [summarize_event(item) for item in await send_message(streaming, TEXT)]
    [interrupted] = await send_message(client, "ask")
    [resumed] = await send_message(client, "this", task_id=interrupted.task.id)
    report["question"] = [get_state_name(interrupted.task.status), get_state_name(resumed.task.status)]

    [blocked] = await send_message(client, "hold", returnImmediately=True)
    task_id = blocked.task.id
    webhook = types.TaskPushNotificationConfig(task_id=task_id, id="hook", url="http://127.0.0.1:1/hook")
    await client.create_task_push_notification_config(webhook, **AUTH_OPTIONS)
    webhook_ids = {"task_id": task_id, "id": "hook"}
    stored_webhook = await client.get_task_push_notification_config(
        types.GetTaskPushNotificationConfigRequest(**webhook_ids), **AUTH_OPTIONS
    )
    report["webhook"] = stored_webhook.url
    await client.delete_task_push_notification_config(
        types.DeleteTaskPushNotificationConfigRequest(**webhook_ids), **AUTH_OPTIONS
    )
    remaining = await client.list_task_push_notification_configs(
        types.ListTaskPushNotificationConfigsRequest(task_id=task_id), **AUTH_OPTIONS
    )
    assert not remaining.configs

    events = streaming.subscribe(types.SubscribeToTaskRequest(id=task_id), **AUTH_OPTIONS)
    await anext(events)
    await asyncio.sleep(0.1)  # long enough for several keep-alives
    canceled = await client.cancel_task(types.CancelTaskRequest(id=task_id), **AUTH_OPTIONS)
    report["cancel"] = [get_state_name(canceled.status), [summarize_event(item) async for item in events][-1]]
    try:
        await client.get_task(types.GetTaskRequest(id="missing"), **AUTH_OPTIONS)
    except Exception as error:
        report["missing"] = f"{type(error).__name__} {error}"
    if VERSION == "1.0":
        page = await client.list_tasks(
            types.ListTasksRequest(context_id=fetched_task.context_id), **AUTH_OPTIONS
        )
        assert [task.id for task in page.tasks] == [fetched_task.id]
    extended = await client.get_extended_agent_card(types.GetExtendedAgentCardRequest(), **AUTH_OPTIONS)
    report["extensions"] = [entry.uri for entry in extended.capabilities.extensions]
    print(json.dumps(report))


asyncio.run(main())

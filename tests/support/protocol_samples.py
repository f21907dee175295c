"""Seeded random A2A values."""

from datetime import UTC, datetime

from bridge.protocol import operations as ops
from bridge.protocol.model import (
    Artifact,
    ArtifactUpdate,
    Message,
    Part,
    PushAuthentication,
    PushConfig,
    Role,
    StatusUpdate,
    Task,
    TaskState,
    TaskStatus,
)
from bridge.protocol.requests import (
    ListTasksRequest,
    PushConfigRequest,
    SendConfiguration,
    SendRequest,
    TaskPage,
    TaskRequest,
)

TEXTS = [
    "",
    "plain",
    'a "quote" and \\',
    "[{[{",
    "line\u2028break\n",
    "snake_case",
    "日本語 🙂",
    '"task_id":',
]


def generate_json_value(rng, depth=3):
    leaves = [None, True, 0, -7, 1.5, 2**53 + 1, 10**30, *TEXTS]
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(leaves)
    if rng.random() < 0.5:
        return [generate_json_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {rng.choice(TEXTS): generate_json_value(rng, depth - 1) for _ in range(rng.randrange(3))}


def generate_metadata(rng):
    return rng.choice([None, {"some_key": generate_json_value(rng), "role": 1, "raw": "-_"}])


def generate_id(rng):
    return f"id-{rng.randrange(1000)}"


def generate_part(rng):
    file = {"filename": rng.choice(["", "a b.txt"]), "media_type": rng.choice(["", "image/png"])}
    content = rng.choice(
        [
            {"text": rng.choice(TEXTS)},
            {"data": generate_json_value(rng)},
            {"raw": rng.randbytes(rng.randrange(9)), **file},
            {"url": "https://example.com/file", **file},
        ]
    )
    return Part(**content, metadata=generate_metadata(rng))


def generate_list(generate_item, rng, min_count=0):
    return [generate_item(rng) for _ in range(rng.randint(min_count, 3))]


def generate_message(rng):
    return Message(
        role=rng.choice(list(Role)),
        parts=generate_list(generate_part, rng, 1),
        message_id=generate_id(rng),
        context_id=rng.choice(["", generate_id(rng)]),
        task_id=rng.choice(["", generate_id(rng)]),
        metadata=generate_metadata(rng),
        extensions=tuple(generate_list(generate_id, rng)),
    )


def generate_artifact(rng):
    return Artifact(
        generate_id(rng),
        generate_list(generate_part, rng, 1),
        name=rng.choice(TEXTS),
        metadata=generate_metadata(rng),
    )


def generate_status(rng):
    return TaskStatus(
        rng.choice(list(TaskState)), rng.choice([None, generate_message(rng)]), "2026-01-02T03:04:05.678Z"
    )


def generate_task(rng):
    return Task(
        generate_id(rng),
        generate_status(rng),
        generate_id(rng),
        generate_list(generate_artifact, rng),
        generate_list(generate_message, rng),
        generate_metadata(rng),
    )


def generate_event(rng):
    return rng.choice(
        [
            generate_task(rng),
            generate_message(rng),
            StatusUpdate(generate_id(rng), generate_id(rng), generate_status(rng), generate_metadata(rng)),
            ArtifactUpdate(
                generate_id(rng),
                generate_id(rng),
                generate_artifact(rng),
                rng.random() < 0.5,
                rng.random() < 0.5,
            ),
        ]
    )


def generate_webhook(rng, task_id="task-1"):
    authentication = rng.choice([None, PushAuthentication("Bearer", "s3cret")])
    return PushConfig(
        "https://example.com/hook", generate_id(rng), task_id, rng.choice(TEXTS), authentication
    )


def generate_request(rng, operation):
    if operation.request is SendRequest:
        configuration = SendConfiguration(
            return_immediately=rng.random() < 0.5,
            history_length=rng.choice([None, 3]),
            accepted_output_modes=rng.choice([(), ("text/plain",)]),
            task_push_notification_config=rng.choice([None, generate_webhook(rng, "")]),
        )
        return SendRequest(generate_message(rng), configuration, generate_metadata(rng))
    after = datetime(2026, 1, 2, tzinfo=UTC)
    return {
        ops.GET: TaskRequest(generate_id(rng), rng.choice([None, 2])),
        ops.CANCEL: TaskRequest(generate_id(rng)),
        ops.SUBSCRIBE: TaskRequest(generate_id(rng)),
        ops.LIST: ListTasksRequest(generate_id(rng), rng.choice(list(TaskState)), after, 5, "token", 1, True),
        ops.CREATE_WEBHOOK: generate_webhook(rng),
        ops.GET_WEBHOOK: PushConfigRequest(generate_id(rng), generate_id(rng)),
        ops.DELETE_WEBHOOK: PushConfigRequest(generate_id(rng), generate_id(rng)),
        ops.LIST_WEBHOOKS: PushConfigRequest(generate_id(rng)),
        ops.EXTENDED_CARD: None,
    }[operation]


def generate_result(rng, operation):
    return {
        ops.SEND: rng.choice([generate_task(rng), generate_message(rng)]),
        ops.GET: generate_task(rng),
        ops.CANCEL: generate_task(rng),
        ops.LIST: TaskPage(generate_list(generate_task, rng), rng.choice(["", "next"]), 50, rng.randrange(3)),
        ops.CREATE_WEBHOOK: generate_webhook(rng),
        ops.GET_WEBHOOK: generate_webhook(rng),
        ops.LIST_WEBHOOKS: generate_list(generate_webhook, rng),
        ops.DELETE_WEBHOOK: None,
        ops.EXTENDED_CARD: {"name": "agent", "params": {"snake_case": None}},
    }[operation]


def corrupt_json(rng, value):
    """Return a copy of the JSON `value` with one member replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return generate_json_value(rng)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = corrupt_json(rng, value[key])
    return copy

"""Webhook registrations. Each row is also its own outbox: a cursor into the task's events."""

import msgspec
from msgspec import Struct

from bridge.protocol.errors import InvalidParams
from bridge.protocol.model import FINAL_STATES, PushConfig
from bridge.store import events, rows, tasks
from bridge.store.cipher import SecretCipher
from bridge.store.tasks import TaskKey
from bridge.store.transaction import Transaction


class Registration(Struct):
    id: str
    dialect: str
    encrypted_config: bytes
    # The maximum number of webhooks for the task. 0 means no limit.
    limit: int
    # The traceparent of the request that registered it.
    trace: str = ""


class _Registrant(Struct, omit_defaults=True):
    """Stored in the same JSON object as the `PushConfig`."""

    # The `Caller.credential` of the request that registered the webhook. Absent in format 1.
    caller_credential: str = ""


def encrypt_config(cipher: SecretCipher, config: PushConfig, caller_credential: str = "") -> bytes:
    """Encrypt all of `config`, because the URL often contains a secret too."""
    fields = msgspec.to_builtins(config) | msgspec.to_builtins(_Registrant(caller_credential))
    return cipher.encrypt(msgspec.json.encode(fields), f"webhook {config.task_id}")


def decrypt_config(cipher: SecretCipher, task_id: str, ciphertext: bytes) -> PushConfig:
    return msgspec.json.decode(cipher.decrypt(ciphertext, f"webhook {task_id}"), type=PushConfig)


def decrypt_caller_credential(cipher: SecretCipher, task_id: str, ciphertext: bytes) -> str:
    return msgspec.json.decode(
        cipher.decrypt(ciphertext, f"webhook {task_id}"), type=_Registrant
    ).caller_credential


def register_webhook(
    txn: Transaction, key: TaskKey, webhook: Registration, *, replay_outcome: bool = False
) -> None:
    """Register `webhook` for subsequent events. Registering an id again updates it and keeps its cursor.

    With `replay_outcome`, a task that has already ended or paused also delivers the events since its
    previous status, because a caller cannot order its registration before the end of the task.
    """
    task = tasks.lock_task(txn, key)
    [(other_count,)] = txn.fetch_all(
        "SELECT count(*) FROM bridge_webhooks WHERE task_id = ? AND id <> ?", key.id, webhook.id
    )
    if 0 < webhook.limit <= other_count:
        raise InvalidParams(f"A task can have at most {webhook.limit} webhooks")
    if replay_outcome and task.state in FINAL_STATES:
        outcome_seq = events.find_status_seq(txn, key.id)
        _upsert_webhook(
            txn, key.id, webhook, events.find_status_seq(txn, key.id, before=outcome_seq), txn.now
        )
        txn.notify_local(events.WEBHOOKS_DUE)
    else:
        _upsert_webhook(txn, key.id, webhook, task.last_seq, None)


def register_from_start(txn: Transaction, task_id: str, webhook: Registration) -> None:
    _upsert_webhook(txn, task_id, webhook, 0, txn.now)
    txn.notify_local(events.WEBHOOKS_DUE)


def list_configs(txn: Transaction, key: TaskKey) -> list[tuple[str, bytes]]:
    tasks.get_task_row(txn, key)
    return txn.fetch_all("SELECT id, config FROM bridge_webhooks WHERE task_id = ? ORDER BY id", key.id)


def delete_webhook(txn: Transaction, key: TaskKey, webhook_id: str) -> None:
    tasks.lock_task(txn, key)
    txn.buffer_statement("DELETE FROM bridge_webhooks WHERE task_id = ? AND id = ?", key.id, webhook_id)


def _upsert_webhook(
    txn: Transaction, task_id: str, webhook: Registration, delivered_seq: int, due_at: int | None
) -> None:
    txn.buffer_statement(
        """INSERT INTO bridge_webhooks (task_id, id, dialect, config, trace, delivered_seq, due_at)
        VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (task_id, id)
        DO UPDATE SET dialect = excluded.dialect, config = excluded.config, trace = excluded.trace,
        attempts = 0, due_at = CASE WHEN bridge_webhooks.due_at > ? THEN ? ELSE bridge_webhooks.due_at END""",
        task_id,
        webhook.id,
        webhook.dialect,
        webhook.encrypted_config,
        webhook.trace,
        delivered_seq,
        due_at,
        txn.now,
        txn.now,
    )
    task = rows.get_task(txn, task_id)
    task.has_webhooks = 1
    rows.save_task(txn, task)

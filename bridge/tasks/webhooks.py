"""Creates, reads and deletes a task's webhook configurations."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import InvalidParams, TaskNotFound
from bridge.protocol.model import PushAuthentication, PushConfig
from bridge.protocol.requests import PushConfigRequest
from bridge.store import webhooks
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.tasks import TaskKey
from bridge.store.webhooks import Registration
from bridge.tasks.access import build_task_key, check_id
from bridge.tasks.backend_registry import BackendRegistry

MAX_FIELD_LENGTH = 8192

# Raises `InvalidParams` for a URL that deliveries may not reach.
CheckUrl = Callable[[str], Awaitable[None]]


class WebhookService:
    def __init__(
        self, db: Database, cipher: SecretCipher, backends: BackendRegistry, guard: CheckUrl
    ) -> None:
        self._db = db
        self._cipher = cipher
        self._backends = backends
        self._guard = guard

    async def create_config(
        self,
        snapshot: Snapshot,
        caller: Caller,
        agent: AgentRef,
        config: PushConfig,
        dialect: str,
        trace: str = "",
    ) -> PushConfig:
        key = self._build_task_key(snapshot, caller, agent, config.task_id)
        registration = await self.build_registration(snapshot, caller, config, dialect, trace)
        await self._db.write(partial(webhooks.register_webhook, replay_outcome=True), key, registration)
        return _redact_secrets(replace(config, id=registration.id))

    async def get_config(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: PushConfigRequest
    ) -> PushConfig:
        """If `request.id` is empty, which 0.3 allows, return the task's first webhook."""
        for config in await self.list_configs(snapshot, caller, agent, request):
            if request.id in ("", config.id):
                return config
        raise TaskNotFound(f"Task {request.task_id} has no such webhook")

    async def list_configs(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: PushConfigRequest
    ) -> list[PushConfig]:
        key = self._build_task_key(snapshot, caller, agent, request.task_id)
        configs = []
        for _, ciphertext in await self._db.read(webhooks.list_configs, key):
            with suppress(DecryptionError):  # encrypted with a key that has been replaced
                configs.append(_redact_secrets(webhooks.decrypt_config(self._cipher, key.id, ciphertext)))
        return configs

    async def delete_config(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: PushConfigRequest
    ) -> None:
        key = self._build_task_key(snapshot, caller, agent, request.task_id)
        if not request.id:
            raise InvalidParams("The webhook's id is required", field="id")
        check_id(request.id, "id")
        await self._db.write(webhooks.delete_webhook, key, request.id)

    async def build_registration(
        self, snapshot: Snapshot, caller: Caller, config: PushConfig, dialect: str, trace: str
    ) -> Registration:
        check_id(config.id, "id")
        authentication = config.authentication or PushAuthentication()
        fields = {
            "url": config.url,
            "token": config.token,
            "authentication": authentication.scheme + authentication.credentials,
        }
        for field, value in fields.items():
            if len(value) > MAX_FIELD_LENGTH or not value.isprintable():
                text = f"The webhook's {field} must be at most {MAX_FIELD_LENGTH} printable characters"
                raise InvalidParams(text, field=field)
        await self._guard(config.url)
        # Derive the id from the URL, so that an inline webhook repeated in a follow-up is registered once.
        webhook_id = config.id or hashlib.sha256(f"{config.task_id} {config.url}".encode()).hexdigest()[:32]
        ciphertext = webhooks.encrypt_config(self._cipher, replace(config, id=webhook_id), caller.credential)
        return Registration(webhook_id, dialect, ciphertext, snapshot.limits.webhooks_per_task, trace)

    def _build_task_key(self, snapshot: Snapshot, caller: Caller, agent: AgentRef, task_id: str) -> TaskKey:
        return build_task_key(self._backends, snapshot, caller, agent, task_id, "taskId")


def _redact_secrets(config: PushConfig) -> PushConfig:
    authentication = config.authentication and PushAuthentication(config.authentication.scheme)
    return replace(config, token="", authentication=authentication)

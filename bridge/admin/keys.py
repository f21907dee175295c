"""Creates, lists and revokes partners' API keys."""

import re
import secrets
from collections.abc import Callable
from hashlib import sha256

from msgspec.structs import replace

from bridge.admin.errors import AdminError, Conflict, NotFound
from bridge.admin.model import CreatedKey, KeyRequest, KeySummary
from bridge.admin.operators import Operator, Role
from bridge.admin.stored_keys import KeyStore, StoredKey
from bridge.admin.times import get_wall_time_ms
from bridge.auth.policy import SHARED_KEY, Policy, compute_digest, compute_fingerprint
from bridge.config.checks import check_named_key
from bridge.config.errors import ConfigError
from bridge.config.manager import PLACEHOLDER_NAME, ConfigManager
from bridge.config.missing_settings import list_missing_settings
from bridge.config.paths import replace_settings
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
from bridge.store.transaction import Transaction

KEY_PREFIX = "a2a_"
KEY_BYTES = 32
# All stored keys are one value, which each replica polls.
MAX_STORED_KEYS = 1000
PLAYGROUND_PREFIX = "console."

_SECRET_PATTERN = re.compile(rf"{KEY_PREFIX}[\w-]{{43}}")


class KeyManager:
    def __init__(self, db: Database, cipher: SecretCipher, manager: ConfigManager, store: KeyStore) -> None:
        self._db = db
        self._cipher = cipher
        self._manager = manager
        self._store = store

    def list_keys(self) -> list[KeySummary]:
        auth, yaml_auth = self._manager.live.current.auth, self._manager.yaml_snapshot.auth
        keys = [
            KeySummary(_compute_id(key.key, key.key_sha256), key.name, f"key:{key.name}", "yaml", key.agents)
            for key in yaml_auth.api_keys
        ]
        if (auth.api_key or auth.api_key_sha256) and not auth.scheme.startswith("hub"):
            key_id = _compute_id(auth.api_key, auth.api_key_sha256)
            is_from_yaml = key_id == _compute_id(yaml_auth.api_key, yaml_auth.api_key_sha256)
            keys.insert(
                0, KeySummary(key_id, SHARED_KEY.name, SHARED_KEY.id, "yaml" if is_from_yaml else "hub")
            )
        return keys + [_build_summary(key) for key in self._store.keys]

    async def create_key(self, operator: Operator, request: KeyRequest) -> CreatedKey:
        if request.name.startswith(PLAYGROUND_PREFIX):
            raise AdminError(f"name must not start with {PLAYGROUND_PREFIX!r}, which the playground uses")
        if request.name == PLACEHOLDER_NAME:
            raise AdminError(f"name must not be {PLACEHOLDER_NAME!r}, which is reserved")
        await self._store.load_keys()
        caller = f"key:{request.name}"
        # Keys of one name are one caller, so the new key could read that caller's tasks.
        is_existing = any(key.caller == caller for key in self.list_keys()) or await self._db.read(
            _has_stored_data, caller
        )
        if request.rotate:
            self._check_rotation(operator, request.name, is_existing)
        elif is_existing:
            raise _build_name_conflict(request.name)
        secret = _generate_secret()
        key = replace(
            self._build_key(operator, request.name, secret),
            agents=request.agents,
            answer_only=request.answer_only,
        )
        try:
            check_named_key(key.build_setting(), "key")
        except ConfigError as error:
            raise AdminError(str(error).removeprefix("key.")) from None
        if key.agents is None and any(
            each.caller == caller and each.agents is not None for each in self.list_keys()
        ):
            raise AdminError(f"agents is required, since another key named {key.name!r} lists its agents")
        if await self._add_key(key, allows_same_name=request.rotate) is not key:
            raise _build_name_conflict(request.name)
        return self._build_created_key(key, secret)

    async def get_playground_key(self, operator: Operator) -> CreatedKey | None:
        """Return the key of `operator`, which is created on first use, or None if callers send no key."""
        policy = Policy(self._manager.live.current)
        if not policy.needs_secret:
            if not policy.needs_certificate:
                # All callers are `anonymous`, so a follow-up or a cancellation can return any task's content.
                operator.require_role(Role.CONTENT_READER, "anonymous_playground")
            return None
        name = build_playground_name(operator)
        key = next((key for key in self._store.keys if key.name == name), None)
        if key is None:
            secret = _generate_secret()
            encrypted_secret = self._cipher.encrypt(secret.encode(), f"key {name}")
            new_key = replace(self._build_key(operator, name, secret), encrypted_secret=encrypted_secret)
            if (key := await self._add_key(new_key, allows_same_name=False)) is new_key:
                operator.write_audit_log("create_key", key_name=name, key_id=_compute_stored_id(key))
        return self._build_created_key(
            key, self._cipher.decrypt(key.encrypted_secret or b"", f"key {name}").decode()
        )

    def replace_secret_with_id(self, text: str) -> str:
        """Return the key's id if `text` is a secret, which no log or error may contain, or else `text`."""
        key_id, keys = _compute_id(text, ""), self.list_keys()
        if any(key.name == text for key in keys):
            return text
        return key_id if _SECRET_PATTERN.fullmatch(text) or any(key.id == key_id for key in keys) else text

    async def revoke_keys(self, name_or_id: str) -> list[KeySummary]:
        def is_selected(key: StoredKey) -> bool:
            return name_or_id in (key.name, _compute_stored_id(key))

        # Revoking only the stored keys of such a name would leave the caller its access.
        for key in self.list_keys():
            if key.source != "admin" and name_or_id in (key.name, key.id):
                location = "the YAML" if key.source == "yaml" else "the Hub's settings"
                raise Conflict(f"The key {key.id} ({key.name}) is in {location}. Remove it there")
        previous_keys = await self._store.update_keys(lambda keys: self._remove_keys(keys, is_selected))
        if revoked_keys := [_build_summary(key) for key in previous_keys if is_selected(key)]:
            return revoked_keys
        raise NotFound(f"No key has the name or id {name_or_id}")

    async def enable_keys(self, name_or_id: str | None) -> list[KeySummary]:
        """Enable the matching keys that a restore has disabled. None matches all of them."""

        def is_selected(key: StoredKey) -> bool:
            return key.is_disabled and name_or_id in (None, key.name, _compute_stored_id(key))

        previous_keys = await self._store.update_keys(
            lambda keys: [replace(key, is_disabled=False) if is_selected(key) else key for key in keys]
        )
        if enabled_keys := [replace(key, is_disabled=False) for key in previous_keys if is_selected(key)]:
            return list(map(_build_summary, enabled_keys))
        raise NotFound(
            f"No disabled key has the name or id {name_or_id}" if name_or_id else "No key is disabled"
        )

    def _remove_keys(
        self, keys: list[StoredKey], is_selected: Callable[[StoredKey], bool]
    ) -> list[StoredKey]:
        """Return `keys` without the selected ones.

        If a client certificate alone would then authenticate, add a placeholder whose secret is discarded.
        """
        remaining_keys = [key for key in keys if not is_selected(key)]
        if self._needs_secret(keys) and not self._needs_secret(remaining_keys):
            revoked_key = next(filter(is_selected, keys))
            digest = secrets.token_hex(sha256().digest_size)
            remaining_keys.append(
                replace(revoked_key, name=PLACEHOLDER_NAME, sha256=digest, is_disabled=False)
            )
        return remaining_keys

    def _needs_secret(self, stored_keys: list[StoredKey]) -> bool:
        snapshot = self._manager.pushed_snapshot
        api_keys = snapshot.auth.api_keys + tuple(key.build_setting() for key in stored_keys)
        return Policy(replace_settings(snapshot, {"auth.api_keys": api_keys})).needs_secret

    def _check_rotation(self, operator: Operator, name: str, is_existing: bool) -> None:
        operator.require_role(Role.CONTENT_READER, "rotate_key", key_name=name)
        if not is_existing:
            raise NotFound(f"There is no caller key:{name} whose key could be rotated")
        if any(key.name == name and key.hub_user for key in self._manager.yaml_snapshot.auth.api_keys):
            raise Conflict(
                f"The key {name} has a hub_user, but a stored key acts as hub.user. Rotate it in the YAML"
            )

    async def _add_key(self, key: StoredKey, *, allows_same_name: bool) -> StoredKey:
        """Return `key` if it was stored, or else the stored key that has its name."""

        def find_conflicting_key(keys: list[StoredKey]) -> StoredKey | None:
            return None if allows_same_name else next((each for each in keys if each.name == key.name), None)

        self._check_key_is_usable(key)
        previous_keys = await self._store.update_keys(
            lambda keys: keys if find_conflicting_key(keys) else [*keys, key]
        )
        return find_conflicting_key(previous_keys) or key

    def _check_key_is_usable(self, key: StoredKey) -> None:
        snapshot = self._manager.live.current
        if not Policy(snapshot).needs_secret:
            raise Conflict(
                "Callers send no key: auth.scheme is none, or a client certificate is the credential"
            )
        if len(self._store.keys) >= MAX_STORED_KEYS:
            raise Conflict(f"At most {MAX_STORED_KEYS} keys can be stored. Revoke one, or use auth.oidc")
        # A setting that only keys require would otherwise make every replica fail `/readyz`.
        with_key = replace_settings(snapshot, {"auth.api_keys": (key.build_setting(),)})
        if missing_settings := set(list_missing_settings(with_key)) - set(list_missing_settings(snapshot)):
            raise Conflict(f"An API key requires these settings. {'. '.join(sorted(missing_settings))}")

    def _build_key(self, operator: Operator, name: str, secret: str) -> StoredKey:
        return StoredKey(name, sha256(secret.encode()).hexdigest(), get_wall_time_ms(self._db), operator.id)

    def _build_created_key(self, key: StoredKey, secret: str) -> CreatedKey:
        is_bearer = self._manager.live.current.auth.scheme == "bearer"
        header = f"Authorization: Bearer {secret}" if is_bearer else f"X-API-Key: {secret}"
        return CreatedKey(_build_summary(key), secret, header)


def build_playground_name(operator: Operator) -> str:
    """Return the name of the key and of the client certificate with which `operator` calls agents."""
    label = re.sub(r"[^\w.@-]", "-", operator.name, flags=re.ASCII)[:32]
    return f"{PLAYGROUND_PREFIX}{label}.{sha256(operator.id.encode()).hexdigest()[:16]}"


def _generate_secret() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(KEY_BYTES)


def _compute_id(secret: str, hex_digest: str) -> str:
    return compute_fingerprint(compute_digest(secret, hex_digest))


def _compute_stored_id(key: StoredKey) -> str:
    return _compute_id("", key.sha256)


def _build_summary(key: StoredKey) -> KeySummary:
    return KeySummary(
        _compute_stored_id(key),
        key.name,
        f"key:{key.name}",
        "admin",
        key.agents,
        key.created_at,
        key.created_by,
        key.is_disabled,
    )


def _build_name_conflict(name: str) -> Conflict:
    return Conflict(
        f"The caller key:{name} already exists, and a key with its name could read its tasks. "
        "Choose another name, or use the rotate option to give that caller a new key"
    )


def _has_stored_data(txn: Transaction, caller: str) -> bool:
    """A private agent, with its memory, can outlast the tasks of `caller`."""
    return any(
        txn.fetch_one(f"SELECT 1 FROM {table} WHERE owner = ? LIMIT 1", caller)
        for table in ("bridge_tasks", "bridge_provisions")
    )

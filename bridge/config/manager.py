"""Synchronizes the live snapshot with the YAML file, the Hub's pushed settings and other replicas."""

import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from twisted.internet.defer import DeferredLock
from twisted.internet.threads import deferToThread
from txaio.tx import make_logger

from bridge.config import overlay_file
from bridge.config.addresses import is_loopback, split_address
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.loader import Bootstrap
from bridge.config.overlay import Overlay, apply_overlay, parse_push
from bridge.config.paths import get_setting, replace_settings
from bridge.config.snapshot import ApiKey, Snapshot
from bridge.protocol.errors import Unavailable

log = make_logger()

# A reload preserves the current values of these settings, so the snapshot always has the effective values.
RESTART_REQUIRED_SETTINGS = (
    "bridge.listen_address",
    "bridge.grpc_listen_address",
    "bridge.tls",
    "cards.signing_key",
    "hub.endpoint",
    "hub.user",
    "hub.user_id",
    "hub.signing_key",
    "hub.signing_key_secret",
    "local_agents",
    "agent_host",
    "plugin",
    "replies.concurrent_reads",
    "state.database",
    "state.key_file",
    "state.lease",
    "state.query_timeout",
    "logging.format",
    "admin",
)
# A key with no known secret. While any key exists, a client certificate alone does not authenticate.
PLACEHOLDER_NAME = "revoked-placeholder"
# These settings control access to a server that requires no credential.
_LISTENER_SETTINGS = {"bridge.listen_address", "bridge.grpc_listen_address", "bridge.tls"}
_CERTIFICATE_ONLY_WARNING = (
    "auth.scheme: the YAML no longer has a key or an issuer, and until a restart callers still need a key. "
    "Set auth.scheme to apiKey to keep that, or to none to accept a client certificate alone"
)


class OverlayStore(Protocol):
    """Stores the encoded overlay in the database. Both methods raise Unavailable."""

    async def load_overlay(self) -> str | None: ...

    async def save_overlay(self, text: str) -> None: ...


class ConfigManager:
    """If an update fails, the previous snapshot remains active."""

    def __init__(self, load: Callable[[], Bootstrap], path: str = "") -> None:
        """Raises ConfigError. `live` has only the YAML settings until `restore_overlay` is called."""
        self._load_bootstrap = load
        # The YAML file, if there is one.
        self.path = path
        self._bootstrap, self.warnings, self.yaml_document = load()
        self.live = LiveConfig(self._bootstrap)
        self._overlay = Overlay()
        self._stored_keys: tuple[ApiKey, ...] = ()
        self._store: OverlayStore | None = None
        self._file: Path | None = None
        self._listen_url = ""
        # Informational messages about effective settings that differ from what an admin might expect.
        self.notices: list[str] = []
        self._url_error = ""
        self._file_error = ""
        self._lock = DeferredLock()
        # Each can reject a reloaded YAML with ConfigError.
        self.reload_checks: list[Callable[[Snapshot], None]] = []

    @property
    def errors(self) -> list[str]:
        """Configuration errors that the operator must fix."""
        return [error for error in (self._url_error, self._file_error) if error]

    @property
    def yaml_snapshot(self) -> Snapshot:
        """The settings without the Hub's overlay and the stored keys."""
        return self._bootstrap

    @property
    def pushed_snapshot(self) -> Snapshot:
        """`yaml_snapshot` with the Hub's overlay."""
        return apply_overlay(self._bootstrap, self._overlay).snapshot

    def set_stored_keys(self, keys: tuple[ApiKey, ...]) -> None:
        """Accept `keys`, which operators have created, in addition to `auth.api_keys`."""
        if keys != self._stored_keys:
            self._stored_keys = keys
            self._activate_overlay(self._overlay)

    async def restore_overlay(self, store: OverlayStore, directory: Path | None) -> None:
        """Load the stored overlay, before listening. `directory` has the SQLite file; replicas pass None."""
        self._store, self._file = store, directory / overlay_file.FILE_NAME if directory else None
        if stored := await store.load_overlay():
            self._apply_stored_overlay(stored)
        if self._file:
            # The file takes precedence, so it can be copied from the Go bridge or deleted for a reset.
            try:
                self._activate_overlay(
                    Overlay(overlay_file.read_overlay(self._file).values, self._overlay.api_key_sha256)
                )
            except ConfigError as error:
                self._file_error = f"Skipped {overlay_file.FILE_NAME}. {error}"
                log.warn("{problem}", problem=self._file_error)

    def set_bootstrap(self, snapshot: Snapshot) -> None:
        """Unlike a reload, this also replaces the settings that need a restart, such as a port of 0."""
        self._bootstrap = snapshot
        self._activate_overlay(self._overlay)

    def set_listen_url(self, url: str) -> None:
        """Use `url` in agent cards while `external_url` is unset."""
        self._listen_url = url
        self._activate_overlay(self._overlay)

    async def apply_pushed_settings(self, pushed: Mapping[str, str]) -> None:
        """Store and then apply the settings from the Hub's Configure() call. Raises ConfigError."""
        async with self._lock:
            overlay = parse_push(pushed, self._overlay)
            apply_overlay(self._bootstrap, overlay)
            try:
                overlay = await self._save_overlay(pushed) or overlay
            except Unavailable:
                # An error makes the Hub disconnect the plugin, so accept the unchanged push of a reconnect.
                if overlay != self._overlay:
                    raise ConfigError("state.database", "cannot store the settings now; save again") from None
            self._activate_overlay(overlay)
            await self._write_file(overlay)

    async def sync_overlay(self) -> None:
        """Apply the overlay that another replica stored. Call on its notification, and periodically."""
        async with self._lock:
            if self._store and not self._file and (stored := await self._store.load_overlay()):
                self._apply_stored_overlay(stored)

    def reload_config(self) -> list[str]:
        """Read the YAML again, and return the changed settings that need a restart. Raises ConfigError."""
        reloaded, warnings, document = self._load_bootstrap()
        running = {key: get_setting(self._bootstrap, key) for key in RESTART_REQUIRED_SETTINGS}
        bootstrap = replace_settings(reloaded, running)
        pending_keys = [key for key, value in running.items() if get_setting(reloaded, key) != value]
        scheme = apply_overlay(bootstrap, self._overlay).snapshot.auth.scheme
        if scheme == "none" != self.live.current.auth.scheme:
            for key in set(pending_keys) & _LISTENER_SETTINGS:
                raise ConfigError(
                    "auth.scheme", f"none would apply before the change to {key}; restart instead"
                )
        for check_snapshot in self.reload_checks:
            check_snapshot(bootstrap)
        if self._is_certificate_only(bootstrap) and not self._is_certificate_only(self._bootstrap):
            placeholder = ApiKey(name=PLACEHOLDER_NAME, key_sha256=secrets.token_hex(32))
            bootstrap = replace_settings(bootstrap, {"auth.api_keys": (placeholder,)})
            warnings = [*warnings, _CERTIFICATE_ONLY_WARNING]
        self._bootstrap, self.warnings = bootstrap, warnings
        self.yaml_document = document
        self._activate_overlay(self._overlay)
        return pending_keys

    def _is_certificate_only(self, bootstrap: Snapshot) -> bool:
        """Stored keys are ignored, since an operator can revoke them."""
        auth = apply_overlay(bootstrap, self._overlay).snapshot.auth
        return bool(bootstrap.bridge.tls.client_ca) and not (auth.scheme or auth.has_key_or_issuer)

    def _apply_stored_overlay(self, stored: str) -> None:
        try:
            if (overlay := overlay_file.decode_overlay(stored)) != self._overlay:
                self._activate_overlay(overlay)
        except ConfigError as error:
            log.warn("Skipped the stored admin settings. {problem}", problem=str(error))

    async def _save_overlay(self, pushed: Mapping[str, str]) -> Overlay | None:
        if self._store is None:
            return None
        # Another replica may have stored a newer API key that this replica has not loaded yet.
        stored = await self._store.load_overlay()
        if stored and not self._file:
            self._apply_stored_overlay(stored)
        overlay = parse_push(pushed, self._overlay)
        text = overlay_file.encode_overlay(overlay, with_key_hash=True)
        if text != stored:
            await self._store.save_overlay(text)
        return overlay

    async def _write_file(self, overlay: Overlay) -> None:
        if self._file is None:
            return
        try:
            await deferToThread(overlay_file.write_overlay, self._file, overlay)
        except OSError as error:
            self._file_error = f"A restart will lose these settings: {self._file.name}: {error.strerror}"
            log.error("{problem}", problem=self._file_error)
        else:
            self._file_error = ""

    def _activate_overlay(self, overlay: Overlay) -> None:
        snapshot, notices = apply_overlay(self._bootstrap, overlay)
        if self._stored_keys:
            snapshot = replace_settings(
                snapshot, {"auth.api_keys": snapshot.auth.api_keys + self._stored_keys}
            )
        self._url_error = ""
        self.live.is_external_url_unset = bool(self._listen_url and not snapshot.bridge.external_url)
        if self.live.is_external_url_unset:
            snapshot = replace_settings(snapshot, {"bridge.external_url": self._listen_url})
            # For local agents that listen on loopback, the default is the URL that callers use.
            if snapshot.uses_hub or not is_loopback(split_address(snapshot.bridge.listen_address)[0]):
                self._url_error = f"external_url is not set, so cards name {self._listen_url}"
        self._overlay, self.notices = overlay, notices
        if snapshot != self.live.current:
            self.live.set_snapshot(snapshot)

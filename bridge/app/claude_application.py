"""The application with one Claude agent, which /a2a-serve and the `claude` command both start."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from twisted.internet.task import deferLater

from bridge.app.admin_listener import start_admin_server
from bridge.app.application import Application
from bridge.app.local_user_gateway import create_gateway_factory
from bridge.auth.authenticator import Authenticator
from bridge.backends.claude.job import DRAIN_TIMEOUT
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.server_backend import ClaudeServerBackend
from bridge.backends.claude.settings import (
    AGENT,
    build_snapshot,
    is_unauthenticated,
    split_list,
    translate_config_error,
)
from bridge.backends.claude.temp_directories import remove_abandoned_directories
from bridge.config.errors import ConfigError
from bridge.config.loader import Bootstrap
from bridge.config.manager import ConfigManager
from bridge.config.snapshot import Snapshot
from bridge.scheduling.coroutines import run_with_timeout
from bridge.server.gateway import Gateway
from bridge.server.http import SingleAgent
from bridge.store.active_tasks import ActiveTaskCounter
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.tasks.backend import Readiness
from bridge.tasks.backend_registry import BackendRegistry
lazy from bridge.admin.service import AdminService
lazy from bridge.admin.stored_keys import KeyStore

DRAIN_POLL_INTERVAL = 0.02


@asynccontextmanager
async def run_claude_application(
    reactor: Any,
    options: ServerOptions,
    state_directory: Path,
    create_backend: Callable[[Application], Awaitable[ClaudeServerBackend]],
    admin_address: str | None = None,
) -> AsyncIterator[Snapshot]:
    """Yield the snapshot, updated with the bound ports. Raises ConfigError or StoreError.

    If `admin_address` is "", there is no admin listener, but the keys that one has stored are accepted.
    """
    remove_abandoned_directories()
    try:
        manager = ConfigManager(
            lambda: Bootstrap(build_snapshot(options, state_directory, admin_address), [])
        )
        config = manager.live
        allowed_users = split_list(options.allowed_users)
        make_gateway = (
            create_gateway_factory(reactor, allowed_users) if is_unauthenticated(options) else Gateway
        )
        authenticator = Authenticator(reactor)
        if oidc_error := await authenticator.prefetch_issuers(config.current):
            raise ConfigError("oidcIssuer", oidc_error)
        async with Application(reactor, config) as application:
            backend = await create_backend(application)
            backends = BackendRegistry([backend])
            application.start_backends(backends)

            async def get_readiness() -> Readiness:
                if application.db.write_error:
                    return Readiness(False, {"reason": "The database cannot be written"})
                return await backend.get_health()

            if admin_address is not None:
                await _start_admin(reactor, application, manager, backends, get_readiness)
            single_agent = SingleAgent(AGENT, card_only=options.transports == "grpc")
            await application.start_serving(
                get_readiness,
                authenticator=authenticator,
                single_agent=single_agent,
                make_gateway=make_gateway,
            )
            bound_options = replace(
                options, port=urlsplit(application.url).port, grpc_port=application.grpc_port or 0
            )
            manager.set_bootstrap(build_snapshot(bound_options, state_directory, admin_address))
            yield config.current
            # Stop before the ports close, so that every caller receives its task's failure status.
            backend.fail_turns()
            with suppress(TimeoutError, StoreUnavailable):
                await run_with_timeout(
                    reactor, DRAIN_TIMEOUT, _wait_until_no_active_tasks(application.db, reactor)
                )
    except ConfigError as error:
        raise translate_config_error(error) from None


async def _start_admin(
    reactor: Any,
    application: Application,
    manager: ConfigManager,
    backends: BackendRegistry,
    get_readiness: Callable[[], Awaitable[Readiness]],
) -> None:
    db, cipher, registry = application.db, application.cipher, application.registry
    key_store = KeyStore(db, manager, reactor)
    await key_store.start()
    application.cleanup.callback(key_store.stop)
    if manager.live.current.admin.listen_address:
        service = AdminService(
            db,
            cipher,
            manager,
            key_store,
            backends,
            registry,
            get_readiness,
            list,
            reactor,
            is_single_agent=True,
        )
        await start_admin_server(reactor, application, service)


async def _wait_until_no_active_tasks(db: Database, reactor: Any) -> None:
    # Query on the write connection, which stays valid after an exiting session has deleted the database file.
    while await db.write(ActiveTaskCounter().is_full, None, 1):
        await deferLater(reactor, DRAIN_POLL_INTERVAL)

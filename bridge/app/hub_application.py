"""The application that the YAML describes: a Scion Hub with its plugin port, `local_agents`, or both."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from txaio.tx import make_logger

from bridge.admin.stored_keys import KeyStore
from bridge.app import sockets
from bridge.app.admin_listener import start_admin_server
from bridge.app.application import Application
from bridge.app.hub_link import HubLink
from bridge.app.state_key import list_state_key_warnings
from bridge.auth.authenticator import Authenticator
from bridge.backends.hub.backend import HubBackend
from bridge.backends.hub.broker import HubBroker
from bridge.backends.hub.http import fetch_hub_document
from bridge.backends.hub.provisioning import list_missing_templates
from bridge.backends.hub.signing_key import load_signing_key
from bridge.backends.hub.transport_token import load_transport_token
from bridge.config.local_agents import list_shadowed_projects
from bridge.config.manager import ConfigManager
from bridge.config.missing_settings import list_missing_settings
from bridge.config.paths import get_setting
from bridge.config.snapshot import Plugin
from bridge.server.hub_routes import HubRoutes
from bridge.store.database import Database
from bridge.tasks.backend import Backend, Readiness
from bridge.tasks.backend_registry import BackendRegistry
from bridge.telemetry import process_metrics, tracing
from plugin_rpc import launch, port
from plugin_rpc.settings import PortSettings
lazy from bridge.admin.model import LoginLink
lazy from bridge.admin.service import AdminService
lazy from bridge.admin.usage import UsageRecorder
lazy from bridge.app.local_agents import check_private_paths, open_agent_host
lazy from bridge.backends.local.backend import LocalBackend
lazy from bridge.http.treq_client import fetch_trusted_document

log = make_logger()

_HTTP_PORT, _PLUGIN_PORT = "bridge.listen_address", "plugin.listen_address"

# An alias is evaluated lazily. `NamedTuple` evaluates annotations, which would import `LoginLink`.
type LoginLinkFactory = Callable[[], Awaitable[LoginLink]]


class Addresses(NamedTuple):
    url: str
    grpc_port: int | None
    plugin: str
    # Both are None without `admin.listen_address`.
    admin_url: str | None = None
    create_login_link: LoginLinkFactory | None = None


@asynccontextmanager
async def run_hub_application(
    reactor: Any,
    manager: ConfigManager,
    on_quit: Callable[[], None] | None = None,
    inherited_sockets: Sequence[socket.socket] = (),
) -> AsyncIterator[Addresses]:
    """If `on_quit` is set, send the go-plugin handshake to the parent instead of opening the plugin port."""
    config = manager.live
    signing_key = load_signing_key(config.current.hub)
    transport_token = load_transport_token(reactor)
    fetch_document = (
        partial(fetch_hub_document, reactor, config.current.hub.endpoint, transport_token)
        if transport_token
        else None
    )
    sockets_by_setting = sockets.match_inherited_sockets(
        inherited_sockets, {key: get_setting(config.current, key) for key in (_HTTP_PORT, _PLUGIN_PORT)}
    )
    async with Application(reactor, config, sockets_by_setting.get(_HTTP_PORT), signing_key) as application:
        db = application.db
        link = HubLink(db, manager, reactor)
        await manager.restore_overlay(link, None if db.shared else Path(config.current.state.database).parent)
        manager.set_listen_url(application.url)
        await link.start()
        application.cleanup.callback(link.stop)
        key_store = KeyStore(db, manager, reactor)
        await key_store.start()
        application.cleanup.callback(key_store.stop)

        backend = HubBackend(reactor, config, db, application.registry, signing_key)
        make_registry, make_gateway = tracing.configure_tracing(application.cleanup)
        uses_hub = config.current.uses_hub or on_quit is not None
        local_backend, sandboxed_uid = None, None
        if config.current.local_agents:
            host, sandboxed_uid = await application.cleanup.enter_async_context(
                open_agent_host(reactor, config.current, manager.path)
            )
            local_backend = LocalBackend(reactor, config, db, host)
            await local_backend.join_cluster()
            manager.reload_checks.append(partial(check_private_paths, config_path=manager.path))
        # The Hub's backend claims every project, so it comes last.
        backends = make_registry([each for each in (local_backend, backend if uses_hub else None) if each])
        application.start_backends(backends)

        def list_config_issues() -> list[str]:
            return (
                list_missing_settings(config.current)
                + list_missing_templates(config.current)
                + list_shadowed_projects(config.current)
                + manager.errors
            )

        def list_health_issues() -> list[str]:
            database_errors = [f"The database cannot be written: {db.write_error}"] if db.write_error else []
            return database_errors + list_config_issues()

        link_metrics = process_metrics.LinkMetrics(application.registry)

        def on_link_changed(connected: bool) -> None:
            link_metrics.on_link_change(connected)
            link.on_connection_changed(connected)

        broker = HubBroker(
            backend,
            config,
            manager.apply_pushed_settings,
            list_health_issues,
            on_link_changed,
            lambda: manager.notices,
        )
        plugin = None
        if on_quit is None and uses_hub:
            plugin = await port.open_plugin_port(
                reactor,
                broker,
                build_port_settings(config.current.plugin, sandboxed_uid),
                sockets_by_setting.get(_PLUGIN_PORT),
            )
        elif on_quit is not None:
            plugin = await launch.serve_launched_plugin(
                reactor, broker, on_quit, config.current.plugin.protocol
            )
        if plugin is not None:
            application.cleanup.push_async_callback(plugin.stop)

        def get_readiness() -> Awaitable[Readiness]:
            return _get_readiness(
                db, link if uses_hub else None, backends, local_backend, list_missing_settings(config.current)
            )

        admin = None
        if config.current.admin.listen_address:
            service = AdminService(
                db,
                application.cipher,
                manager,
                key_store,
                backends,
                application.registry,
                get_readiness,
                list_config_issues,
                reactor,
            )
            admin = await start_admin_server(reactor, application, service)
        elif db.shared:  # another replica's console shows the counts
            usage = UsageRecorder(db, reactor, lambda *_: None)
            usage.start()
            application.cleanup.push_async_callback(usage.stop)

        await application.start_serving(
            get_readiness,
            authenticator=Authenticator(
                reactor, hub_lookup=backend.introspect_token, hub_signing_key=lambda: signing_key
            ),
            make_gateway=make_gateway,
            make_hub_routes=lambda gateway: HubRoutes(gateway, reactor, signing_key, fetch_document),
        )
        for health_issue in list_health_issues() + list_state_key_warnings(config.current.state):
            log.warn("{concern}", concern=health_issue)
        for note in manager.notices:
            log.info("{note}", note=note)
        addresses = Addresses(application.url, application.grpc_port, plugin.address if plugin else "")
        if admin:
            addresses = addresses._replace(
                admin_url=admin.url, create_login_link=partial(admin.login.create_link, "local")
            )
        yield addresses


async def _get_readiness(
    db: Database,
    link: HubLink | None,
    backends: BackendRegistry,
    local_backend: Backend | None,
    missing_settings: list[str],
) -> Readiness:
    health = await backends.get_health()
    details = {"database": "not writable" if db.write_error else "ok"}
    can_serve = health.ready
    if link is not None:
        details["broker"] = (
            "connected" if link.is_connected else "disconnected" if link.has_dialed else "never dialed"
        )
        if not link.has_dialed:
            can_serve = local_backend is not None and (await local_backend.get_health()).ready
    details |= health.details
    if missing_settings:
        details["missing"] = "; ".join(missing_settings)
    return Readiness(can_serve and not (db.write_error or missing_settings), details)


def build_port_settings(plugin: Plugin, sandboxed_uid: int | None = None) -> PortSettings:
    return PortSettings(
        address=plugin.listen_address,
        allow_remote=plugin.allow_remote,
        allowed_peers=plugin.allowed_peers,
        allowed_users=plugin.allowed_users,
        sandboxed_uid=sandboxed_uid,
        tls_cert_file=plugin.tls.cert,
        tls_key_file=plugin.tls.key,
        tls_client_ca_file=plugin.tls.client_ca,
        id_token_audience=plugin.id_token.audience,
        id_token_subjects=plugin.id_token.subjects,
        fetch_document=fetch_trusted_document if plugin.id_token.audience else None,
        grpc_only=plugin.protocol == "grpc",
    )

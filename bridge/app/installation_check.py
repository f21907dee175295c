"""Read-only validation of an installation, safe to run while the service runs."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry
lazy from twisted.internet.protocol import ServerFactory

from bridge.app.hub_link import DIALED_KEY, HubLink
from bridge.app.setup_errors import SETUP_ERRORS
from bridge.app.state_key import list_state_key_warnings, resolve_state_key
from bridge.backends.hub.signing_key import load_signing_key
from bridge.config.errors import ConfigError
from bridge.config.local_agents import list_shadowed_projects
from bridge.config.manager import ConfigManager
from bridge.config.missing_settings import list_missing_settings
from bridge.config.snapshot import LOCAL_PROJECT, AgentPool, Project, Snapshot
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import A2AError
from bridge.store import inspection, settings
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.executor import ThreadExecutor
from bridge.store.opening import FINGERPRINT_SETTING, check_key
from plugin_rpc.errors import PortError
lazy from bridge.app.admin_check import check_admin_listener
lazy from bridge.app.application import load_card_key, load_server_tls
lazy from bridge.app.hub_application import build_port_settings
lazy from bridge.app.hub_os_user import check_hub_os_user
lazy from bridge.app.local_agents import probe_local_agents
lazy from bridge.auth.authenticator import Authenticator
lazy from bridge.backends.hub.backend import HubBackend
lazy from bridge.backends.hub.max_turns import UNLIMITED_TURNS
lazy from bridge.backends.hub.provisioning import list_missing_templates
lazy from bridge.backends.hub.transport_token import NO_TOKEN_MESSAGE
lazy from plugin_rpc import port


class Report:
    def __init__(self, print_result: Callable[[str, str, str], None]) -> None:
        self._print_result = print_result
        self.failed_subjects: set[str] = set()

    def add_result(self, status: str, subject: str, text: str) -> None:
        if status == "FAIL":
            self.failed_subjects.add(subject)
        self._print_result(status, subject, text)

    @contextmanager
    def capture_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self.add_result(
                "FAIL", subject, f"{error.cause}. Correct state.database, or restart the database"
            )
        except (*SETUP_ERRORS, A2AError) as error:
            self.add_result("FAIL", subject, str(error))


async def run_checks(report: Report, manager: ConfigManager, reactor: Any) -> None:
    hub_key = None
    with report.capture_errors("signing key"):
        if hub_key := load_signing_key(manager.live.current.hub):
            report.add_result("ok", "signing key", f"{len(hub_key)} bytes")
    state = manager.live.current.state
    engine = inspection.create_read_only_engine(state.database, state.query_timeout)
    db = Database(engine, ThreadExecutor(asyncio.get_running_loop()), reactor)
    with report.capture_errors("database"):
        await _check_store(report, db, manager, hub_key, reactor)

    # Read after `_check_store`, which restores the overlay that the Hub's admin page saved.
    snapshot = manager.live.current
    notes = manager.warnings + manager.errors + manager.notices
    for note in notes + list_missing_templates(snapshot) + _list_cards_without_project(snapshot):
        report.add_result("note", "settings", note)
    await _check_settings(report, snapshot, reactor)
    if snapshot.admin.listen_address:
        with report.capture_errors("admin"):
            report.add_result("ok", "admin", check_admin_listener(reactor, snapshot))
    if snapshot.local_agents:
        with report.capture_errors("local agents"):
            for name, error in (await probe_local_agents(reactor, snapshot, manager.path)).items():
                report.add_result(
                    "FAIL" if error else "ok", f"local/{name}", error or "starts and opens a session"
                )
    if snapshot.hub.endpoint:
        backend = HubBackend(reactor, manager.live, db, CollectorRegistry(), hub_key)
        await _check_hub(report, backend, snapshot)
        if not build_port_settings(snapshot.plugin).requires_credential:
            with suppress(PortError):  # `_check_settings` has reported it
                status, text = await check_hub_os_user(reactor, snapshot)
                report.add_result(status, "plugin port", text)
        await backend.stop()
    await db.close()


def _list_cards_without_project(snapshot: Snapshot) -> list[str]:
    """These are not errors, because the Hub can push the project later."""
    project_slugs = {project.slug for project in snapshot.projects}
    if snapshot.local_agents:
        project_slugs.add(LOCAL_PROJECT)
    return [
        f"cards.agents: the entry {card.agent} has no effect, because its project is not in projects"
        for card in snapshot.cards.agents
        if AgentRef.parse(card.agent).project not in project_slugs
    ]


async def _check_store(
    report: Report, db: Database, manager: ConfigManager, hub_key: bytes | None, reactor: Any
) -> None:
    state = manager.live.current.state
    if not db.shared:
        inspection.check_writable(Path(state.database))
    name = "PostgreSQL" if db.shared else state.database
    fingerprint = dialed = None
    # Use a transaction, to detect a pooler in statement mode, which rejects transactions.
    if storage_format := await db.read_snapshot(inspection.read_stored_format, db.shared):
        report.add_result("ok", "database", f"{name}, format {storage_format}")
        fingerprint, dialed = (
            await db.read(settings.get_setting, FINGERPRINT_SETTING),
            await db.read(settings.get_setting, DIALED_KEY),
        )
        await manager.restore_overlay(HubLink(db, manager, reactor), None if db.shared else Path(name).parent)
    else:
        report.add_result("ok", "database", f"{name}, which the first start will set up")
    if not await db.read(lambda _: db.engine.has_session_affinity()):
        effect = "replicas learn of each other's events by polling, and backup needs --database"
        report.add_result(
            "note", "database", f"a connection pooler in transaction mode is in use, so {effect}"
        )
    if "signing key" not in report.failed_subjects:
        with report.capture_errors("state key"):
            source = resolve_state_key(state, hub_key)
            if fingerprint or source.exists():
                report.add_result(
                    "ok", "state key", f"fingerprint {check_key(source, fingerprint).fingerprint}"
                )
            else:
                report.add_result("ok", "state key", f"the first start will make {source.name}")
            for note in list_state_key_warnings(state):
                report.add_result("note", "state key", note)
    if dialed:
        report.add_result("ok", "plugin link", "the Hub has dialed this installation")
    elif manager.live.current.uses_hub:
        hint = (
            "Start the bridge, choose Save Configuration on the Hub's integration page "
            "(or name the bridge in its settings.yaml), and restart the Hub"
        )
        report.add_result("note", "plugin link", f"the Hub has never dialed, so /readyz answers 503. {hint}")


async def _check_settings(report: Report, snapshot: Snapshot, reactor: Any) -> None:
    for missing_setting in list_missing_settings(snapshot) + list_shadowed_projects(snapshot):
        report.add_result("FAIL", "settings", missing_setting)
    for load in (load_server_tls, load_card_key):
        with report.capture_errors("settings"):
            load(snapshot)
    with report.capture_errors("settings"):
        await port.prepare_listener(reactor, build_port_settings(snapshot.plugin), ServerFactory())
    if error := await Authenticator(reactor).prefetch_issuers(snapshot):
        report.add_result("FAIL", "settings", f"auth.oidc.issuer: {error}")
    if "settings" not in report.failed_subjects:
        report.add_result("ok", "settings", "complete")


async def _check_hub(report: Report, backend: HubBackend, snapshot: Snapshot) -> None:
    if error := await backend.probe_hub():
        hint = (
            "Run on Google Cloud with a service account, or set SCION_TRANSPORT_TOKEN"
            if NO_TOKEN_MESSAGE in error
            else "Start the Hub, or correct hub.endpoint"
        )
        report.add_result("FAIL", "Hub", f"{error.rstrip('.')}. {hint}")
        return
    report.add_result("ok", "Hub", f"{snapshot.hub.endpoint} answers")
    if missing_settings := backend.list_missing_settings():
        report.add_result(
            "note",
            "sign-in",
            f"it and the projects cannot be tested without {' and '.join(missing_settings)}",
        )
        return
    with report.capture_errors("sign-in"):
        report.add_result("ok", "sign-in", f"as {await backend.check_authentication()}")
        for project in snapshot.projects:
            with report.capture_errors(subject := f"project {project.slug}"):
                agents = await backend.check_project(project.slug)
                report.add_result("ok", subject, _check_exposed_agents(project, agents))
                if project.auto_provision:
                    with report.capture_errors(subject):
                        await _check_template(report, backend, subject, project, project.default_template)
                for pool in project.pools:
                    with report.capture_errors(pool_subject := f"pool {project.slug}/{pool.name}"):
                        await _check_template(report, backend, pool_subject, project, pool.template)
                        report.add_result("ok", pool_subject, _check_pool(project, pool, agents))
                exposed_agents = set(filter(project.is_exposed, agents))
                exposed_agents.update(slug for pool in project.pools for slug in pool.agents)
                if slugs := await backend.list_agents_without_max_turns(project.slug, exposed_agents):
                    report.add_result("note", subject, _format_max_turns_note(slugs))


async def _check_template(
    report: Report, backend: HubBackend, subject: str, project: Project, template: str
) -> None:
    if template and not await backend.check_template(project.slug, template):
        text = f"the Hub lists no template {template}, so each runtime broker must have it"
        report.add_result("note", subject, text)


def _format_max_turns_note(slugs: list[str]) -> str:
    return (
        f"the Hub shows no max_turns and no turn count for {', '.join(slugs)}, so an answer without a tag "
        "is delayed by replies.quiet. Unless the template or the Hub sets max_turns, set the project's "
        f"Default Max Turns to {UNLIMITED_TURNS} and create each agent again"
    )


def _check_pool(project: Project, pool: AgentPool, agents: list[str]) -> str:
    if pool.name in agents and not (project.exposed_agents or project.pools_only):
        raise ConfigError("name", f"the pool takes the URL of the exposed agent {pool.name}. Rename the pool")
    if missing_agents := [slug for slug in pool.agents if slug not in agents]:
        raise ConfigError("agents", f"the Hub has no agent {' or '.join(missing_agents)} here")
    if pool.template:
        return f"{pool.min_agents} to {pool.max_agents} agents from the template {pool.template}"
    return f"members {', '.join(pool.agents)}"


def _check_exposed_agents(project: Project, agents: list[str]) -> str:
    if project.pools_only:
        return "exposes only pools"
    can_provision = project.auto_provision and project.default_template
    if not can_provision and (
        missing_agents := [slug for slug in project.exposed_agents if slug not in agents]
    ):
        raise ConfigError(
            "exposed_agents",
            f"the Hub has no agent {' or '.join(missing_agents)} here. Create it, or correct the name",
        )
    return f"exposes {', '.join(project.exposed_agents or sorted(agents)) or 'no agent yet'}"

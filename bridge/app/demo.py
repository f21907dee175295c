"""The bridge, a simulated Hub and simulated callers in one process, on loopback."""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from msgspec import json

from bridge.admin.console.snippets import build_agent_url, build_rpc_request
from bridge.app import sockets
from bridge.app.hub_application import Addresses, run_hub_application
from bridge.config.loader import Bootstrap
from bridge.config.manager import ConfigManager
from bridge.config.snapshot import (
    Admin,
    AgentPool,
    ApiKey,
    Auth,
    Bridge,
    Hub,
    Logging,
    Plugin,
    Project,
    Push,
    Snapshot,
    State,
)
from bridge.http.endpoints import EndpointFactory
from bridge.http.treq_client import MAX_DOCUMENT_BYTES, TreqClient
from bridge.hubsim import hub, scripts, web
from bridge.hubsim.dialer import Dialer
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.telemetry.logs import start_logging

PROJECT = "demo"
# The simulated callers do not use this agent, so it is free for the user.
INTERACTIVE_AGENT = f"{PROJECT}/helper"
TRAFFIC_INTERVAL = 5
INITIAL_REVIEW_COUNT = 4

_CALLER_NAMES = ("helpdesk", "partner", "release-bot")
_POOL = "support"
_POOL_MEMBERS = ("support-1", "support-2")
_SCRIPTS = {
    "helper": scripts.run_demo_turn,
    "planner": scripts.run_demo_turn,
    # Slightly faster than its tasks arrive, so that its queue shrinks slowly.
    "reviewer": scripts.make_slow_script(2 * TRAFFIC_INTERVAL - 0.5, "The change looks correct."),
    "migrator": scripts.crash_agent,
} | dict.fromkeys(_POOL_MEMBERS, scripts.make_slow_script(3, "Restart the client, and try again."))


@asynccontextmanager
async def run_demo_application(
    reactor: Any, port: int, directory: Path, api_key: str
) -> AsyncIterator[Addresses]:
    """Serve A2A on `port`, and keep all state in `directory`. `api_key` is the user's key."""
    api_keys = {"you": api_key} | {name: secrets.token_urlsafe() for name in _CALLER_NAMES}
    simulated_hub = hub.Hub(reactor, merge_window=0)
    project = simulated_hub.add_project(PROJECT)
    for slug, script in _SCRIPTS.items():
        simulated_hub.add_agent(project, slug, script)
    (directory / "hub.key").write_text(simulated_hub.accounts.key_file_text)
    # Bound here, so that the settings can name the port.
    listener = sockets.bind_listener(f"127.0.0.1:{port}", "--port")
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    exposed_agents = tuple(slug for slug in _SCRIPTS if slug not in _POOL_MEMBERS)
    snapshot = Snapshot(
        bridge=Bridge(listen_address=address, external_url=f"http://{address}"),
        admin=Admin(listen_address="127.0.0.1:0"),
        hub=Hub(
            endpoint=web.start_server(reactor, simulated_hub).url,
            user=simulated_hub.admin.email,
            user_id=simulated_hub.admin.id,
            signing_key=str(directory / "hub.key"),
        ),
        plugin=Plugin(listen_address="127.0.0.1:0"),
        auth=Auth(
            scheme="apiKey", api_keys=tuple(ApiKey(name=name, key=key) for name, key in api_keys.items())
        ),
        projects=(
            Project(slug=PROJECT, exposed_agents=exposed_agents, pools=(AgentPool(_POOL, _POOL_MEMBERS),)),
        ),
        push=Push(allow_networks=("127.0.0.1/32",)),
        state=State(database=str(directory / "state.db")),
        logging=Logging(level="error", format="text"),
    )
    manager = ConfigManager(lambda: Bootstrap(snapshot, []))
    start_logging(manager.live)
    async with AsyncExitStack() as exit_stack:
        # It is bound but does not listen, so each delivery is refused and reaches no other program.
        webhook_socket = exit_stack.enter_context(socket.socket())
        webhook_socket.bind(("127.0.0.1", 0))
        addresses = await exit_stack.enter_async_context(
            run_hub_application(reactor, manager, inherited_sockets=[listener])
        )
        dialer = Dialer(reactor, simulated_hub, addresses.plugin)
        await dialer.start()
        exit_stack.push_async_callback(dialer.stop)
        callers = _SimulatedCallers(reactor, addresses.url, api_keys)
        await callers.send_initial_tasks(f"http://127.0.0.1:{webhook_socket.getsockname()[1]}/events")
        traffic = PeriodicJob(reactor, TRAFFIC_INTERVAL, callers.send_next_tasks, "send the demo's tasks")
        traffic.start()
        exit_stack.callback(traffic.stop)
        yield addresses


class _SimulatedCallers:
    def __init__(self, reactor: Any, bridge_url: str, api_keys: dict[str, str]) -> None:
        self._api_keys = api_keys
        self._client = TreqClient(EndpointFactory(reactor), reactor)
        self._bridge_url = bridge_url
        self._round_numbers = count(1)

    async def send_initial_tasks(self, webhook_url: str) -> None:
        """Create a failure, a question, a failing webhook and a queue."""
        await self._send_message("partner", "migrator", "Migrate the orders table.")
        await self._send_message(
            "release-bot", "planner", "Plan the next release, and ask me what it should cover."
        )
        await self._send_message(
            "partner", _POOL, "The client hangs.", taskPushNotificationConfig={"url": webhook_url}
        )
        for index in range(INITIAL_REVIEW_COUNT):
            await self._send_message("release-bot", "reviewer", f"Review the change to module {index + 1}.")

    async def send_next_tasks(self) -> None:
        round_number = next(self._round_numbers)
        for _ in range(round_number % 3 + 1):
            await self._send_message("helpdesk", _POOL, "The client cannot connect.")
        if round_number % 2 == 0:
            await self._send_message("partner", "reviewer", f"Review pull request {round_number}.")

    async def _send_message(self, caller_name: str, slug: str, text: str, **configuration: object) -> None:
        params = {
            "message": {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]},
            "configuration": {"returnImmediately": True, **configuration},
        }
        response = await self._client.start_request(
            "POST",
            build_agent_url(self._bridge_url, f"{PROJECT}/{slug}") + "/jsonrpc",
            {
                "Content-Type": "application/json",
                "A2A-Version": "1.0",
                "X-API-Key": self._api_keys[caller_name],
            },
            json.encode(build_rpc_request("SendMessage", params)),
        )
        await response.read_body(MAX_DOCUMENT_BYTES)

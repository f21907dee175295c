"""Starts Hubs and A2A servers on loopback, each with a new database, and removes them afterwards."""

import json
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import yaml

from bridge.backends.hub.prompt import format_reply_instruction
from tests.bench.calls import Caller
from tests.bench.peers.install import PEERS
from tests.bench.process import Process
from tests.bench.wire import HttpConnection
from tests.support.sockets import reserve_port

BRIDGE = "ours"
IMPLEMENTATIONS = (BRIDGE, *PEERS)
COMMAND = Path(sys.executable).with_name("scion-a2a-bridge")
API_KEY = "bench-key-0123456789-0123456789-0123456789"
# The usual setting with WAL. The peers therefore skip the fsync that the bridge does at every commit.
PEER_SYNCHRONOUS = "NORMAL"


def format_tag_instruction(hub):
    return f"{format_reply_instruction(hub['user'], 'x' * 8)} End your final answer with"


def build_envelope(hub):
    return {"type": "instruction", "sender": f"user:{hub['user']}", "sender_id": hub["user_id"]}


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server(Process):
    def __init__(self, command, directory, port, **variables):
        super().__init__(command, directory, **variables)
        self.directory, self.port = directory, port

    def create_connection(self, headers=None, tls=None):
        headers = {"X-API-Key": API_KEY} if headers is None else headers
        return HttpConnection(self.port, {"A2A-Version": "1.0"} | headers, tls)

    def create_caller(self, agent, headers=None, tls=None):
        return Caller(self.create_connection(headers, tls), agent)


class Environment(ExitStack):
    """A context manager that owns the processes and directories of one trial."""

    def create_directory(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bridge-bench-")))

    async def start_hub(self, profile="newer"):
        """Return the addresses and credentials that programs/hub.py writes."""
        info_path = self.create_directory() / "hub.json"
        command = [sys.executable, "-m", "tests.bench.programs.hub", profile, info_path]
        process = Process(command, info_path.parent)
        self.callback(process.stop)
        await process.wait_until(info_path.exists)
        return json.loads(info_path.read_text())

    async def start_implementation(self, name, hub=None):
        """If `hub` is None, the server has one agent, named `scripted`."""
        return await (self.start_bridge(hub) if name == BRIDGE else self._start_peer(PEERS[name](), hub))

    async def start_bridge(self, hub=None, **sections):
        """Only addresses, credentials and `sections` differ from the defaults."""
        directory, port = self.create_directory(), reserve_port()
        settings = {
            "bridge": {"listen_address": f"127.0.0.1:{port}"} | sections.pop("bridge", {}),
            "plugin": {"listen_address": "127.0.0.1:0"},
            "auth": {"scheme": "apiKey", "api_key": API_KEY},
            "projects": [{"slug": "bench"}],
            "state": {"database": str(directory / "state.db")} | sections.pop("state", {}),
        } | sections
        config = directory / "bridge.yaml"
        command = [sys.executable, "-m", "tests.bench.programs.scripted", config]
        if hub:
            command = [COMMAND, "--config", config]
            (directory / "hub.key").write_text(hub["signing_key"])
            settings["hub"] = {
                "endpoint": hub["url"],
                "user": hub["user"],
                "user_id": hub["user_id"],
                "signing_key": str(directory / "hub.key"),
            }
        else:
            settings["bridge"]["external_url"] = f"http://127.0.0.1:{port}"
        config.write_text(yaml.safe_dump(settings))
        return await self.start_server(command, directory, port)

    async def _start_peer(self, installed, hub):
        directory, port = self.create_directory(), reserve_port()
        settings = {
            "port": port,
            "api_key": API_KEY,
            "database": str(directory / "state.db"),
            "synchronous": PEER_SYNCHRONOUS,
            "hub_token": hub["jwt"] if hub else "",
        }
        if hub:
            settings.update(
                agents=hub["agents"], envelope=build_envelope(hub), instruction=format_tag_instruction(hub)
            )
        if installed.empty_database:
            shutil.copy(installed.empty_database, settings["database"])
        (directory / "peer.json").write_text(json.dumps(settings))
        return await self.start_server(
            [*installed.command, directory / "peer.json"], directory, port, NODE_ENV="production"
        )

    async def start_server(self, command, directory, port, **variables):
        server = Server(command, directory, port, **variables)
        self.callback(server.stop)
        await server.wait_until(lambda: _is_listening(port))
        return server

"""Builds and drives gohost/, a plugin host on the real go-plugin library.

with GoHost() as go:
    hub = go.dial_plugin("127.0.0.1:9090")  # or go.launch_plugin(["scion-a2a-bridge"], env={...})
    hub("configure", config={"api_key": "..."})
    hub("publish", topic="...", message={"Msg": "hello"})
    hub("health")["Status"]
"""

import functools
import itertools
import json
import subprocess

from tests.support.peers import build_go_program
from tests.support.tools import ROOT


class GoError(Exception):
    """The error that Go's call returned."""


class GoHost:
    """Options and commands are those of `command` and `runCommand` in gohost/main.go, in snake case."""

    def __init__(self):
        binary = build_go_program(ROOT / "tests/plugin_rpc/gohost")
        self.process = subprocess.Popen([binary], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._names = map(str, itertools.count())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.process.communicate(timeout=20)
        finally:
            self.process.kill()

    def dial_plugin(self, address, protocol="netrpc", **options):
        """Connect to a running plugin, and return a function that runs commands on it."""
        link = functools.partial(self._run_command, next(self._names))
        link("dial", address=address, protocol=protocol, **options)
        return link

    def launch_plugin(self, argv, protocol="netrpc", env=None, **options):
        """Start a plugin as a subprocess. The link has its `pid`, and "kill" returns its exit code."""
        link = functools.partial(self._run_command, next(self._names))
        env = [f"{name}={value}" for name, value in (env or {}).items()]
        link.pid = link("launch", argv=argv, protocol=protocol, env=env, **options)
        return link

    def _run_command(self, link, op, **options):
        command = {"link": link, "op": op} | {name.replace("_", ""): value for name, value in options.items()}
        self.process.stdin.write(json.dumps(command, default=str).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise GoError(reply["error"])
        return reply["result"]

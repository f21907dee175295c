"""The bridge's connection to the agent host, which it starts unless `agent_host.socket` names one."""

import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.backends.local.messages import (
    MAX_LINE_BYTES,
    SOCKET_NAME,
    GetUid,
    HostError,
    Request,
    Response,
    Shutdown,
)
from bridge.scheduling.asyncio_compat import from_asyncio

START_TIMEOUT = 60
START_POLL_INTERVAL = 0.05
# Longer than any request takes, including a probe's copy of the templates and the agent's start.
REQUEST_TIMEOUT = 600
CONTROL_TIMEOUT = 30
# Seconds that a host waits for a killed bridge to return. A running bridge sends requests more often.
ORPHAN_TIMEOUT = 3600
MAX_SOCKET_PATH_BYTES = 100
_HOST_VARIABLES = ("PATH", "PYTHONPATH", "LANG")


class HostUnreachable(HostError):
    pass


class HostClient:
    def __init__(self, clock: IReactorTime, external_socket: str, directory: Path) -> None:
        """`directory` is for the host that the bridge starts if `external_socket` is empty."""
        self._clock = clock
        self._directory = None if external_socket else directory
        path = external_socket or str(directory / SOCKET_NAME)
        self._socket_path = min(path, os.path.relpath(path), key=len)
        self._start_lock = DeferredLock()
        self._is_stopped = False
        self._process: subprocess.Popen[bytes] | None = None

    def send_request(
        self, request: Request, result_type: Any = Any, timeout: float = REQUEST_TIMEOUT
    ) -> Deferred[Any]:
        """Fails with HostError."""
        return from_asyncio(self._send_request(request, result_type, timeout))

    async def connect(self) -> int:
        """Start the host if necessary, and return its uid. Raises HostError."""
        async with self._start_lock:
            try:
                return await self._get_uid()
            except HostUnreachable:
                if self._directory is None or self._is_stopped:
                    raise
            process = self._spawn_host(self._directory)
            deadline = self._clock.seconds() + START_TIMEOUT
            while True:
                try:
                    return await self._get_uid()
                except HostUnreachable:
                    if process.poll() is not None or self._clock.seconds() > deadline:
                        process.kill()
                        raise
                await deferLater(self._clock, START_POLL_INTERVAL)

    async def stop_own_host(self) -> None:
        """This also stops a host that an earlier, killed bridge started."""
        self._is_stopped = True
        if self._directory is not None:
            with suppress(HostError):
                await self.send_request(Shutdown(), timeout=CONTROL_TIMEOUT)
            if self._process is not None:
                with suppress(subprocess.TimeoutExpired):
                    await from_asyncio(asyncio.to_thread(self._process.wait, CONTROL_TIMEOUT))

    async def _get_uid(self) -> int:
        uid: int = await self.send_request(GetUid(), int, CONTROL_TIMEOUT)
        return uid

    def _spawn_host(self, directory: Path) -> subprocess.Popen[bytes]:
        # Its own session keeps a terminal's Ctrl-C from reaching it, and it gets no secret of the bridge.
        arguments = ["agent-host", "--directory", str(directory), "--orphan-timeout", str(ORPHAN_TIMEOUT)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from bridge.cli.main import main; main()", *arguments],
            env={name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self._process

    async def _open_connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if len(os.fsencode(self._socket_path)) <= MAX_SOCKET_PATH_BYTES:
            return await asyncio.open_unix_connection(self._socket_path, limit=MAX_LINE_BYTES)
        with tempfile.TemporaryDirectory() as directory:
            os.symlink(os.path.abspath(self._socket_path), link := os.path.join(directory, SOCKET_NAME))
            return await asyncio.open_unix_connection(link, limit=MAX_LINE_BYTES)

    async def _send_request(self, request: Request, result_type: Any, timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout):
                reader, writer = await self._open_connection()
                with closing(writer):
                    writer.write(msgspec.json.encode(request) + b"\n")
                    line = await reader.readuntil()
        except (OSError, asyncio.IncompleteReadError) as error:
            detail = f"{self._socket_path}: {str(error) or 'timed out'}"
            raise HostUnreachable("The agent host is not running", detail) from None
        response = msgspec.json.decode(line, type=Response[result_type])
        if response.error:
            raise HostError(*response.error)
        return response.result

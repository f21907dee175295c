"""An agent's process group, with the end of its standard error for the operator."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from subprocess import PIPE

from bridge.backends.local.host.driver import AgentUnusable
from bridge.backends.local.sandbox import Launch
from bridge.config.snapshot import MIB
from bridge.protocol.model import JsonObject

MAX_LINE_BYTES = 32 * MIB
MAX_STDERR_BYTES = 2000
# Seconds for an agent to save its session and exit after the end of its input.
EXIT_TIMEOUT = 2
# Shorter values, such as 1 or true, are not secrets, and would match unrelated text.
MIN_SECRET_LENGTH = 8


class ChildProcess:
    def __init__(self, process: asyncio.subprocess.Process, launch: Launch) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdin, self._stdout = process.stdin, process.stdout
        self._process = process
        self._environment = launch.environment
        self._stderr_tail = b""
        self._stderr_reader = asyncio.create_task(self._read_stderr(process.stderr))
        self._exit_waiter = asyncio.create_task(self._wait_for_exit())

    @classmethod
    async def spawn(cls, launch: Launch, max_line_bytes: int = MAX_LINE_BYTES) -> ChildProcess:
        try:
            process = await asyncio.create_subprocess_exec(
                *launch.command,
                env=launch.environment,
                cwd=launch.directory,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
                limit=max_line_bytes,
            )
        except OSError as error:
            raise AgentUnusable("The agent cannot start", f"{launch.command[0]}: {error.strerror}") from None
        return cls(process, launch)

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    async def read_message(self) -> JsonObject | None:
        """Return the next line that is a JSON object, with unpaired surrogates replaced, or None at EOF."""
        while True:
            try:
                line = await self._stdout.readline()
            except ValueError:
                raise ConnectionError("the agent wrote a line that exceeds the size limit") from None
            if not line:
                return None
            with suppress(ValueError, RecursionError):  # some agents print log lines here
                text = json.dumps(json.loads(line), ensure_ascii=False)
                if isinstance(message := json.loads(text.encode(errors="replace")), dict):
                    return message

    async def stop(self, timeout: float = EXIT_TIMEOUT, *, sends_sigterm: bool = False) -> None:
        self.stdin.close()
        await asyncio.wait([self._exit_waiter], timeout=timeout)
        if sends_sigterm and self.exit_status is None:
            with suppress(ProcessLookupError):
                self._process.terminate()
            await asyncio.wait([self._exit_waiter], timeout=EXIT_TIMEOUT)
        if self.exit_status is None:
            self._kill_group()
        await asyncio.wait([self._exit_waiter, self._stderr_reader], timeout=EXIT_TIMEOUT)

    def format_diagnostics(self, message: str = "") -> str:
        """Return `message` and the end of standard error, without the values of the configured variables."""
        text = f"{message}\n{self._stderr_tail.decode(errors='replace')}"
        for name, value in self._environment.items():
            if len(value) >= MIN_SECRET_LENGTH:
                text = text.replace(value, f"${name}")
        return " ".join(text.split())

    async def _read_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(MIB):
            self._stderr_tail = (self._stderr_tail + chunk)[-MAX_STDERR_BYTES:]

    async def _wait_for_exit(self) -> None:
        await self._process.wait()
        self._kill_group()  # a child that inherited stdout would otherwise hide the exit

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

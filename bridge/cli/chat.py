"""The `chat` command: an interactive session that sends each input line to one agent."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import asyncio
lazy import termios

import click
lazy from twisted.internet.defer import Deferred

from bridge.cli.agent_commands import send_and_stream
from bridge.cli.client_options import SECRETS_HELP, add_agent_options, build_timeout_error, call_agent
from bridge.cli.exit_codes import ExitCode, get_exit_code
from bridge.cli.printer import Printer
from bridge.client.errors import TimedOut
from bridge.client.files import MAX_FILE_BYTES, file_part
from bridge.protocol.errors import A2AError
from bridge.protocol.model import Part, Task
from bridge.protocol.text import format_single_line
lazy from bridge.cli.runtime import install_reactor
lazy from bridge.client.agent import Agent, user_message
lazy from bridge.scheduling.coroutines import run_with_timeout

_HELP = "/file PATH attaches a file to the next message, /new starts a new context, /quit or Ctrl-D exits."
# Matches a single word only, so that a message can begin with an absolute path.
_COMMAND = re.compile(r"/[\w?]+")


@click.command("chat", epilog=SECRETS_HELP, help=f"Chat with the agent at URL.\n\n{_HELP}")
@click.argument("url")
@click.option("--context", default="", metavar="ID", help="Continue a conversation")
@add_agent_options
def run_chat(url: str, context: str, timeout: float | None, **flags: Any) -> None:
    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        printer.print_diagnostic(f"Talking with {format_single_line(agent.card.name)}. {_HELP}")
        conversation = _Conversation(agent, printer, context, timeout)
        while (line := await _read_line_in_thread()) is not None and line not in ("/quit", "/exit"):
            await conversation.handle_line(line)
        return conversation.exit_code

    with _enable_line_editing():
        call_agent(url, {**flags, "timeout": None}, run_command)  # `timeout` applies per message


class _Conversation:
    def __init__(self, agent: Agent, printer: Printer, context_id: str, timeout: float | None) -> None:
        self._agent, self._printer, self._timeout = agent, printer, timeout
        self._context_id = context_id
        self._interrupted_task_id = ""
        self._attachments: list[Part] = []
        self.exit_code = ExitCode.OK

    async def handle_line(self, line: str) -> None:
        try:
            if line == "/new":
                await self._reset_context()
            elif line.startswith("/file "):
                path = line.removeprefix("/file ").strip(" '\"")
                self._attachments.append(file_part(Path(os.path.expanduser(path))))
            elif _COMMAND.fullmatch(line):
                self._printer.print_diagnostic(_HELP)
            elif line:
                await self._send_message(line)
        except A2AError as error:
            self._printer.print_error(error)
            self.exit_code = ExitCode.UNFINISHED if isinstance(error, TimedOut) else get_exit_code(error)
            if task := self._printer.open_task:
                self._context_id = task.context_id or self._context_id
                self._printer.print_resume_hint()

    async def _reset_context(self) -> None:
        interrupted_task_id, self._interrupted_task_id, self._context_id, self._attachments = (
            self._interrupted_task_id,
            "",
            "",
            [],
        )
        self._printer.reset_task()
        if interrupted_task_id:  # an input-required task can block the agent's other tasks
            with suppress(A2AError):
                await self._agent.cancel(interrupted_task_id)
            self.exit_code = ExitCode.OK

    async def _send_message(self, text: str) -> None:
        message = user_message(
            text, *self._attachments, context_id=self._context_id, task_id=self._interrupted_task_id
        )
        self._interrupted_task_id = (
            ""  # cleared first, so that a stale task id cannot fail every later message
        )
        self._printer.reset_task()
        try:
            result = await run_with_timeout(
                install_reactor(), self._timeout, send_and_stream(self._agent, self._printer, message)
            )
        except TimeoutError:
            raise build_timeout_error(self._timeout or 0) from None
        self._context_id, self._attachments = result.context_id or self._context_id, []
        self.exit_code = get_exit_code(result)
        if isinstance(result, Task) and self.exit_code is ExitCode.NEEDS_INPUT:
            self._interrupted_task_id = result.id


def _is_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


@contextmanager
def _enable_line_editing() -> Iterator[None]:
    if not _is_terminal():
        yield
        return
    with suppress(ImportError):
        import readline  # noqa: F401  enables line editing and history in input()
    terminal_attributes = termios.tcgetattr(sys.stdin)
    try:
        yield
    finally:  # readline does not restore the terminal attributes after Ctrl-C at the prompt
        termios.tcsetattr(sys.stdin, termios.TCSANOW, terminal_attributes)


async def _read_line_in_thread() -> str | None:
    """Read a line in a daemon thread. A thread-pool thread blocked on stdin would prevent process exit."""
    loop = asyncio.get_running_loop()
    line: Deferred[str | None] = Deferred()
    threading.Thread(
        target=lambda: loop.call_soon_threadsafe(line.callback, _read_line()), daemon=True
    ).start()
    return await line


def _read_line() -> str | None:
    with suppress(EOFError, OSError, UnicodeError):
        if _is_terminal():
            try:
                return input("> ").strip()
            except EOFError:
                print()  # Ctrl-D leaves the cursor after the prompt
                return None
        # Unbuffered, because Python cannot exit while a thread holds the lock of sys.stdin.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            if raw := stdin.readline(MAX_FILE_BYTES):
                return raw.decode("utf-8-sig", "surrogateescape").strip()
    return None

"""The options and the runner shared by the commands that call an agent."""

import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, get_args

import click

from bridge.cli.exit_codes import ExitCode, get_exit_code
from bridge.cli.printer import Printer
from bridge.client import errors
from bridge.client.options import OPTIONS, ClientOptions
from bridge.client.tool_specs import Transport
from bridge.protocol.errors import A2AError
from bridge.protocol.text import format_single_line
lazy from bridge.cli.runtime import Reactor, run  # --help and usage errors do not import Twisted
lazy from bridge.client.agent import Agent
lazy from bridge.client.client import Client
lazy from bridge.scheduling.coroutines import run_with_timeout

DEFAULT_FILES_DIR = "a2a-files"
SECRETS_HELP = "Secrets are read only from the environment: " + ", ".join(
    f"${option.variable}" for option in OPTIONS if option.sensitive
)


def build_timeout_error(timeout: float) -> A2AError:
    return errors.TimedOut(f"Timed out after {timeout:g} s (--timeout)")


def _format_flag(field: str) -> str:
    return "--" + field.removeprefix("client_").replace("_", "-")


def _build_connection_flags(flags: dict[str, Any]) -> list[str]:
    """Return the arguments that reproduce the connection and verification options in `flags`."""
    fields = [
        "transport",
        "protocol",
        "endpoint",
        *(option.field for option in OPTIONS if not option.sensitive),
    ]
    provided = [(_format_flag(field), flags[field]) for field in fields if flags[field]]
    provided += [("--extension", uri) for uri in flags["extensions"]]
    return [flag if value is True else f"{flag}={value}" for flag, value in provided]


def add_client_options[F: Callable[..., Any]](command: F) -> F:
    """Add a flag to `command` for each non-sensitive client option. Other OS users can read argv."""
    for option in reversed(OPTIONS):
        if not option.sensitive:
            flag = _format_flag(option.field)
            text = f"{option.description} [${option.variable}]"
            command = click.option(flag, option.field, is_flag=option.default is False, help=text)(command)
    return command


def load_options(flags: dict[str, Any]) -> ClientOptions:
    return ClientOptions.load(os.environ, {option.name: flags.get(option.field) for option in OPTIONS})


def add_agent_options[F: Callable[..., Any]](command: F) -> F:
    for decorate in (
        add_client_options,
        click.option("--extension", "extensions", multiple=True, metavar="URI", help="Request an extension"),
        click.option("--endpoint", metavar="URL", help="Call this URL instead of the card's"),
        click.option("--protocol", type=click.Choice(["1.0", "0.3"]), help="Default: the newest supported"),
        click.option(
            "--transport",
            type=click.Choice(get_args(Transport), case_sensitive=False),
            help="Default: the card's first",
        ),
        click.option(
            "--timeout",
            type=click.FloatRange(0, 10**9, min_open=True),
            metavar="SECONDS",
            help="Stop waiting after this timeout. The task keeps running",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print JSON, in A2A 1.0 form"),
    ):
        command = decorate(command)
    return command


def call_agent(
    url: str, flags: dict[str, Any], action: Callable[[Agent, Printer], Coroutine[Any, Any, ExitCode]]
) -> None:
    """Connect to the agent at `url`, run `action` and exit with the code that it returns."""
    printer = Printer(
        [url, *_build_connection_flags(flags)], Path(DEFAULT_FILES_DIR), as_json=flags["as_json"]
    )

    async def connect_and_run(client: Client) -> ExitCode:
        agent = await client.connect(
            url,
            transport=flags["transport"],
            version=flags["protocol"],
            endpoint_url=flags["endpoint"] or "",
            extensions=flags["extensions"],
            on_sign_in=lambda notice: printer.print_diagnostic(str(notice)),
            on_assumption=lambda text: printer.print_diagnostic(f"Note: {format_single_line(text)}"),
            retry_timeout=flags["timeout"],
        )
        return await action(agent, printer)

    async def main(reactor: Reactor) -> ExitCode:
        client = Client(reactor, load_options(flags))
        printer.files_directory = Path(
            os.path.expanduser(client.options.client_files_dir or DEFAULT_FILES_DIR)
        )
        try:
            return await run_with_timeout(client.clock, flags["timeout"], connect_and_run(client))
        finally:
            await client.close()

    try:
        code = run(main)
    except A2AError as error:
        printer.print_error(error)
        code = get_exit_code(error)
    except UnicodeEncodeError:
        printer.print_error(errors.BadInput("An argument or variable is not valid UTF-8 text"))
        code = ExitCode.BAD_INPUT
    except TimeoutError:
        printer.print_error(build_timeout_error(flags["timeout"]))
        code = ExitCode.UNFINISHED if printer.open_task else ExitCode.UNREACHABLE
    except BrokenPipeError:
        raise  # the reader closed the pipe; click exits without a message
    except OSError as error:
        printer.print_diagnostic(f"Error: Cannot write the output: {error.strerror}")
        sys.stdout = None  # prevents a second failing flush at interpreter exit
        raise SystemExit(ExitCode.BAD_INPUT) from None
    except KeyboardInterrupt:
        code = ExitCode.INTERRUPTED
    printer.print_resume_hint()
    raise SystemExit(int(code))

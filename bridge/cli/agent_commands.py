"""The commands that make one call to an agent: card, send, get, list, cancel and watch."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from bridge.cli.client_options import SECRETS_HELP, add_agent_options, call_agent
from bridge.cli.exit_codes import ExitCode, get_exit_code
from bridge.cli.printer import Printer
from bridge.client.errors import BadInput
from bridge.client.files import MAX_FILE_BYTES, file_part
from bridge.protocol import wire
from bridge.protocol.errors import A2AError
from bridge.protocol.model import STATE_NAMES, Event, Message, Part, Task, TaskState
from bridge.protocol.requests import MAX_PAGE_SIZE, ListTasksRequest
from bridge.protocol.text import format_single_line, format_status_line
from bridge.protocol.wire import filter_objects
lazy from bridge.client.agent import Agent, user_message

_STATES = {word: state for state, word in STATE_NAMES.items() if state is not TaskState.UNSPECIFIED}


@click.command("card", epilog=SECRETS_HELP)
@click.argument("url")
@add_agent_options
def show_card(url: str, **flags: Any) -> None:
    """Show the card of the agent at URL: the extended card, if your credentials grant access to it."""

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        card = await agent.best_card()
        if printer.as_json:
            printer.print_json(card.build_report())
            return ExitCode.OK
        skills = filter_objects(card.json.get("skills"))
        auth_methods = [
            " + ".join(required.scheme.label for required in requirement) or "none"
            for requirement in card.security.requirements
        ]
        rows = [
            ("Name", f"{card.name} {card.json.get('version') or ''}"),
            ("About", str(card.json.get("description") or "")),
            ("Card", f"{'extended' if card.extended else 'public'}, {card.signature}"),
            ("Sign-in", " or ".join(auth_methods) or "none"),
            *(("Endpoint", " ".join(endpoint)) for endpoint in card.endpoints),
            *(("Skill", f"{skill.get('name') or ''}: {skill.get('description') or ''}") for skill in skills),
        ]
        for label, value in rows:
            printer.print_line(f"{label:<10}{format_single_line(value)}")
        return ExitCode.OK

    call_agent(url, flags, run_command)


@click.command("send", epilog=SECRETS_HELP)
@click.argument("url")
@click.argument("text", default="")
@click.option("--file", "files", multiple=True, type=click.Path(path_type=Path), help="Attach a file")
@click.option("--data", multiple=True, metavar="JSON", help="Attach structured data")
@click.option("--context", default="", metavar="ID", help="Continue a conversation")
@click.option("--task", default="", metavar="ID", help="Answer a task's question")
@click.option("--no-wait", is_flag=True, help="Print the task's id and leave it running")
@add_agent_options
def send_message(
    url: str,
    text: str,
    files: tuple[Path, ...],
    data: tuple[str, ...],
    context: str,
    task: str,
    no_wait: bool,
    **flags: Any,
) -> None:
    """Send TEXT to the agent at URL. A TEXT of - is read from standard input.

    The answer streams to standard output, and progress to standard error.
    """
    if not (text or files or data):
        raise click.UsageError("There is nothing to send. Give TEXT, or - for standard input, or --file")
    if text == "-":
        stdin_bytes = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        if len(stdin_bytes) > MAX_FILE_BYTES:
            raise click.UsageError(f"Standard input is larger than {MAX_FILE_BYTES >> 20} MiB")
        text = stdin_bytes.decode("utf-8-sig", "surrogateescape")

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        parts = [*map(_parse_data_part, data), *map(file_part, files)]
        message = user_message(text, *parts, context_id=context, task_id=task)
        if not no_wait:
            return get_exit_code(await send_and_stream(agent, printer, message))
        result = await agent.start(message)
        if printer.as_json:
            printer.print_json_event(result)
        elif isinstance(result, Task):
            printer.print_line(format_single_line(result.id))
        else:
            printer.print_result(result)
        return ExitCode.TASK_FAILED if get_exit_code(result) is ExitCode.TASK_FAILED else ExitCode.OK

    call_agent(url, flags, run_command)


async def send_and_stream(agent: Agent, printer: Printer, message: Message) -> Task | Message:
    result = await agent.send(message, printer.on_event)
    printer.print_result(result)
    if printer.as_json:
        printer.print_json_event(result)
    return result


@click.command("get", epilog=SECRETS_HELP)
@click.argument("url")
@click.argument("task")
@add_agent_options
def get_task(url: str, task: str, **flags: Any) -> None:
    """Show the state and output of TASK."""

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        current_task = await agent.get(task)
        printer.print_task(current_task)
        return get_exit_code(current_task)

    call_agent(url, flags, run_command)


@click.command("watch", epilog=SECRETS_HELP)
@click.argument("url")
@click.argument("task")
@add_agent_options
def watch_task(url: str, task: str, **flags: Any) -> None:
    """Show the existing output of TASK, then stream it until it ends or requires input."""

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        def on_event(event: Event) -> None:
            printer.on_event(event)
            if printer.as_json:
                printer.print_json_event(event)

        final_task = await agent.watch(task, on_event)
        printer.print_result(final_task)
        return get_exit_code(final_task)

    call_agent(url, flags, run_command)


@click.command("cancel", epilog=SECRETS_HELP)
@click.argument("url")
@click.argument("task")
@add_agent_options
def cancel_task(url: str, task: str, **flags: Any) -> None:
    """Cancel TASK."""

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        canceled = await agent.cancel(task)
        if printer.as_json:
            printer.print_json(canceled)
        else:
            printer.print_line(format_status_line(canceled.status))
        return (
            ExitCode.UNFINISHED
            if get_exit_code(canceled) in (ExitCode.UNFINISHED, ExitCode.NEEDS_INPUT)
            else ExitCode.OK
        )

    call_agent(url, flags, run_command)


@click.command("list", epilog=SECRETS_HELP)
@click.argument("url")
@click.option("--context", default="", metavar="ID", help="Only this conversation")
@click.option("--state", type=click.Choice(list(_STATES), case_sensitive=False), help="Only this state")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="Maximum task count")
@add_agent_options
def list_tasks(url: str, context: str, state: str | None, limit: int, **flags: Any) -> None:
    """List your tasks at the agent, newest first: id, state, time and context."""

    async def run_command(agent: Agent, printer: Printer) -> ExitCode:
        state_filter = _STATES[state] if state else TaskState.UNSPECIFIED
        request = ListTasksRequest(
            context, state_filter, page_size=min(limit, MAX_PAGE_SIZE), history_length=0
        )
        tasks: list[Task] = []
        while len(tasks) < limit:
            page = await agent.list_tasks(request)
            tasks += page.tasks
            request.page_token = page.next_page_token
            if not (page.tasks and page.next_page_token):
                break
        if printer.as_json:
            printer.print_json({"tasks": tasks[:limit]})
            return ExitCode.OK
        for task in tasks[:limit]:
            fields = task.id, STATE_NAMES[task.status.state], task.status.timestamp, task.context_id
            printer.print_line("\t".join(map(format_single_line, fields)))
        return ExitCode.OK

    call_agent(url, flags, run_command)


def _parse_data_part(text: str) -> Part:
    try:
        return Part(data=wire.decode_json(text.encode(errors="surrogateescape")))
    except A2AError as error:
        raise BadInput(f"--data {wire.truncate_text(shlex.quote(text))}: {error.message}") from None

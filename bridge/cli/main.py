"""The CLI entry point. A subcommand's module is imported only when it runs, to keep `--help` fast."""

import sys
from pkgutil import resolve_name

import click

from bridge import __version__

# Command name: (import path of the click command, help summary).
COMMANDS = {
    "serve": ("bridge.cli.serve:serve_hub", "Serve Scion or local agents over A2A. This is the default."),
    "demo": ("bridge.cli.demo:run_demo", "Try the bridge against a simulated Hub."),
    "init": ("bridge.cli.init:init_installation", "Write the settings and keys of a new installation."),
    "check": ("bridge.cli.check:check_installation", "Test the settings, keys, database and Hub."),
    "backup": ("bridge.cli.backup:create_backup", "Copy the database and its key, while the bridge runs."),
    "migrate": ("bridge.cli.migrate:migrate_store", "Move a SQLite store to PostgreSQL."),
    "admin": ("bridge.cli.admin.commands:admin", "Inspect and control a running bridge."),
    "card": ("bridge.cli.agent_commands:show_card", "Show an agent's card."),
    "send": ("bridge.cli.agent_commands:send_message", "Send a message to an agent, and stream its answer."),
    "chat": ("bridge.cli.chat:run_chat", "Chat with an agent."),
    "get": ("bridge.cli.agent_commands:get_task", "Show a task."),
    "list": ("bridge.cli.agent_commands:list_tasks", "List your tasks at an agent."),
    "watch": ("bridge.cli.agent_commands:watch_task", "Stream a task until it ends or requires input."),
    "cancel": ("bridge.cli.agent_commands:cancel_task", "Cancel a task."),
    "mcp": ("bridge.cli.mcp_server:serve_mcp", "Give an MCP host the tools to call agents."),
    "claude": ("bridge.cli.claude:serve_claude", "Serve Claude over A2A, with no open session."),
    "acp": ("bridge.cli.acp:serve_acp_agent", "Serve a coding agent that speaks ACP, with no YAML."),
    "agent-host": ("bridge.cli.agent_host:run_agent_host", "Run local agents' processes for a bridge."),
}
DEFAULT_COMMAND = "serve"
# The single-dash long options match Go's flag syntax.
HELP_OPTIONS, VERSION_OPTIONS = ("-h", "--help", "-help"), ("--version", "-version")
CONFIG_OPTIONS = ("--config", "-config")


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = resolve_name(COMMANDS[cmd_name][0])
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in COMMANDS.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": HELP_OPTIONS})
@click.version_option(__version__, *VERSION_OPTIONS, prog_name="scion-a2a-bridge")
def cli() -> None:
    """Put local coding agents and Scion agents on the A2A protocol, and call other A2A agents.

    With no command it serves: scion-a2a-bridge --config FILE
    """


def main() -> None:
    cli(_move_command_first(sys.argv[1:]), prog_name="scion-a2a-bridge")


def _move_command_first(arguments: list[str]) -> list[str]:
    """Move the subcommand to the front of `arguments`, so that `--config FILE check` works."""
    if arguments and arguments[0] in HELP_OPTIONS + VERSION_OPTIONS:
        return arguments
    for index, argument in enumerate(arguments):
        if not argument.startswith("-") and not (index and arguments[index - 1] in CONFIG_OPTIONS):
            if argument == "admin":  # its options belong to its own subcommands
                return [*arguments[index:], *arguments[:index]]
            return [argument, *arguments[:index], *arguments[index + 1 :]]
    return [DEFAULT_COMMAND, *arguments]

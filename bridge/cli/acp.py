"""The `acp` command: serves one coding agent, as an entry of `local_agents` would."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import click

from bridge.app.installation import ensure_api_key_file
from bridge.cli.errors import translate_setup_errors
from bridge.cli.serve import run_until_stopped
from bridge.config.errors import ConfigError
from bridge.config.loader import Bootstrap, build_bootstrap
from bridge.config.manager import ConfigManager
from bridge.config.snapshot import LOCAL_PROJECT, Approvals

_TOOL_KIND = click.Choice(Approvals.__struct_fields__)
_OPTIONS_BY_SETTING = {
    "auth.api_key_file": "--api-key-file",
    "bridge.external_url": "--url",
    "bridge.listen_address": "--listen",
    "state.database": "--state-dir",
    "local_agents": "acp",
    "local_agents[0]": "acp",
    "local_agents[0].env": "--env",
    "local_agents[0].home_template": "--home-template",
    "local_agents[0].name": "--name",
    "local_agents[0].read_only_paths": "--read-only-path",
    "local_agents[0].workspace_repository": "--workspace-repository",
    "local_agents[0].workspace_template": "--workspace-template",
}


@contextmanager
def _translate_setting_names() -> Iterator[None]:
    """Replace the key of a ConfigError with the option that sets it, since this command reads no YAML."""
    try:
        yield
    except ConfigError as error:
        key = "--env" if error.key.startswith("local_agents[0].env.") else error.key
        raise ConfigError(_OPTIONS_BY_SETTING.get(key, key), error.reason) from None


def _print_send_command(base_url: str, name: str, api_key_file: str | None) -> None:
    agent_url = f"{base_url}/projects/{LOCAL_PROJECT}/agents/{name}"
    key_assignment = f"A2A_API_KEY=$(cat {shlex.quote(api_key_file)}) " if api_key_file else ""
    origin = urlsplit(base_url)._replace(path="").geturl()
    click.echo(
        f"The agent is at {agent_url}. Its X-API-Key is in {api_key_file or '$A2A_API_KEY'}. To call it:\n\n"
        f"  {key_assignment}A2A_CREDENTIAL_ORIGINS={shlex.quote(origin)} \\\n"
        f"    scion-a2a-bridge send {shlex.quote(agent_url)} Hello\n"
    )


def _parse_variables(_context: object, _parameter: object, values: tuple[str, ...]) -> dict[str, str]:
    """The loader expands `${NAME}`, and reports a variable that is not set."""
    pairs = (value.partition("=") for value in values)
    return {name: text if separator else f"${{{name}}}" for name, separator, text in pairs}


@click.command("acp", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--name", default="agent", show_default=True, help="The agent's name in its URL")
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:8443", show_default=True)
@click.option("--url", help="The bridge's URL in the card [default: from --listen]")
@click.option(
    "--api-key-file",
    metavar="FILE",
    help="Holds the key that callers send [default: $A2A_API_KEY, or a generated api-key in --state-dir]",
)
@click.option(
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=_parse_variables,
    help="Give the agent a variable, such as its model key. Without VALUE, pass this process's",
)
@click.option("--read-only-path", metavar="PATH", multiple=True, help="Add a path to the sandbox")
@click.option("--home-template", metavar="DIRECTORY", help="Copied to each conversation's HOME")
@click.option("--workspace-template", metavar="DIRECTORY", help="Copied to each conversation's workspace")
@click.option(
    "--workspace-repository", metavar="DIRECTORY", help="A git repository to check out there instead"
)
@click.option("--ask", type=_TOOL_KIND, multiple=True, help="Let the caller approve this kind of tool")
@click.option("--allow", type=_TOOL_KIND, multiple=True, help="Approve this kind of tool without asking")
@click.option("--no-sandbox", is_flag=True, help="Let the agent, and so each caller, read all your files")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="a2a-acp-state",
    show_default=True,
    help="Keeps tasks and workspaces across restarts",
)
def serve_acp_agent(
    command: tuple[str, ...],
    name: str,
    listen: str,
    url: str | None,
    api_key_file: str | None,
    env: dict[str, str],
    read_only_path: tuple[str, ...],
    home_template: str | None,
    workspace_template: str | None,
    workspace_repository: str | None,
    ask: tuple[str, ...],
    allow: tuple[str, ...],
    no_sandbox: bool,
    state_dir: Path,
) -> None:
    """Serve the coding agent that COMMAND starts, such as `opencode acp`, in a sandbox."""
    agent = {
        "name": name,
        "command": list(command),
        "env": env,
        "read_only_paths": list(read_only_path),
        "home_template": home_template,
        "workspace_template": workspace_template,
        "workspace_repository": workspace_repository,
        "approvals": dict.fromkeys(allow, "allow") | dict.fromkeys(ask, "caller"),
        "sandbox": "none" if no_sandbox else "bubblewrap",
    }
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (api_key_file or os.environ.get("A2A_API_KEY")):
            api_key_file = str(ensure_api_key_file(state_dir))
    except OSError as error:
        raise click.ClickException(
            f"--state-dir: {error.filename} cannot be made: {error.strerror}"
        ) from None
    document = {
        "bridge": {"listen_address": listen, "external_url": url},
        "auth": {"scheme": "apiKey", "api_key_file": api_key_file},
        "state": {"database": str(state_dir / "tasks.db")},
        "local_agents": [agent],
    }

    def load_settings() -> Bootstrap:
        return build_bootstrap(document, os.environ)

    with translate_setup_errors(), _translate_setting_names():
        manager = ConfigManager(load_settings)
        run_until_stopped(
            manager, lambda: _print_send_command(manager.live.current.bridge.external_url, name, api_key_file)
        )

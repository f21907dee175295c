"""The `demo` command."""

import secrets
import shlex
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from bridge.cli import runtime
from bridge.cli.errors import translate_setup_errors
lazy from bridge.admin.console.snippets import build_agent_url, build_curl_command
lazy from bridge.app.demo import INTERACTIVE_AGENT, run_demo_application

_GUIDE = """\
The bridge is running at {url}
The Hub, its agents and their traffic are SIMULATED. The API key below is valid for this run, on loopback.

A blocking call:

  {send}

A stream:

  {stream}

The agent's card:

  curl -s -H "{header}" {agent}/.well-known/agent-card.json

A chat (say "ask me" and the agent asks a question):

  A2A_API_KEY={api_key} A2A_CREDENTIAL_ORIGINS=apiKey={url} \\
    {program} chat {agent}

The agents as MCP tools, in Claude Code or any other host that takes a URL and a header:

  claude mcp add --transport http demo {url}/mcp --header "{header}"

The operators' console:

  {console_link}

That link works once, within 5 minutes. For another:

  {program} admin login --token-file {token_file}

The log follows. One simulated webhook is down on purpose. Press Ctrl-C to stop."""


@click.command("demo")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The A2A port. By default any free one."
)
def run_demo(port: int) -> None:
    """Try the bridge and its console against a simulated Hub. No state is persisted."""
    with translate_setup_errors(), TemporaryDirectory(prefix="scion-a2a-demo-") as directory:
        runtime.run(partial(_serve_demo, port, Path(directory)))


async def _serve_demo(port: int, directory: Path, reactor: runtime.Reactor) -> None:
    stopped = runtime.wait_for_stop_signal()
    api_key = f"demo-{secrets.token_hex(16)}"
    header = f"X-API-Key: {api_key}"
    async with run_demo_application(reactor, port, directory, api_key) as addresses:
        assert addresses.create_login_link is not None
        agent_url = build_agent_url(addresses.url, INTERACTIVE_AGENT)
        click.echo(
            _GUIDE.format(
                url=addresses.url,
                agent=agent_url,
                send=build_curl_command(agent_url, "SendMessage", header=header),
                stream=build_curl_command(agent_url, "SendStreamingMessage", header=header),
                api_key=api_key,
                header=header,
                program=shlex.quote(sys.argv[0]),
                console_link=(await addresses.create_login_link()).url,
                token_file=shlex.quote(str(directory / "state.db.admin-token")),
            )
        )
        await stopped

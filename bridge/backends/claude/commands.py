"""Parses the arguments of /a2a-serve and formats its output."""

import shlex
from typing import Any

import click

from bridge.backends.claude.options import OPTIONS, ServerOptions, build_click_option
from bridge.backends.claude.relay import RelayError
from bridge.backends.claude.settings import is_unauthenticated, split_list
from bridge.config.addresses import is_loopback, parse_http_host
from bridge.config.snapshot import Snapshot
from bridge.protocol.paths import CARD_PATH

_SERVE_COMMAND = click.Command(
    "/a2a-serve",
    params=[
        *map(build_click_option, OPTIONS),
        click.Option(["--help"], is_flag=True, hidden=True),
    ],
    help="Serve this session as an A2A agent. A flag replaces the saved option for this run.",
    add_help_option=False,
)


def parse_flags(arguments: str) -> dict[str, Any]:
    """Raises RelayError with the usage error, or with the help text if `arguments` contains --help."""
    try:
        argv = shlex.split(arguments)
    except ValueError as error:
        raise RelayError(f"{error} after /a2a-serve") from None
    try:
        context = _SERVE_COMMAND.make_context(_SERVE_COMMAND.name, argv)
    except click.UsageError as error:
        raise RelayError(f"{error.format_message()} See /a2a-serve --help.") from None
    if context.params["help"]:
        raise RelayError(context.get_help())
    return context.params


def format_summary(options: ServerOptions, snapshot: Snapshot) -> list[str]:
    """Return output lines with the server's addresses, its authentication and configuration warnings."""
    base_url = snapshot.bridge.external_url
    lines = [f"Card: {base_url}{CARD_PATH}"]
    if options.transports != "grpc":
        lines += [f"JSON-RPC: {base_url}/a2a/jsonrpc", f"HTTP+JSON: {base_url}/a2a/rest"]
    if options.transports != "http":
        host = base_url.partition("//")[2].rpartition(":")[0]
        lines.append(f"gRPC: {host}:{snapshot.bridge.grpc_listen_address.rpartition(':')[2]}")
    lines.append(f"Sign-in: {_describe_authentication(options)}")
    if not options.tls_cert and not is_loopback(options.host.strip("[]")):
        lines.append("There is no TLS, so credentials can be read on the network. Set tlsCert and tlsKey.")
    if is_loopback(parse_http_host(base_url)) and not is_loopback(options.host.strip("[]")):
        lines.append("Other machines get no card until you set publicHost.")
    return lines


def _describe_authentication(options: ServerOptions) -> str:
    if is_unauthenticated(options):
        users = ", ".join(["this OS user", "root", *split_list(options.allowed_users)])
        return f"none; tasks are accepted from local programs of {users}"
    secrets = {"an API key": options.api_key, f"a token from {options.oidc_issuer}": options.oidc_issuer}
    alternatives = " or ".join(name for name, value in secrets.items() if value)
    return " and ".join(filter(None, [options.tls_client_ca and "a client certificate", alternatives]))

"""Checks that the admin listener can start, or that a running bridge serves it."""

import os
from pathlib import Path
from typing import Any

from bridge.admin.client import CONNECT_TIMEOUT, AdminClient
from bridge.admin.errors import AdminError
from bridge.admin.model import Setting
from bridge.admin.token_file import list_token_paths, read_token_file
from bridge.app import sockets
from bridge.config.errors import ConfigError
from bridge.config.loader import read_secret
from bridge.config.snapshot import Snapshot, Tls
lazy from bridge.admin.oidc import OidcLogin
lazy from bridge.auth.tls import ServerTls


def check_admin_listener(reactor: Any, snapshot: Snapshot) -> str:
    """Return a description of the listener. Blocks. Raises ConfigError."""
    settings = snapshot.admin
    if settings.tls.cert:
        ServerTls(Tls(cert=settings.tls.cert, key=settings.tls.key), "admin.tls")
    if settings.oidc.issuer:
        OidcLogin(reactor, settings.oidc)
    read_secret("", settings.metrics_token_file, "admin.metrics_token_file")
    token_paths = list_token_paths(snapshot)
    if url := _find_running_listener(token_paths):
        return f"the running bridge answers at {url}"
    sockets.bind_listener(settings.listen_address, "admin.listen_address").close()
    _check_token_path(token_paths[0])
    return f"can listen on {settings.listen_address}"


def _find_running_listener(token_paths: list[Path]) -> str:
    """Return its URL, or an empty string. A crash leaves a token file that nothing answers to."""
    if not any(map(os.path.exists, token_paths)):
        return ""
    endpoint = read_token_file(token_paths)
    try:
        AdminClient(endpoint, CONNECT_TIMEOUT).get("/api/config", list[Setting])
    except AdminError:
        return ""
    return endpoint.url


def _check_token_path(path: Path) -> None:
    directory = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path) or not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise ConfigError("admin.token_file", f"cannot write {path}. Name a file in a writable directory")

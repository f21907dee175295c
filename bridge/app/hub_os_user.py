"""For `check`: whether the plugin port would accept the OS user of a Hub on this machine."""

import os
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThread

from bridge.config.snapshot import Snapshot
from plugin_rpc.errors import PortError
from plugin_rpc.peer_check import ROOT_UID, AllowedUsers, PeerCheck, PeerRejected, resolve_uid
from plugin_rpc.port import ALLOWED_USERS_SETTING

# `User=` in systemd/scion-a2a-bridge.service.
SERVICE_USER = "scion-a2a-bridge"
CONNECT_TIMEOUT = 5
# A connection has no owner until the Hub accepts it.
ACCEPT_POLL_INTERVAL = 0.05
MAX_ACCEPT_POLLS = 20


async def check_hub_os_user(reactor: Any, snapshot: Snapshot) -> tuple[str, str]:
    """Return a status (ok, note or FAIL) and its text. Raises PortError if an allowed user does not exist."""
    users = AllowedUsers(reactor, snapshot.plugin.allowed_users, ALLOWED_USERS_SETTING)
    hub_uid = await _find_hub_uid(reactor, snapshot.hub.endpoint)
    if hub_uid is None:
        names = ", ".join(["the bridge's own", "root", *snapshot.plugin.allowed_users])
        hint = f"If the Hub runs on this machine as another, add it to {ALLOWED_USERS_SETTING}"
        return "ok", f"accepts these OS users: {names}. {hint}"
    name = await users.get_user_name(hub_uid)
    if hub_uid in users.uids or hub_uid == _get_service_uid(snapshot):
        return "ok", f"accepts OS user {name}, which serves hub.endpoint"
    message = (
        f"rejects OS user {name}, which serves hub.endpoint. Add {name} to {ALLOWED_USERS_SETTING}; "
        "if that is a proxy, add the Hub's user instead"
    )
    # If `allowed_users` is set, it presumably names the Hub's user, so `hub_uid` may belong to a proxy.
    return "note" if snapshot.plugin.allowed_users else "FAIL", message


async def _find_hub_uid(reactor: Any, endpoint: str) -> int | None:
    url, peer_check = urlsplit(endpoint), PeerCheck(reactor)
    address = url.hostname, url.port or (443 if url.scheme == "https" else 80)
    with suppress(OSError), await deferToThread(socket.create_connection, address, CONNECT_TIMEOUT) as hub:
        for _ in range(MAX_ACCEPT_POLLS):
            with suppress(PeerRejected):
                owner = await peer_check.authorize_peer(hub)
                return owner.uid if owner else None
            await deferLater(reactor, ACCEPT_POLL_INTERVAL)
    return None


def _get_service_uid(snapshot: Snapshot) -> int:
    """Root runs `check` on behalf of the service, whose user owns the SQLite file once it has started."""
    if os.geteuid() == ROOT_UID:
        with suppress(OSError):
            return os.stat(snapshot.state.database).st_uid
        with suppress(PortError):
            return resolve_uid(SERVICE_USER, "User")
    return os.geteuid()

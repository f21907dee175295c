"""The gateway of a Claude server that has no credential, which checks each caller's OS user instead."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from txaio.tx import make_logger

from bridge.config.errors import ConfigError
from bridge.protocol.errors import PermissionDenied
from bridge.server.gateway import Gateway
from bridge.server.request_context import RequestContext
from plugin_rpc.errors import PortError
from plugin_rpc.peer_check import AllowedUsers, PeerCheck, PeerRejected

log = make_logger()

_OPTION_NAME = "allowedUsers"


class LocalUserGateway(Gateway):
    def __init__(self, peer_check: PeerCheck, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._peer_check = peer_check

    async def authenticate_caller(self, call: RequestContext) -> None:
        try:
            if call.connection is None or await self._peer_check.authorize_peer(call.connection) is None:
                raise PeerRejected("it is not on this machine")
        except PeerRejected as error:
            log.warn("Rejected a caller from {peer}: {reason}", peer=call.credentials.peer, reason=str(error))
            raise PermissionDenied(f"The caller was rejected: {error}") from None
        await super().authenticate_caller(call)


def create_gateway_factory(reactor: Any, allowed_users: Iterable[str]) -> Callable[..., Gateway]:
    """Return `make_gateway` for `Application.start_serving`. Raises ConfigError for an unknown user."""
    try:
        rule = AllowedUsers(reactor, allowed_users, _OPTION_NAME)
    except PortError as error:
        raise ConfigError(_OPTION_NAME, str(error).removeprefix(f"{_OPTION_NAME}: ")) from None
    return partial(LocalUserGateway, PeerCheck(reactor, [rule]))

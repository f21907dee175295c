"""Serves the admin service on `admin.listen_address`."""

import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from twisted.protocols.tls import TLSMemoryBIOFactory

from bridge.admin.api import ApiRoutes
from bridge.admin.console.pages import Console
from bridge.admin.login import LoginRoutes
from bridge.admin.service import AdminService
from bridge.admin.sessions import TOKEN_BYTES, SessionStore
from bridge.admin.site import AdminSite, LimitedFactory, RootResource
from bridge.admin.token_file import AdminEndpoint, list_token_paths, write_token_file
from bridge.config.loader import read_secret
from bridge.config.snapshot import Tls
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
lazy from bridge.admin.oidc import OidcLogin
lazy from bridge.auth.tls import ServerTls


class AdminServer:
    def __init__(
        self,
        reactor: Any,
        service: AdminService,
        db: Database,
        cipher: SecretCipher,
        local_url: str,
        bridge_url: str,
    ) -> None:
        """`local_url` and `bridge_url` are this listener's and the callers'. Raises ConfigError."""
        self._reactor = reactor
        self.service = service
        self._bridge_url = bridge_url
        self._settings = settings = service.config.current.admin
        tls = Tls(cert=settings.tls.cert, key=settings.tls.key)
        self._tls = ServerTls(tls, "admin.tls") if tls.cert else None
        certificate_path = settings.tls.cert and os.path.abspath(settings.tls.cert)
        self._endpoint = AdminEndpoint(local_url, secrets.token_urlsafe(TOKEN_BYTES), certificate_path)
        self.url = settings.external_url or local_url
        self.login = LoginRoutes(
            SessionStore(db),
            cipher,
            OidcLogin(reactor, settings.oidc) if settings.oidc.issuer else None,
            self.url,
            self._endpoint.token,
            read_secret("", settings.metrics_token_file, "admin.metrics_token_file"),
        )

    @asynccontextmanager
    async def serve_requests(self, listener: socket.socket) -> AsyncIterator[None]:
        api = ApiRoutes(self.service).app.resource()
        root = RootResource(
            {b"api": api, b"metrics": api, b"auth": self.login.app.resource()},
            Console(self._reactor, self.service, self._bridge_url).app.resource(),
            self._settings.external_url,
            self.login.authenticate_request,
        )
        site: Any = AdminSite(root, self._reactor)
        factory = LimitedFactory(  # type: ignore[no-untyped-call]
            TLSMemoryBIOFactory(self._tls, False, site, self._reactor) if self._tls else site
        )
        token_path = list_token_paths(self.service.config.current)[0]
        write_token_file(token_path, self._endpoint)
        port = self._reactor.adoptStreamPort(listener.fileno(), listener.family, factory)
        try:
            yield
        finally:
            with suppress(OSError):
                token_path.unlink()
            await port.stopListening()
            factory.abort_connections()

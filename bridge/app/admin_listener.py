"""Starts the admin listener of an application."""

from typing import Any

from bridge.app import sockets
from bridge.app.application import Application
lazy from bridge.admin.server import AdminServer
lazy from bridge.admin.service import AdminService


async def start_admin_server(reactor: Any, application: Application, service: AdminService) -> AdminServer:
    """Call before the task service starts, so that the usage counts include all of its events."""
    settings = application.config.current.admin
    with sockets.bind_listener(settings.listen_address, "admin.listen_address") as listener:
        local_url = sockets.get_local_url(listener, tls=bool(settings.tls.cert))
        server = AdminServer(reactor, service, application.db, application.cipher, local_url, application.url)
        await application.cleanup.enter_async_context(server.serve_requests(listener))
    service.usage.start()
    application.cleanup.push_async_callback(service.usage.stop)
    return server

"""Runs the production server with a given backend, as the main coroutine of a test program."""

from txaio.tx import make_logger

from bridge.cli import runtime


async def serve_backend(backend, config_path, reactor):
    # Importing Klein installs a reactor, so these imports wait until `runtime.run` has installed its own.
    from bridge.app.application import Application, freeze_gc
    from bridge.config.live import LiveConfig
    from bridge.config.loader import load_config
    from bridge.tasks.backend_registry import BackendRegistry
    from bridge.telemetry.logs import start_logging

    config = LiveConfig(load_config(config_path).snapshot)
    start_logging(config)
    async with Application(reactor, config) as application:
        application.start_backends(BackendRegistry([backend]))
        await application.start_serving()
        freeze_gc()
        make_logger().warn("Serving A2A", url=application.url, grpc_port=application.grpc_port, plugin="")
        await runtime.wait_for_stop_signal()

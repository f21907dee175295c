"""Enables span export if an OTLP endpoint is set. Otherwise OpenTelemetry is not imported."""

import os
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

from twisted.internet.threads import deferToThread
from txaio.tx import make_logger

from bridge.server.gateway import Gateway
from bridge.tasks.backend_registry import BackendRegistry

log = make_logger()

# Seconds that a shutdown waits for the remaining spans to be exported.
FLUSH_TIMEOUT = 2
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def configure_tracing(
    cleanup: AsyncExitStack,
) -> tuple[Callable[..., BackendRegistry], Callable[..., Gateway]]:
    """Return the factories of the backend registry and the gateway, which add spans if export is enabled."""
    if not _is_export_enabled():
        return BackendRegistry, Gateway
    try:
        from bridge.telemetry import spans
    except ImportError:
        log.warn("No spans are exported without the otel extra: pip install 'scion-a2a-bridge[otel]'")
        return BackendRegistry, Gateway
    provider = spans.make_provider()
    cleanup.push_async_callback(deferToThread, _flush_spans, provider.shutdown)
    tracer = provider.get_tracer("bridge")
    return partial(spans.TracedBackendRegistry, tracer), partial(spans.TracedGateway, tracer)


def _is_export_enabled() -> bool:
    get_variable = os.environ.get
    is_disabled = (
        get_variable("OTEL_SDK_DISABLED", "").lower() == "true"
        or get_variable("OTEL_TRACES_EXPORTER") == "none"
    )
    return not is_disabled and any(map(get_variable, _ENDPOINTS))


def _flush_spans(shut_down: Callable[[], None]) -> None:
    """Run `shut_down` for up to `FLUSH_TIMEOUT`. The SDK has no timeout, and retries a failed export."""
    flush_thread = threading.Thread(target=shut_down, daemon=True)
    flush_thread.start()
    flush_thread.join(FLUSH_TIMEOUT)

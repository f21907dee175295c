"""Wrappers that add OpenTelemetry spans, so that the gateway and the backend need no tracing code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bridge import __version__
from bridge.protocol.dialect import Dialect
from bridge.protocol.errors import A2AError
from bridge.protocol.model import Task
from bridge.protocol.operations import Operation
from bridge.server.authorized_streams import AuthorizedStream
from bridge.server.gateway import Gateway
from bridge.server.request_context import RequestContext
from bridge.tasks.backend import Backend
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.turn import Turn

_W3C = TraceContextTextMapPropagator()


def make_provider() -> TracerProvider:
    """Create a provider whose exporter and sampler are configured by the standard `OTEL_*` variables."""
    resource = Resource.create({SERVICE_NAME: "scion-a2a-bridge", SERVICE_VERSION: __version__})
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


class TracedGateway(Gateway):
    def __init__(self, tracer: Tracer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tracer = tracer

    async def invoke_operation(
        self, context: RequestContext, operation: Operation, dialect: Dialect, request: Any
    ) -> Any:
        with self._start_span(context, operation) as span:
            result = await super().invoke_operation(context, operation, dialect, request)
            if isinstance(result, Task):
                span.set_attribute("a2a.task.id", result.id)
            return result

    async def open_stream(
        self,
        context: RequestContext,
        operation: Operation,
        dialect: Dialect,
        request: Any,
        last_event_id: str = "",
    ) -> AuthorizedStream:
        with self._start_span(context, operation):
            return await super().open_stream(context, operation, dialect, request, last_event_id)

    @contextmanager
    def _start_span(self, context: RequestContext, operation: Operation) -> Iterator[Span]:
        attributes = {"a2a.agent": str(context.agent), "a2a.request.id": context.request_id}
        with _start_child_span(self._tracer, context, operation.name, SpanKind.SERVER, attributes) as span:
            yield span


class TracedBackendRegistry(BackendRegistry):
    def __init__(self, tracer: Tracer, backends: Sequence[Backend]) -> None:
        super().__init__(backends)
        self._tracer = tracer

    async def run_turn(self, turn: Turn) -> None:
        attributes = {"a2a.agent": str(turn.agent), "a2a.task.id": turn.task_id}
        with _start_child_span(self._tracer, turn, "turn", SpanKind.CONSUMER, attributes) as span:
            span.set_attribute("a2a.turn.resumed", turn.is_resumed)
            await super().run_turn(turn)


@contextmanager
def _start_child_span(
    tracer: Tracer, carrier: RequestContext | Turn, name: str, kind: SpanKind, attributes: dict[str, str]
) -> Iterator[Span]:
    """Start a child span of `carrier.trace`, and set `carrier.trace` to it as the parent of later spans."""
    parent = _W3C.extract({"traceparent": carrier.trace}, Context())
    span = tracer.start_span(name, parent, kind, attributes)
    headers: dict[str, str] = {}
    _W3C.inject(headers, set_span_in_context(span, parent))
    carrier.trace = headers.get("traceparent", carrier.trace)
    try:
        yield span
    except Exception as error:
        # Record only the error type, because the message can contain caller input.
        span.set_attribute(
            "error.type", error.reason if isinstance(error, A2AError) else type(error).__name__
        )
        span.set_status(StatusCode.ERROR)
        raise
    finally:
        span.end()

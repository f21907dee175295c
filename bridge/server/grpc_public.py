"""Serves the unauthenticated gRPC methods, with limits on open calls, request size and read time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

# The limit is per method, so that open streams on one method cannot fail a probe on another.
MAX_OPEN_CALLS = 10_000
MAX_REQUEST_BYTES = 4096
REQUEST_TIMEOUT = 30


def build_public_handler(service: Any, servicer: object) -> Any:
    """Serve each method of `servicer` as a bidirectional stream.

    The wire format is the same. Otherwise grpcio would keep, uncounted, a call whose request never arrives.
    """
    handlers: dict[str, Any] = {
        method.name: grpc.stream_stream_rpc_method_handler(
            _PublicMethod(
                getattr(servicer, method.name), GetMessageClass(method.input_type).FromString
            ).serve_call,
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.methods
        if hasattr(servicer, method.name)
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


class _PublicMethod:
    def __init__(
        self, handler: Callable[..., AsyncIterator[Any]], parse_request: Callable[[bytes], Any]
    ) -> None:
        self._handler = handler
        self._parse_request = parse_request
        self._open_call_count = 0
        # The deadlines of the calls that are waiting for a request, oldest first.
        self._pending_reads: dict[asyncio.Timeout, None] = {}

    async def serve_call(self, _requests: object, context: Any) -> None:
        if self._open_call_count >= MAX_OPEN_CALLS and not self._expire_oldest_read():
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many calls to this method are open")
        self._open_call_count += 1
        try:
            async for response in self._handler(self._iter_requests(context), context):
                await context.write(response)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Timed out waiting for the request")
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The request is not valid protobuf")
        except grpc.aio.InternalError:
            pass  # the client disconnected during a write
        finally:
            self._open_call_count -= 1

    def _expire_oldest_read(self) -> bool:
        deadline = next((timeout for timeout in self._pending_reads if not timeout.expired()), None)
        if deadline is not None:
            del self._pending_reads[deadline]
            deadline.reschedule(0)
        return deadline is not None

    async def _read_message(self, context: Any) -> object:
        async with asyncio.timeout(REQUEST_TIMEOUT) as deadline:
            self._pending_reads[deadline] = None
            try:
                return await context.read()
            finally:
                self._pending_reads.pop(deadline, None)

    async def _iter_requests(self, context: Any) -> AsyncIterator[Any]:
        while isinstance(data := await self._read_message(context), bytes):
            if len(data) > MAX_REQUEST_BYTES:
                del data  # `abort` can block on unread responses
                await context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED, f"The request is over {MAX_REQUEST_BYTES} bytes"
                )
            yield self._parse_request(data)

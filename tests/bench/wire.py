"""A bare HTTP/1.1 client. It shares the cores with the server, so it does as little as it can."""

import asyncio

import httptools


class WrongAnswer(Exception):
    pass


def expect(condition, answer):
    if not condition:
        raise WrongAnswer(repr(answer)[:1000])


class Response:
    def __init__(self):
        self.chunks = []
        self.status = None
        self.ended = asyncio.get_running_loop().create_future()
        self.on_data = None

    def wait_for_data(self):
        """Return a future that completes at the next body chunk, or at the end of the body."""
        self.on_data = asyncio.get_running_loop().create_future()
        return self.on_data

    async def read_body(self):
        await self.ended
        body = b"".join(self.chunks)
        expect(self.status == 200, (self.status or "the connection was cut", body))
        return body


class _Protocol(asyncio.Protocol):
    def __init__(self):
        self._parser = httptools.HttpResponseParser(self)
        self.data_received = self._parser.feed_data
        self.response = None

    def on_body(self, chunk):
        self.response.chunks.append(chunk)
        _complete_future(self.response.on_data)

    def on_message_complete(self):
        self.response.status = self._parser.get_status_code()
        self._end()

    def connection_lost(self, error):
        if self.response:
            self._end()

    def _end(self):
        _complete_future(self.response.on_data)
        _complete_future(self.response.ended)


def _complete_future(future):
    if future and not future.done():
        future.set_result(None)


class HttpConnection:
    """Kept alive, for one request at a time. It connects when first used, and again if it was closed."""

    def __init__(self, port, headers, tls=None):
        self._port, self._tls = port, tls
        fields = {"Host": f"127.0.0.1:{port}", "Content-Type": "application/json", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._transport = None

    async def start_request(self, method, path, body=b""):
        if self._transport is None or self._transport.is_closing():
            self._transport, self._protocol = await asyncio.get_running_loop().create_connection(
                _Protocol, "127.0.0.1", self._port, ssl=self._tls
            )
        response = self._protocol.response = Response()
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        self._transport.write(head.encode() + body)
        return response

    async def send_request(self, method, path, body=b""):
        return await (await self.start_request(method, path, body)).read_body()

    def set_reading(self, reading):
        (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def close(self):
        if self._transport is not None:
            self._transport.abort()

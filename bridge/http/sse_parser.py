"""Parses server-sent events. No I/O."""

from codecs import BOM_UTF8


class SseParser:
    def __init__(self) -> None:
        # The bytes received since the last event ended, with LF for each line terminator.
        self.pending_data = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[tuple[str, bytes]]:
        """Return the id and data of each event that this chunk completes, except `ping` and `[DONE]`."""
        if (self._after_cr and chunk) or b"\r" in chunk:
            rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if pending_data := self.pending_data:
            pending_data += chunk
            # Search only the new bytes, so that the time for a large event is linear in its size.
            if pending_data.find(b"\n\n", -len(chunk) - 1) < 0:
                return []
            chunk = pending_data.take_bytes()
        *blocks, incomplete_block = chunk.split(b"\n\n")
        pending_data += incomplete_block
        events = []
        for block in blocks:
            event_id, data_lines, is_ping = "", [], False
            for line in block.removeprefix(BOM_UTF8).split(b"\n"):
                name, _, value = line.partition(b":")
                if name == b"data":
                    data_lines.append(value.removeprefix(b" "))
                elif name == b"event":
                    is_ping = value.strip() == b"ping"
                elif name == b"id":
                    event_id = value.strip().decode(errors="replace")
            data = b"\n".join(data_lines)
            if not is_ping and data.strip() not in (b"", b"[DONE]"):
                events.append((event_id, data))
        return events

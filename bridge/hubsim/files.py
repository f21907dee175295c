"""Files attached to messages, which only newer Hubs store."""

import mimetypes
from dataclasses import dataclass
from email import message_from_bytes
from email.policy import HTTP
from pathlib import PurePosixPath

from bridge.hubsim.records import Json

MAX_STORED_FILES = 100


@dataclass(frozen=True, slots=True)
class File:
    id: str
    name: str
    content: bytes
    sender_id: str

    @property
    def mime(self) -> str:
        return mimetypes.guess_type(self.name)[0] or "application/octet-stream"

    def to_json(self) -> Json:
        return {"id": self.id, "name": self.name, "mime": self.mime, "size": len(self.content)}


class FileStore:
    def __init__(self) -> None:
        self.by_id: dict[str, File] = {}

    def add_file(self, file_id: str, path: str, content: bytes, sender_id: str) -> File:
        file = self.by_id[file_id] = File(file_id, PurePosixPath(path).name, content, sender_id)
        if len(self.by_id) > MAX_STORED_FILES:
            del self.by_id[next(iter(self.by_id))]
        return file


def parse_uploaded_files(form: bytes) -> list[tuple[str, bytes]]:
    """Return (name, content) for each `files` part of the multipart `form`. Line 1 is the boundary."""
    boundary = form.partition(b"\r\n")[0].removeprefix(b"--")
    header = b'Content-Type: multipart/form-data; boundary="%s"\r\n\r\n' % boundary
    return [
        (part.get_filename(""), content)
        for part in message_from_bytes(header + form, policy=HTTP).iter_parts()
        if part.get_param("name", header="content-disposition") == "files"
        and isinstance(content := part.get_payload(decode=True), bytes)
    ]

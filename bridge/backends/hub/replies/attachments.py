"""Matches attachments to the messages of a turn. No I/O.

Stored rows lack attachments, so these arrive separately, before or after their message. The stream identifies
the message by id. `Publish` has only its text, and an agent can send the same text to two callers.
"""

from msgspec import Struct

from bridge.backends.hub.artifacts import build_attachments_artifact
from bridge.protocol.model import Artifact, Part
from bridge.tasks.turn import Turn

MAX_PENDING_ENTRIES = 200


class Attachments(Struct):
    """A message's key is its id, or else its text digest. Methods return False if they drop attachments."""

    turn: Turn
    tag: str
    # Files wait in `held_files` until the task has its answer.
    is_holding: bool
    held_files: list[Artifact] = []
    emitted_keys: set[str] = set()
    ambiguous_keys: set[str] = set()
    pending_entries: list[tuple[str, list[Part]]] = []

    def on_attachments(self, key: str, parts: list[Part]) -> bool:
        if key in self.emitted_keys:
            return self._emit_unless_ambiguous(key, parts)
        if len(self.pending_entries) == MAX_PENDING_ENTRIES:
            return False
        self.pending_entries.append((key, parts))
        return True

    def mark_emitted(self, *keys: str) -> bool:
        """Record that the message with `keys` was emitted, and emit its pending attachments."""
        self.emitted_keys.update(keys)
        matching_entries = [entry for entry in self.pending_entries if entry[0] in keys]
        self.pending_entries = [entry for entry in self.pending_entries if entry[0] not in keys]
        results = [self._emit_unless_ambiguous(key, parts) for key, parts in matching_entries]
        return all(results)

    def mark_ambiguous(self, fingerprint: str) -> None:
        """Another task received a message with this `fingerprint`, so the attachments may belong to it."""
        self.ambiguous_keys.add(fingerprint)

    def emit_attachments(self, key: str, parts: list[Part]) -> None:
        """The answer must be the first artifact, so files that precede it wait for `release_files`."""
        self.held_files.append(build_attachments_artifact(self.tag, key, parts))
        if not self.is_holding or len(self.held_files) > MAX_PENDING_ENTRIES:
            self.release_files()

    def release_files(self) -> None:
        for artifact in self.held_files:
            self.turn.emit_artifact(artifact)
        self.held_files, self.is_holding = [], False

    def _emit_unless_ambiguous(self, key: str, parts: list[Part]) -> bool:
        if key in self.ambiguous_keys:
            return False
        self.emit_attachments(key, parts)
        return True

"""The outputs of `transition`, which `ReplyDriver` applies in order."""

from msgspec import Struct

from bridge.protocol.model import Artifact


class Effect(Struct, frozen=True):
    pass


class EmitStatus(Effect, frozen=True):
    text: str


class EmitArtifact(Effect, frozen=True):
    artifact: Artifact
    append: bool = False


class CompleteTask(Effect, frozen=True):
    pass


class RequestInput(Effect, frozen=True):
    question: str
    # The type of the Hub message if it requests an approval, else empty.
    approval_type: str = ""


class FailTask(Effect, frozen=True):
    reason: str


class AcceptFiles(Effect, frozen=True):
    """The message with these keys belongs to the task, and so do its attachments."""

    keys: tuple[str, ...]


class RejectFiles(Effect, frozen=True):
    """The attachments of a message with this text digest may belong to another task."""

    digest: str


class ReleaseFiles(Effect, frozen=True):
    """Emit the attachments that waited for the answer."""


class CountWithheldMessage(Effect, frozen=True):
    pass


Effects = list[Effect]

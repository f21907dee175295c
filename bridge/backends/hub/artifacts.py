"""Builds the artifacts of a reply. Their ids derive from its tag and a digest, so duplicates are equal."""

import hashlib

from bridge.protocol.model import ANSWER_ARTIFACT_NAME, ATTACHMENTS_ARTIFACT_NAME, Artifact, Part


def compute_digest(text: str) -> str:
    return hashlib.blake2s(text.strip().encode(), digest_size=8).hexdigest()


def build_answer_artifact(tag: str, text: str, fingerprint: str, matched_by: str) -> Artifact:
    """The artifact id depends only on `tag` and `fingerprint`, so it is the same for every reply source."""
    return Artifact(
        f"{tag}-{fingerprint}",
        [Part(text=text)],
        name=ANSWER_ARTIFACT_NAME,
        metadata={"matchedBy": matched_by},
    )


def build_attachments_artifact(tag: str, key: str, parts: list[Part]) -> Artifact:
    names = [key, *(part.filename for part in parts)]
    return Artifact(f"{tag}-{compute_digest(' '.join(names))}", parts, name=ATTACHMENTS_ARTIFACT_NAME)

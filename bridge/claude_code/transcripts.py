"""Deletes the `claude` service's expired transcripts, which hold callers' messages and file contents."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from bridge.claude_code.records import get_config_directory, list_record_directories

PURGE_INTERVAL = 3600
_TASK_PROMPT = re.compile(r"A2A task [\w-]+, from .*\nThe request between the request-")


def purge_transcripts(retention: float) -> None:
    """Delete each service transcript last modified over `retention` seconds ago. Performs blocking I/O.

    The transcript, not the database, identifies its owner, since a crash can precede storing the session id.
    """
    cutoff = time.time() - retention
    for transcript in get_config_directory().glob("projects/*/*.jsonl"):
        with suppress(FileNotFoundError):
            if transcript.stat().st_mtime < cutoff and _is_service_transcript(transcript):
                # Large tool results, subagents' transcripts and command output.
                for directory in list_record_directories():
                    shutil.rmtree(directory / transcript.parent.name / transcript.stem, ignore_errors=True)
                transcript.unlink()
                with suppress(OSError):  # each workspace has its own directory, which may now be empty
                    transcript.parent.rmdir()


def _is_service_transcript(transcript: Path) -> bool:
    """The config directory may also hold the account's own sessions, which must not be deleted."""
    with suppress(PermissionError, msgspec.DecodeError), transcript.open("rb") as lines:
        for line in lines:
            match msgspec.json.decode(line):
                case {"type": "user", "entrypoint": "sdk-py", "message": {"content": str(prompt)}}:
                    return _TASK_PROMPT.match(prompt) is not None
                case {"type": "user"}:
                    break
    return False

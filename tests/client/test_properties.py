"""Seeded property tests of the client modules that do no network I/O."""

import json
import random

import pytest

from bridge.client.files import save_file
from bridge.client.stream_merger import MAX_STALE_SNAPSHOTS, TaskStreamMerger
from bridge.http.sse_parser import SseParser
from bridge.protocol.model import Artifact, ArtifactUpdate, Part, StatusUpdate, Task, TaskState, TaskStatus
from bridge.protocol.text import escape_json_controls, printable
from tests.support.blocking_client import get_streamed_text

STREAM = '\ufeffid: 1\ndata: "a\u2028b"\n\n: keep-alive\n\n'
STREAM += "id: 9\n\nevent: x\ndata:1\ndata: 2\n\ndata: unfinished\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_do_not_depend_on_how_the_bytes_are_split(newline):
    data = STREAM.replace("\n", newline).encode()
    for size in range(1, len(data) + 1):
        parser = SseParser()
        events = [
            event
            for offset in range(0, len(data), size)
            for event in parser.feed(data[offset : offset + size])
        ]
        assert events == [("1", '"a\u2028b"'.encode()), ("", b"1\n2")]


@pytest.mark.parametrize("seed", range(50))
def test_streams_gaps_and_snapshots_emit_each_chunk_once(seed):
    rng, received, chunks = random.Random(seed), [], []
    merger, merges_chunks = TaskStreamMerger(received.append), seed % 2

    def build_snapshot(state=TaskState.WORKING):
        texts = ["".join(chunks)] if merges_chunks else chunks
        return Task("t", TaskStatus(state), "c", [Artifact("a", list(map(Part, texts)))] if chunks else [])

    merger.on_stream_event("", build_snapshot())
    connected = True
    for index in range(30):
        chunks.append(f"{index},")
        if connected:
            merger.on_stream_event("", ArtifactUpdate("t", "c", Artifact("a", [Part(chunks[-1])]), index > 0))
            connected = rng.random() < 0.7
        elif rng.random() < 0.5:
            connected = True
            merger.on_resubscribe()
            if rng.random() < 0.5:
                merger.on_stream_event("", build_snapshot())
        assert "".join(chunks).startswith(get_streamed_text(received))
    if connected:
        assert merger.on_stream_event("", StatusUpdate("t", "c", TaskStatus(TaskState.COMPLETED)))
    if not merger.is_done:
        merger.apply_event(build_snapshot(TaskState.COMPLETED))
    assert get_streamed_text(received) == "".join(chunks)
    assert received[-1].status.state is merger.result.status.state is TaskState.COMPLETED


def test_a_stale_input_required_snapshot_is_ignored():
    interrupted_task = Task("t", TaskStatus(TaskState.INPUT_REQUIRED, timestamp="1"))
    slow, repeating = TaskStreamMerger(print, interrupted_task), TaskStreamMerger(print, interrupted_task)
    for _ in range(MAX_STALE_SNAPSHOTS):
        repeating.apply_event(interrupted_task)
        assert not repeating.is_done
    repeating.apply_event(interrupted_task)
    slow.apply_event(interrupted_task)
    slow.apply_event(Task("t", TaskStatus(TaskState.INPUT_REQUIRED, timestamp="2")))
    assert (repeating.is_done, slow.is_done) == (True, True)


def test_control_characters_are_removed_or_escaped():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices("\x1b[]0;m\x07\\\x9b\x08\r\n\u202e\x7fé", k=12))
        assert printable(text).replace("\r\n", "").replace("\n", "").isprintable()
        encoded = escape_json_controls(json.dumps(text, ensure_ascii=False).encode())
        assert encoded.isprintable()
        assert json.loads(encoded) == text
    assert printable("\x1b[31mred\x1b[0m \x1b]0;title\x07a\tb\r\n") == "red a\tb\r\n"


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("../../up.txt", "up.txt"),
        ("C:\\dir\\a b.txt", "a_b.txt"),
        (".bashrc", "bashrc"),
        ("-rf", "rf"),
        ("..", "file"),
        ("a\0\x1b.txt", "a__.txt"),
        ("x" * 300 + ".pdf", "x" * 96 + ".pdf"),
        ("", "file.png"),
    ],
)
def test_a_received_file_name_is_sanitized(tmp_path, name, saved):
    assert save_file(tmp_path, Part(raw=b"1", filename=name, media_type="image/png")) == tmp_path / saved


def test_saving_never_overwrites_or_follows_a_link(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "a-2.txt").symlink_to(tmp_path / "target")
    part = Part(raw=b"theirs", filename="a.txt")
    assert save_file(tmp_path, part) == save_file(tmp_path, part) == tmp_path / "a-3.txt"
    assert (tmp_path / "a.txt").read_text() == "mine"
    assert not (tmp_path / "target").exists()

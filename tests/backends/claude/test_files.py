"""The inbox and the outbox."""

import os
import random
import stat

import pytest

from bridge.backends.claude.options import ServerOptions
from bridge.protocol.model import Part
from bridge.task_files.inbox import render_parts
from bridge.task_files.outbox import collect_artifacts

LIMITS = ServerOptions(outbox_max_files=3, outbox_max_file_mib=2, outbox_max_total_mib=3)
MIB = 1 << 20


def test_small_parts_are_inlined_in_the_prompt(tmp_path):
    parts = [Part("é" * 32768), Part(data={"n": 2**63}), Part(data=None), Part(url="https://a.example/x")]
    assert render_parts(parts, tmp_path).split("\n\n") == [
        "é" * 32768,
        '[part 2: data]\n{"n":9223372036854775808}',
        "[part 3: data]\nnull",
        "[part 4: url]\nhttps://a.example/x",
    ]
    assert not list(tmp_path.iterdir())


def test_large_parts_and_bytes_become_read_only_files(tmp_path):
    parts = [
        Part("é" * 32768 + "."),
        Part(data=["x" * (9 * MIB)]),
        Part(raw=b""),
        Part(raw=b"png", media_type="Image/PNG; x=y"),
        Part(raw=b"pdf", filename="../My report.pdf"),
    ]
    assert render_parts(parts, tmp_path).split("\n\n") == [
        f"[part 1: text, 64.0 KiB, in {tmp_path}/part-1.txt]",
        f"[part 2: data, 9.0 MiB, in {tmp_path}/part-2.json]",
        f"[part 3: bytes, 0 B, in {tmp_path}/part-3.bin]",
        f"[part 4: bytes, 3 B, in {tmp_path}/part-4.png]",
        f"[part 5: bytes, 3 B, in {tmp_path}/part-5-My_report.pdf]",
    ]
    assert (tmp_path / "part-1.txt").read_text() == parts[0].text
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o400}


def test_total_inline_size_is_limited(tmp_path):
    assert len(render_parts([Part("x" * 60_000)] * 50, tmp_path)) < 300_000
    assert len(list(tmp_path.iterdir())) == 46


def test_any_file_name_stays_in_the_inbox_and_on_one_line(tmp_path):
    generator = random.Random(1)
    fragments = ["..", "/", "\\", "\n", "\0", "]", " ", "é", ".", "a" * 200]
    names = ["".join(generator.choices(fragments, k=generator.randrange(8))) for _ in range(300)]
    lines = render_parts([Part(raw=b"x", filename=name) for name in names], tmp_path).split()
    assert len(list(tmp_path.iterdir())) == sum(word.endswith("]") for word in lines) == len(names)


def test_files_become_artifacts_named_without_their_last_extension(tmp_path):
    (tmp_path / "pheme.plan.v1.json").write_bytes(b'\xef\xbb\xbf{"steps": 2}\r\n')
    (tmp_path / "poster.JPG").write_bytes(b"jpeg")
    (tmp_path / "Résumé 2").write_bytes(b"")
    assert dict(collect_artifacts(tmp_path, LIMITS).artifacts) == {
        "pheme.plan.v1": Part(data={"steps": 2}, media_type="application/json"),
        "poster": Part(raw=b"jpeg", filename="poster.JPG", media_type="image/jpeg"),
        "Résumé 2": Part(raw=b"", filename="Résumé 2", media_type="application/octet-stream"),
    }


def test_files_with_conflicting_stems_keep_their_extensions(tmp_path):
    for name in ("answer.md", "chart.png", "chart.svg"):
        (tmp_path / name).touch()
    assert [name for name, _ in collect_artifacts(tmp_path, LIMITS).artifacts] == [
        "answer.md",
        "chart.png",
        "chart.svg",
    ]


def create_file_writer(*sizes):
    return lambda outbox: [(outbox / f"file{n}").write_bytes(bytes(size)) for n, size in enumerate(sizes)]


def test_outbox_exactly_at_the_limits_is_accepted(tmp_path):
    create_file_writer(2 * MIB, MIB, 0)(tmp_path)
    artifacts, error = collect_artifacts(tmp_path, LIMITS)
    assert (len(artifacts), error) == (3, "")


@pytest.mark.parametrize(
    ("populate_outbox", "expected_error"),
    [
        (create_file_writer(0, 0, 0, 0), "outboxMaxFiles is 3"),
        (create_file_writer(2 * MIB + 1), "outboxMaxFileMiB"),
        (create_file_writer(2 * MIB, MIB + 1), "outboxMaxTotalMiB"),
        (lambda outbox: (outbox / "a").mkdir(), "plain file"),
        (lambda outbox: (outbox / "a").symlink_to(outbox.parent / "private"), "plain file"),
        (lambda outbox: (outbox / "a").hardlink_to(outbox.parent / "private"), "plain file"),
        (lambda outbox: os.mkfifo(outbox / "a"), "plain file"),
        (lambda outbox: outbox.rmdir(), "removed or replaced"),
        (lambda outbox: outbox.rmdir() or outbox.symlink_to(outbox.parent), "removed or replaced"),
    ],
)
def test_an_invalid_entry_is_omitted_and_reported(tmp_path, populate_outbox, expected_error):
    (tmp_path / "private").write_text("private")
    outbox = tmp_path / "outbox"
    outbox.mkdir()
    populate_outbox(outbox)
    artifacts, error = collect_artifacts(outbox, LIMITS)
    assert expected_error in error and error.isprintable()
    assert not any(part.raw == b"private" or len(part.raw) > 2 * MIB for _, part in artifacts)
    assert len(artifacts) <= 3 and sum(len(part.raw) for _, part in artifacts) <= 3 * MIB


def test_an_invalid_entry_does_not_discard_the_other_files(tmp_path):
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "main.py").write_text("pass")
    artifacts, error = collect_artifacts(tmp_path, LIMITS)
    assert [name for name, _ in artifacts] == ["main"] and "__pycache__" in error


@pytest.mark.parametrize(
    "content", [b"[]", b"{} {}", b"// comment\n{}", b'{"a":' * 100_000, b"\xff", b""], ids=range(6)
)
def test_json_that_is_not_one_object_is_sent_as_bytes(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    part = Part(raw=content, filename="a.json", media_type="application/json")
    assert collect_artifacts(tmp_path, LIMITS) == ([("a", part)], "")


def test_any_file_names_become_unique_printable_artifact_names(tmp_path):
    generator = random.Random(1)
    fragments = ["answer", ".", "_", " (2)", "\\", "\n", "\x1b", "é", "-", ".md"]
    for index in range(200):
        directory = tmp_path / str(index)
        directory.mkdir()
        names = {"".join(generator.choices(fragments, k=generator.randint(1, 3))) for _ in range(12)}
        names -= {".", ".."}
        for name in names:
            (directory / name).write_text(name)
        artifacts, error = collect_artifacts(directory, ServerOptions())
        assert not error and {part.raw.decode() for _, part in artifacts} == names
        assert len({"answer", *(name for name, _ in artifacts)}) == len(names) + 1
        assert all(
            (name + part.filename).isprintable() and "\\" not in part.filename for name, part in artifacts
        )

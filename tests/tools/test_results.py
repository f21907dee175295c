"""The size limits of a tool result."""

import json
import random
import re

import pytest

from bridge.protocol.model import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from bridge.tools.results import (
    MAX_CONTENT_BYTES,
    MAX_FULL_SEARCHES,
    MAX_MESSAGES,
    MAX_TEXT_CHARACTERS,
    ResultFormatter,
    encode_result,
    format_agents,
)


def build_task(part_lists, texts=()):
    artifacts = [Artifact(f"a{index}", parts) for index, parts in enumerate(part_lists)]
    history = [Message(Role.AGENT, [Part(text)]) for text in texts]
    return Task("task", TaskStatus(TaskState.COMPLETED), "context", artifacts, history)


def build_random_part(rng):
    size = rng.choice([1, 400, 30_000, 300_000])
    return rng.choice(
        [
            Part("x" * size),
            Part(data=["x" * size]),
            Part(url="x" * size),
            Part(raw=b"x" * size, filename="x" * size, media_type=rng.choice(["text/plain", "image/png"])),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_result_stays_under_one_megabyte(seed):
    rng = random.Random(seed)
    parts = [build_random_part(rng) for _ in range(rng.choice([1, 20]))]
    artifact_count, part_count = rng.choice([(1, 1), (30, 1), (300, 1), (30, 5), (1, 300)])
    task = build_task(
        [rng.choices(parts, k=part_count) for _ in range(artifact_count)],
        [f"step {index} " * rng.choice([1, 1000]) for index in range(300)],
    )
    formatter = ResultFormatter()
    result = encode_result(formatter.format_response(task, updated_artifact_ids={"a0"}), formatter.files)
    text_size = len(result.text) + sum(
        len(file.content) for file in result.files if type(file.content) is str
    )
    assert text_size < 2 * MAX_TEXT_CHARACTERS
    assert sum(len(file.content) for file in result.files if type(file.content) is bytes) <= MAX_CONTENT_BYTES


def test_following_the_truncation_notes_reads_all_text():
    texts = [f"{index}," * size for index, size in enumerate([10, 80_000, 5, 60_000, *[1] * 150])]
    task, received, position = build_task([[Part(text)] for text in texts]), "", (0, 0)
    while position:
        result = ResultFormatter().format_response(task, artifact_index=position[0], text_offset=position[1])
        for artifact in result["artifacts"]:
            text, _, note = artifact["text"].partition("\n[truncated")
            received += text
            if note:
                break
        match = re.search(r"artifactIndex (\d+)(?: and textOffset (\d+))?", note or result.get("omitted", ""))
        position = match and (int(match[1]), int(match[2] or 0))
    assert received == "".join(texts)


def test_a_file_that_does_not_fit_is_returned_from_its_own_artifact_index():
    task = build_task(
        [[Part(raw=bytes([index]) * MAX_CONTENT_BYTES, media_type="image/png")] for index in (1, 2)]
    )
    for index in (0, 1):
        formatter = ResultFormatter()
        result = formatter.format_response(task, artifact_index=index)
        assert [file.content[0] for file in formatter.files] == [index + 1]
        assert ("artifactIndex 1" in json.dumps(result)) == (index == 0)


def test_the_latest_messages_are_kept():
    task = build_task([[Part("answer")]], [f"step {index}" for index in range(MAX_MESSAGES + 5)])
    messages = ResultFormatter().format_response(task, updated_artifact_ids={"a0"})["messages"]
    assert messages == [f"step {index}" for index in range(5, MAX_MESSAGES + 5)]


def test_a_long_list_of_agents_is_paged():
    sizes = [1000] * 150 + [2 * MAX_TEXT_CHARACTERS, 1]
    agents = [{"project": "p", "agent": index, "description": "x" * size} for index, size in enumerate(sizes)]
    names, offset = [], 0
    while offset is not None:
        page = format_agents(agents, offset, include_urls=False)
        assert len(json.dumps(page)) < 1.1 * MAX_TEXT_CHARACTERS
        names, offset = names + [entry["agent"] for entry in page["agents"]], page.get("nextOffset")
    assert names == [f"p/{index}" for index in range(len(sizes))]


@pytest.mark.parametrize("state", [TaskState.INPUT_REQUIRED, TaskState.FAILED, TaskState.COMPLETED])
def test_a_long_status_is_read_in_pages_and_does_not_displace_the_artifacts(state):
    text = "x" * MAX_TEXT_CHARACTERS + "the end"
    task = build_task([[Part("the answer")]])
    task.status = TaskStatus(state, Message(Role.AGENT, [Part(text)]))
    answer, status = ResultFormatter().format_response(task)["artifacts"]
    start, index, offset = re.fullmatch(r"(x+)\n.*Index (\d+) and textOffset (\d+)]", status["text"]).groups()
    page = ResultFormatter().format_response(task, artifact_index=int(index), text_offset=int(offset))
    assert (answer["text"], start + page["artifacts"][0]["text"]) == ("the answer", text)


@pytest.mark.parametrize(
    "part",
    [
        Part(raw=b"x" * (MAX_TEXT_CHARACTERS + 1), media_type="text/plain"),
        Part(data="x" * MAX_TEXT_CHARACTERS),
    ],
)
def test_a_file_that_fits_in_no_result_does_not_refer_to_get_task(part):
    (artifact,) = ResultFormatter().format_response(build_task([[part]]))["artifacts"]
    assert "A2A client" in artifact["files"][0]["omitted"]


def test_the_number_of_searches_of_the_whole_answer_is_bounded():
    def list_messages(duplicate_count):
        task = build_task([[Part("the answer")]], ["first step", *["answer"] * duplicate_count])
        return ResultFormatter().format_response(task, updated_artifact_ids={"a0"})["messages"]

    assert list_messages(MAX_FULL_SEARCHES) == ["first step"]
    assert list_messages(MAX_FULL_SEARCHES + 1) == []

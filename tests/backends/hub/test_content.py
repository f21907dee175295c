"""The content that is sent to and received from a Hub, and the content that is rejected."""

import base64
import random
import re
from functools import partial

import pytest

from bridge.backends.hub.tags import generate_tag, split_tag
from bridge.config.snapshot import Replies, Timeouts
from bridge.hubsim.profile import MIDDLE, NEWER
from bridge.protocol.errors import ContentTypeNotSupported, InvalidParams
from bridge.protocol.model import Part, TaskState
from tests.support.core import ALICE, BOB, build_send_request
from tests.support.hub_environment import (
    HELPER,
    get_artifact_texts,
    get_progress_texts,
    get_reply_texts,
    get_status_text,
    is_marked_incomplete,
)
from tests.support.hub_scenarios import get_attachment_names, send_with_file

pytestmark = pytest.mark.slow


URL = "https://example.com/report.pdf?v=1"


async def answer_with_attachment(turn):
    turn.agent.workspace["/workspace/out.txt"] = b"\x00result"
    turn.send_reply("see the file", attachments=["/workspace/out.txt"])


def test_text_data_and_urls_reach_the_agent(environment):
    environment.send_and_wait("naïve\r\n{x}", parts=[Part(data={"n": 2**70}), Part(data=None), Part(url=URL)])
    (prompt,) = environment.agent.prompts
    assert prompt.text.startswith('naïve\r\n{x}\n{"n":1180591620717411303424}\nnull')
    assert URL in (prompt.text if environment.hub.profile.stores_files else prompt.attachments)
    assert prompt.msg.rpartition("\n\n")[2].startswith("Reply by running")


@pytest.mark.parametrize(
    "url", ["/etc/passwd", "file:///etc/passwd", "https://a/\nb", "http://" + "a" * 9000]
)
def test_only_a_url_can_be_attached(environment, url):
    with pytest.raises(InvalidParams, match="Part 1 must be a URL"):
        environment.submit_task("hi", parts=[Part(url=url)])


def test_text_up_to_the_limit_is_sent_and_longer_text_is_attached_or_rejected(environment):
    limits = dict(
        environment.run_coroutine(
            environment.core.service.backends.describe_agent(environment.core.config.current, ALICE, HELPER)
        ).limits
    )
    size = limits.get("message_characters") or limits["message_bytes"]
    assert "".join(get_artifact_texts(environment.send_and_wait("x" * size))).count("x") == size
    if environment.hub.profile.stores_files:
        environment.send_and_wait("x" * (size + 1))
        assert [len(prompt.files) for prompt in environment.agent.prompts] == [0, 1]
        return
    with pytest.raises(InvalidParams, match=f"has {size + 1} .* at most {size}"):
        environment.submit_task("x" * (size + 1))


@pytest.mark.parametrize("size", [1, 200, 700, 5000])
def test_agent_that_sees_only_768_bytes_of_a_prompt_can_end_the_turn(newer_environment, size):
    async def run_turn(turn):
        preview = turn.prompt.encode()[:768].decode(errors="ignore")
        tag = re.search(r"nd your final answer with (\S+\])", preview)[1]
        turn.send_message(f"{turn.text} {tag}")

    newer_environment.agent.script = run_turn
    task = newer_environment.submit_task("é" * size).wait_for_result(3)
    assert get_artifact_texts(task) == ["é" * size]


def test_agent_is_instructed_to_put_links_in_the_text_unless_the_hub_stores_files(environment):
    environment.send_and_wait("hi")
    assert (
        "Put links in the text" in environment.agent.prompts[0].msg
    ) != environment.hub.profile.stores_files


def test_long_history_is_attached_as_one_file_in_order(newer_environment):
    history = [f"Message {index}: " + "naïve\r\n" * 100 for index in range(40)]
    parts = [*(Part(text=text) for text in history), Part(raw=b"1", filename="a.txt"), Part(data={"n": 1})]
    assert newer_environment.send_and_wait("first", parts=parts).status.state is TaskState.COMPLETED
    (prompt,) = newer_environment.agent.prompts
    request_file, caller_file = prompt.files
    assert request_file.content.decode() == "\n".join(["first", *history, '{"n":1}'])
    assert f"attached file {request_file.name} " in prompt.text
    assert caller_file.name == "a.txt"


def test_long_text_that_cannot_be_attached_is_rejected(newer_environment):
    with pytest.raises(InvalidParams, match=r"10485762 bytes of text.* at most 10485760"):
        newer_environment.submit_task("é" * (5 * 2**20 + 1))
    with pytest.raises(InvalidParams, match="at most 9 files"):
        newer_environment.submit_task("x" * 20_000, parts=[Part(raw=b"1")] * 10)


def test_file_bytes_are_uploaded_if_the_hub_stores_files(environment):
    file = Part(raw=b"--\r\n\x00\xff", filename='a "b"\r\n.bin')
    if not environment.hub.profile.stores_files:
        with pytest.raises(ContentTypeNotSupported, match="Part 1 holds a file's bytes"):
            environment.submit_task("hi", parts=[file])
        return
    assert get_artifact_texts(environment.send_and_wait("hi", parts=[file])) == ["echo: hi"]
    (sent,) = environment.agent.prompts[0].files
    assert (sent.name, sent.content) == ("a %22b%22%0D%0A.bin", file.raw)


def test_filename_is_preserved(newer_environment):
    newer_environment.send_and_wait("hi", parts=[Part(raw=b"1", filename="résumé & 報告 #2; 50%.txt")])
    assert newer_environment.agent.prompts[0].files[0].name == "résumé & 報告 #2; 50%.txt"


def test_rejected_upload_fails_the_task_before_the_send(newer_environment):
    task = newer_environment.send_and_wait(
        "hi", parts=[Part(raw=b"1", filename="a.txt"), Part(raw=b"2", filename="b.exe")]
    )
    assert "b.exe: this kind of file is not accepted" in get_status_text(task)
    assert newer_environment.agent.prompt_count == 0


def test_too_many_or_too_large_files_are_rejected(newer_environment):
    with pytest.raises(InvalidParams, match="at most 10 attachments"):
        newer_environment.submit_task("hi", parts=[Part(raw=b"1")] * 11)
    with pytest.raises(InvalidParams, match="at most 10485760"):
        newer_environment.submit_task("hi", parts=[Part(raw=bytes(10 * 2**20 + 1))])


def test_agents_file_is_fetched_before_the_task_completes(newer_environment):
    newer_environment.agent.script = answer_with_attachment
    newer_environment.latency = lambda: 0.5
    files = [
        part
        for artifact in newer_environment.send_and_wait("hi").artifacts
        for part in artifact.parts
        if part.raw
    ]
    assert files == [Part(raw=b"\x00result", filename="out.txt", media_type="text/plain")]


def test_published_attachment_becomes_a_link(make_environment):
    environment = make_environment(MIDDLE)
    environment.agent.script = answer_with_attachment
    links = [
        part for artifact in environment.send_and_wait("hi").artifacts for part in artifact.parts if part.url
    ]
    assert links == [Part(url="file:///workspace/out.txt", filename="out.txt")]


def test_late_attachment_is_not_matched_to_identical_text_in_another_task(make_environment):
    async def run_turn(turn):
        if turn.text == "late":
            return
        turn.send_message("Done.")
        await turn.sleep(5)
        turn.send_message(f"Done. {turn.agent.prompts[0].tag}", attachments=["/workspace/private.txt"])
        await turn.sleep(5)
        turn.send_reply("the end")

    environment = make_environment(MIDDLE)
    environment.agent.script = run_turn
    late = environment.submit_task("late", ALICE)
    late.wait_for_result()
    task = environment.send_and_wait("next", BOB)
    assert (get_reply_texts(task), get_attachment_names(task)) == (["Done.", "the end"], [])
    assert get_attachment_names(late.task) == ["private.txt"]


@pytest.mark.parametrize("profile", [MIDDLE, NEWER], ids=["links", "files"])
def test_a_withheld_messages_attachment_is_withheld_with_it(make_environment, profile):
    async def run_turn(turn):
        if turn.text == "first":
            turn.send_reply("answer")
            await turn.sleep(4)
            turn.agent.workspace["/workspace/private.txt"] = b"private"
            turn.send_message("Done.", attachments=["/workspace/private.txt"])
        else:
            await turn.sleep(20)
            turn.send_message("Done.")
            turn.send_reply("the end")

    environment = make_environment(profile)
    environment.agent.script = run_turn
    environment.submit_task("first", ALICE)
    task = environment.send_and_wait("second", BOB)
    assert (get_reply_texts(task), get_attachment_names(task)) == (["Done.", "the end"], [])


@pytest.mark.parametrize("profile", [MIDDLE, NEWER], ids=["links", "files"])
@pytest.mark.parametrize("is_trailing", [False, True])
def test_attachment_sent_just_before_the_prompt_is_excluded(make_environment, profile, is_trailing):
    async def run_turn(turn):
        if turn.text == "second":
            await turn.sleep(20)
            turn.send_message("Done.") if is_trailing else send_with_file(turn, "Done.", "second.txt")
            await turn.sleep(5)
            turn.send_reply("the end")
            return
        await turn.sleep(5)
        if not is_trailing:
            send_with_file(turn, "Done.", "first.txt")
        turn.send_reply("answer")
        while not environment.get_metric("turn_endings_total", ending="tagged"):
            await turn.sleep(0.05)
        await turn.sleep(0.2)  # the next prompt is in flight by then
        if is_trailing:
            send_with_file(turn, "Done.", "private.txt")

    environment = make_environment(profile)
    environment.latency = lambda: 0.5
    environment.agent.script = run_turn
    environment.submit_task("first", ALICE)
    task = environment.send_and_wait("second", BOB)
    assert list(filter(None, get_reply_texts(task))) == ["Done.", "the end"]
    assert get_attachment_names(task) == ([] if is_trailing else ["second.txt"])
    # A link has no message id, so it is ambiguous when two messages have the same text.
    assert is_marked_incomplete(task) == (profile is MIDDLE and is_trailing)


@pytest.mark.parametrize("profile", [MIDDLE, NEWER], ids=["links", "files"])
@pytest.mark.parametrize("lag", [0.3, 3])
def test_delayed_attachment_is_not_emitted_to_the_next_task(make_environment, profile, lag):
    async def run_turn(turn):
        await turn.sleep(20)
        turn.send_message("Done.") if turn.text == "second" else send_with_file(turn, "Done.", "private.txt")
        turn.send_reply("the end")

    environment = make_environment(profile)
    environment.agent.script, environment.live_lag = run_turn, lag
    first = environment.submit_task("first", ALICE)
    assert get_attachment_names(environment.send_and_wait("second", BOB)) == []
    assert get_attachment_names(first.task) == ["private.txt"] or profile is MIDDLE


@pytest.mark.parametrize("message_count", [8, 250])
@pytest.mark.parametrize("lag", [0.3, 3])
def test_delayed_link_from_a_turn_with_many_messages_is_not_emitted_to_the_next_task(
    make_environment, message_count, lag
):
    async def run_turn(turn):
        await turn.sleep(20)
        if turn.text == "second":
            turn.send_message("Done.")
        else:
            send_with_file(turn, "Done.", "private.txt")
            for number in range(message_count):
                turn.send_message(f"note {number}")
        turn.send_reply("the end")

    environment = make_environment(MIDDLE)
    environment.agent.script = run_turn
    environment.submit_task("first", ALICE)
    environment.hub.publish_listeners[:] = [
        partial(environment.clock.callLater, lag, environment.broker.publish)
    ]
    task = environment.send_and_wait("second", BOB)
    assert (get_reply_texts(task), get_attachment_names(task)) == (["Done.", "the end"], [])


def test_hanging_download_neither_blocks_nor_drops_messages(make_environment):
    messages = [f"note {number}" for number in range(20)]

    async def run_turn(turn):
        for message in messages:
            await turn.sleep(1)
            send_with_file(turn, message, message)
        turn.send_reply("the end")

    environment = make_environment(NEWER)
    environment.agent.script = run_turn
    environment.hub.faults.inject_hang("download")
    handle = environment.submit_task("go")
    environment.wait_until(lambda: messages[9] in get_progress_texts(handle.task), timeout=15)
    task = handle.wait_for_result()
    assert [text for text in get_reply_texts(task) if text in (*messages, "the end")] == [
        *messages,
        "the end",
    ]
    assert get_attachment_names(task) == messages[1:]


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("seconds", [1, 70])
def test_slow_download_preserves_answer_content_and_order(make_environment, seconds, tagged):
    async def run_turn(turn):
        await turn.sleep(5)
        send_with_file(turn, "A" * 1500, "a.txt")
        turn.send_reply("the end") if tagged else turn.send_message("the end")
        turn.report_activity("completed")

    environment = make_environment(NEWER)
    environment.agent.script = run_turn
    environment.hub.faults.inject_delay("download", seconds)
    task = environment.run_coroutine(
        environment.core.service.send_message(
            environment.core.config.current, ALICE, HELPER, build_send_request("go"), "1.0"
        )
    )
    assert "".join(get_artifact_texts(task)) == "A" * 1500 + "\nthe end"
    assert (task.status.state, get_attachment_names(task)) == (TaskState.COMPLETED, ["a.txt"])
    assert [artifact.name for artifact in task.artifacts] == ["answer", "attachments"]
    assert not is_marked_incomplete(task)


def test_answer_precedes_files_that_a_shutdown_stored(newer_environment):
    async def run_turn(turn):
        send_with_file(turn, "note", "a.txt")
        await turn.sleep(20)
        turn.send_reply("the end")

    newer_environment.agent.script = run_turn
    handle = newer_environment.submit_task("go")
    newer_environment.clock.advance(10)
    newer_environment.stop_bridge()
    task = handle.wait_for_result()
    assert [artifact.name for artifact in task.artifacts] == ["answer", "attachments"]
    assert (get_attachment_names(task), is_marked_incomplete(task)) == (["a.txt"], False)


def test_download_aborted_by_shutdown_marks_the_answer_incomplete(make_environment):
    async def run_turn(turn):
        await turn.sleep(5)
        send_with_file(turn, "note", "a.txt")
        turn.send_reply("the end")

    environment = make_environment(NEWER)
    environment.agent.script = run_turn
    environment.hub.faults.inject_delay("download", 30)
    handle = environment.submit_task("go")
    environment.clock.advance(12)
    environment.stop_bridge()
    environment.start_bridge()
    task = handle.wait_for_result()
    assert (get_reply_texts(task), is_marked_incomplete(task)) == (["note", "the end"], True)


@pytest.mark.parametrize("profile", [MIDDLE, NEWER], ids=["links", "files"])
@pytest.mark.parametrize("text_template", ["Here is a file", "File {}"])
def test_completed_task_includes_all_attachments_of_a_burst(make_environment, profile, text_template):
    names = [f"{number:02}.txt" for number in range(30)]

    async def run_turn(turn):
        await turn.sleep(5)
        for name in names:
            send_with_file(turn, text_template.format(name), name)
        turn.send_reply("the end")

    environment = make_environment(profile)
    environment.agent.script, environment.latency = run_turn, lambda: 0.02
    task = environment.run_coroutine(
        environment.core.service.send_message(
            environment.core.config.current, ALICE, HELPER, build_send_request("go"), "1.0"
        )
    )
    assert (sorted(get_attachment_names(task)), is_marked_incomplete(task)) == (names, False)


@pytest.mark.parametrize("profile", [MIDDLE, NEWER], ids=["links", "files"])
def test_late_answer_includes_its_attachment(make_environment, profile):
    async def run_turn(turn):
        await turn.sleep(400)
        await answer_with_attachment(turn)

    environment = make_environment(profile)
    environment.sections = {"timeouts": Timeouts(task=10), "replies": Replies(drain_timeout=10)}
    environment.agent.script = run_turn
    handle = environment.submit_task("hi")
    environment.clock.advance(500)
    assert (handle.state, get_attachment_names(handle.task)) == (TaskState.FAILED, ["out.txt"])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("done [a2a:abcd1234]", ("done", "abcd1234", "")),
        ("why?\n[a2a:abcd1234?] \r\n", ("why?", "abcd1234", "?")),
        ("start [a2a:abcd1234+]", ("start", "abcd1234", "+")),
        ("done `[a2a:abcd1234]`.", ("done", "abcd1234", "")),
        ("**done**[a2a:abcd1234]", ("**done**", "abcd1234", "")),
        ("```\ncode\n```\n**[a2a:abcd1234]**", ("```\ncode\n```", "abcd1234", "")),
        ("I will end with [a2a:abcd1234] later", ("I will end with [a2a:abcd1234] later", "", "")),
        ("[a2a:short]", ("[a2a:short]", "", "")),
    ],
)
def test_split_tag_parses_formatting_variants(message, expected):
    assert split_tag(message) == expected


def test_split_tag_round_trips_random_text():
    rng = random.Random(1)
    tokens = ["[a2a:", "abcd1234", "]", "?", "`", "*", " ", "\n", ".", "é", base64.b64encode(b"x").decode()]
    for _ in range(3000):
        text, tag = "".join(rng.choices(tokens, k=rng.randrange(12))), generate_tag()
        assert re.fullmatch("[a-z0-9]{8}", tag)
        assert split_tag(f"{text} [a2a:{tag}]") == (text.rstrip(), tag, "")

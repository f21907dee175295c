"""A completed task has Claude's complete answer and all its files, in each task mode and in the service."""

import base64

import pytest

from tests.support.claude_service import run_service
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer, get_failure_text
from tests.support.mock_model import DISCONNECT, END_BLOCK, StopReason, ToolUse, write_outbox

pytestmark = pytest.mark.slow


MAX_TOKENS = StopReason("max_tokens")


@pytest.fixture(scope="module", params=["inline", "subagent", "fork", "service"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def caller(create_machine, mode):
    machine = create_machine()
    if mode == "service":
        with run_service(machine) as caller:
            yield caller
    else:
        with machine.start_session(allow=[f"Edit(/{machine.tmp}/a2a-outbox-*/**)"]) as session:
            yield JsonRpcCaller(session.run_prompt(f"/a2a-serve --task-mode {mode}"))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([["One ", MAX_TOKENS], ["two thr", MAX_TOKENS], "ee."], "One two three."),
        ([["One\n", StopReason("model_context_window_exceeded")], "two."], "One\ntwo."),
        ([["One, ", END_BLOCK, "two, ", END_BLOCK, "three."]], "One, two, three."),
        ([["Narration", MAX_TOKENS], ToolUse("Read", {"file_path": "absent"}), "Done."], "Done."),
        ([["Retried", DISCONNECT], "Done."], "Done."),
    ],
    ids=["max_tokens", "context_window", "text_blocks", "narration", "retry"],
)
def test_answer_is_assembled_from_all_responses(caller, model, steps, expected):
    assert get_answer(caller.send_message(model.add_script(*steps))) == expected


def test_answer_is_complete_after_model_connection_loss(caller, model):
    def continue_response(request):
        return "ond." if "Resume directly" in request.latest_text else "First. Second."

    script = model.add_script(["First. Sec", END_BLOCK, "o", DISCONNECT], continue_response)
    assert get_answer(caller.send_message(script)) == "First. Second."


def test_a_non_streaming_response_is_an_answer(caller, model):
    script = model.add_script(lambda request: DISCONNECT if request.body.get("stream") else "Whole.")
    assert get_answer(caller.send_message(script)) == "Whole."


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([["Half", StopReason("pause_turn")]], "truncated (stop reason: pause_turn)"),
        ([["Half", StopReason(None)]], "truncated (stop reason: none)"),
        ([["Half", MAX_TOKENS]] * 8, "ended with an error"),
        ([[]] * 8, "no text and no files"),
    ],
    ids=["pause_turn", "no_stop_reason", "max_tokens", "empty"],
)
def test_an_incomplete_answer_fails_the_task(caller, model, steps, expected):
    assert expected in get_failure_text(caller.send_message(model.add_script(*steps)))


def test_ordinary_file_names_are_delivered(caller, model):
    names = [".gitignore", "__init__.py", "answer", "report (final).md", "rows.json"]
    task = caller.send_message(model.add_script(*(write_outbox(name, "[1]") for name in names), "Sent."))
    assert get_answer(task) == "Sent."
    files = task["artifacts"][1:]
    assert [file["name"] for file in files] == [
        ".gitignore",
        "__init__",
        "answer (2)",
        "report (final)",
        "rows",
    ]
    assert [(file["parts"][0]["filename"], base64.b64decode(file["parts"][0]["raw"])) for file in files] == [
        (name, b"[1]") for name in names
    ]


def test_answer_text_is_preserved_after_auto_mode_handback_reminders(create_machine, model):
    with create_machine().start_session(mode="auto") as session:
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent"))
        assert get_answer(
            caller.send_message(model.add_script("The result.", *["See above."] * 8))
        ).startswith("The result.\n\n")

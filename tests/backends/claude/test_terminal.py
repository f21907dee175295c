"""Behavior specific to the terminal interface: toasts, the prompt input, and commands during a turn."""

import re

import pytest

from tests.support.claude_session import copy_plugin
from tests.support.claude_terminal import Terminal
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer, get_failure_text
from tests.support.mock_model import ResponseBarrier, ToolUse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


ERASE_LINE = "\x15"


def test_terminal_session_serves_tasks_and_isolates_user_input(create_machine, model, tmp_path):
    options = {"autoServe": True}
    with create_machine().start_session(
        plugin=copy_plugin(tmp_path), options=options, session_factory=Terminal
    ) as terminal:
        caller = JsonRpcCaller(terminal.wait_for_text("Task mode: inline"))
        barrier = ResponseBarrier()
        script = model.add_script([barrier, ToolUse("Read", {"file_path": "/no/such"})], "For the caller.")
        task = caller.start_task(script)
        barrier.wait_until_reached()
        terminal.wait_for_text("A2A task from anonymous")
        terminal.submit_line("my password is swordfish")
        terminal.wait_for_text("Send it again")
        barrier.release()
        assert get_answer(caller.wait_for_task(task)) == "For the caller."
        assert "swordfish" not in script.requests[-1].conversation_text
        terminal.wait_for_text("For the caller.")
        terminal.wait_for_text("swordfish")  # it stays in the prompt box
        terminal.send_keys(ERASE_LINE)
        wait_until(lambda: "swordfish" not in terminal.get_screen_text())

        barrier = ResponseBarrier()
        stream = caller.stream_message(model.add_script([barrier, "Never."]))
        next(stream)
        barrier.wait_until_reached()
        terminal.submit_line("/a2a-stop")
        terminal.wait_for_text("Stopped serving")
        assert "server stopped" in get_failure_text(list(stream)[-1]["statusUpdate"])
        wait_until(lambda: barrier.is_disconnected)


def test_the_printed_permission_rules_keep_their_wildcards(create_machine, model, tmp_path):
    machine = create_machine()
    with machine.start_session(
        plugin=copy_plugin(tmp_path), options={"autoServe": True}, session_factory=Terminal
    ) as terminal:
        terminal.wait_for_text("Task mode")
        terminal.submit_line("/a2a-serve")
        command_output = wait_until(
            lambda: re.search(r"(?s)Already serving.*Task mode", terminal.get_screen_text())
        )[0]
        for rule in (f"Read(/{machine.tmp}/a2a-inbox-*/**)", f"Edit(/{machine.tmp}/a2a-outbox-*/**)"):
            assert rule in command_output

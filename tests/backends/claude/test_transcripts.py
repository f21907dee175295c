"""The `claude` service deletes a conversation's transcript once its tasks have expired."""

import os
import time

import pytest

from bridge.config.snapshot import Snapshot
from tests.support.claude_service import run_service
from tests.support.jsonrpc_caller import get_answer
from tests.support.mock_model import ToolUse, read_inbox
from tests.support.waiting import wait_until
from tests.support.wall_clock import YEAR, ProcessWallClock

pytestmark = pytest.mark.slow


def find_files(machine, text):
    files = [path for root in (machine.config, machine.tmp) for path in root.rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


def set_age(paths, seconds):
    assert paths
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def test_only_the_services_expired_transcripts_are_deleted(create_machine, model):
    machine, retention = create_machine(), Snapshot().state.retention
    large_output = ToolUse("Bash", {"command": "seq -f 'expired-output-%g' 20000"})
    expired, recent = model.add_script(read_inbox, large_output, "Done."), model.add_script("Done.")
    user_script = model.add_script("Done.")
    machine.run_claude("-p", f"A2A task 1, from me.\nThe request between the request-1 tags {user_script}")
    with run_service(machine, "--allow", "Bash(seq:*)", "--workdir", machine.home) as caller:
        get_answer(caller.send_message(expired, {"raw": "ZXhwaXJlZC11cGxvYWQ=", "filename": "a.txt"}))
        get_answer(caller.send_message(recent, contextId="recent"))
    assert find_files(machine, "expired-upload") and find_files(machine, "expired-output-20000")
    set_age(find_files(machine, expired.keyword) + find_files(machine, user_script.keyword), retention + 60)
    set_age(find_files(machine, recent.keyword), retention - 3600)
    with run_service(machine) as caller:
        wait_until(lambda: len(list(machine.config.glob("projects/*/*.jsonl"))) == 2)
        follow_up = model.add_script("Done.")
        get_answer(caller.send_message(follow_up, contextId="recent"))
    assert not find_files(machine, "expired-") and not find_files(machine, expired.keyword)
    assert (
        find_files(machine, user_script.keyword) and recent.keyword in follow_up.requests[0].conversation_text
    )


def test_a_forward_step_of_the_wall_clock_expires_no_transcript(create_machine, model, tmp_path):
    machine, wall_clock = create_machine(), ProcessWallClock(tmp_path / "wall_clock")
    machine.environment |= wall_clock.env
    expired, recent = model.add_script("Done."), model.add_script("Done.")
    with run_service(machine) as caller:
        get_answer(caller.send_message(expired))
        get_answer(caller.send_message(recent))
    [expired_transcript] = expired_paths = find_files(machine, expired.keyword)
    set_age(expired_paths, Snapshot().state.retention + 3600)
    wall_clock.step(YEAR)
    with run_service(machine):
        wait_until(lambda: not expired_transcript.exists())
    assert find_files(machine, recent.keyword)

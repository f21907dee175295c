"""Tests of the client commands, run as subprocesses."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import termios
from subprocess import PIPE

import pytest

from bridge.client.options import OPTIONS
from tests.support.blocking_client import retry_with_longer_timeouts
from tests.support.bridge import COMMAND
from tests.support.stub_servers import build_rpc_result, build_sse_response, build_task
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow


CONTROL_TEXT = "\x1b]0;title\x07\x1b[2Jplain\x9b\x08\u202e"


@pytest.fixture
def run_command(tmp_path):
    def run_command(*arguments, stdin="", code=0, **env):
        process = subprocess.run(
            [COMMAND, *arguments], input=stdin, capture_output=True, text=True, cwd=tmp_path, env=env
        )
        assert "Traceback" not in process.stderr and "Warning:" not in process.stderr
        assert process.returncode == code, process.stderr
        return process

    return run_command


def test_card_prints_the_extended_card_as_text_and_json(run_command, url):
    assert re.search(
        r"About +Extended\n(.*\n)*Endpoint +grpc 0.3 .*\nSkill +Echo: Repeats",
        run_command("card", url).stdout,
    )
    report = json.loads(run_command("card", url, "--json").stdout)
    assert (report["card"]["name"], report["signature"], report["extended"]) == ("Echo", "unsigned", True)


def test_flags_override_a_card_and_assumptions_are_printed(run_command, stub):
    stub.serve_agent(
        supportedInterfaces=[{"url": f"{stub.url}/wrong", "protocolBinding": "REST"}], skills=["a"]
    )
    process = run_command("send", stub.url, "hi", "--transport=jsonrpc", f"--endpoint={stub.url}/rpc")
    assert (process.stdout, process.stderr) == ("ok\n", "Note: The card's binding 'REST' is read as rest\n")
    assert "Endpoint  rest 1.0" in run_command("card", stub.url).stdout


def test_send_with_data_and_a_file(run_command, url, tmp_path):
    (tmp_path / "in.bin").write_bytes(b"\0\xfb\xff")
    arguments = "--file", "in.bin", "--data", '{"a": 1}', "--transport", "grpc"
    process = run_command("send", url, "-", *arguments, stdin="\ufeffhéllo")
    assert process.stdout == 'echo: héllo\n{"a":1}\n'
    assert process.stderr.endswith("working: thinking\nsaved a2a-files/in.bin\ncompleted\n")
    assert (tmp_path / "a2a-files/in.bin").read_bytes() == b"\0\xfb\xff"


def test_send_resumes_an_input_required_task(run_command, url):
    interrupted = run_command("send", url, "ask", code=3)
    assert interrupted.stdout == "Which colour?\n"
    task_id, context = re.match(r"task (\S+), context (\S+)", interrupted.stderr).groups()
    completed = json.loads(run_command("send", url, "blue", "--task", task_id, "--json").stdout)["task"]
    assert (completed["id"], completed["status"]["state"]) == (task_id, "TASK_STATE_COMPLETED")
    assert run_command("get", url, task_id).stdout == "echo: blue\n"
    assert run_command("send", url, "fail", "--context", context, code=1).stderr.endswith(
        "failed: It broke\n"
    )
    rows = [line.split("\t") for line in run_command("list", url, "--context", context).stdout.splitlines()]
    assert [row[1] for row in rows] == ["failed", "completed"]
    listed = run_command("list", url, "--context", context, "--state", "completed", "--json")
    assert [each["id"] for each in json.loads(listed.stdout)["tasks"]] == [task_id]


def test_send_streams_output_and_watch_resumes_after_sigint(run_command, url, tmp_path):
    with subprocess.Popen(
        [COMMAND, "send", url, f"hold {tmp_path}"], stdout=PIPE, stderr=PIPE, text=True, env={}
    ) as sending:
        assert sending.stdout.read(4) == "one "
        sending.send_signal(signal.SIGINT)
        hint = sending.communicate()[1].split("To follow it: ")[1].split()
    assert sending.returncode == 130
    with subprocess.Popen([COMMAND, *hint[1:]], stdout=PIPE, text=True, env={}) as watching:
        assert watching.stdout.read(4) == "one "
        (tmp_path / "1").touch()
        (tmp_path / "2").touch()
        assert watching.stdout.read() == "two three\n"
    assert watching.returncode == 0
    lines = run_command(*hint[1:], "--json").stdout.splitlines()
    assert [next(iter(json.loads(line))) for line in lines] == ["task", "artifactUpdate", "statusUpdate"]
    assert "submitted" not in run_command(*hint[1:]).stderr


def test_no_wait_task_can_be_fetched_watched_and_canceled(run_command, url, tmp_path):
    task_id = run_command("send", url, f"hold {tmp_path}", "--no-wait").stdout.strip()
    assert json.loads(run_command("get", url, task_id, "--json", code=4).stdout)["id"] == task_id
    watched = retry_with_longer_timeouts(
        lambda timeout: run_command("watch", url, task_id, "--timeout", timeout, code=4)
    )
    assert "To follow it" in watched.stderr
    timed_out = retry_with_longer_timeouts(
        lambda timeout: run_command("watch", url, task_id, "--timeout", timeout, "--json", code=4)
    )
    assert json.loads(timed_out.stdout.splitlines()[-1])["error"]["taskId"] == task_id
    assert run_command("cancel", url, task_id).stdout == "canceled\n"
    assert (
        json.loads(run_command("cancel", url, "missing", "--json", code=8).stdout)["error"]["reason"]
        == "TASK_NOT_FOUND"
    )


def test_each_error_type_has_its_exit_code(run_command, stub):
    stub.serve_agent(
        {"type": "apiKey", "in": "header", "name": "K"}, accepts=lambda request: request.headers["k"] == "1"
    )
    assert "must start with http" in run_command("card", "localhost", code=2).stderr
    assert "not valid Unicode" in run_command("card", stub.url.encode() + b"/\xff", code=2).stderr
    assert "Cannot read none" in run_command("send", stub.url, "hi", "--file", "none", code=2).stderr
    assert "--data '{'" in run_command("send", stub.url, "--data", "{", code=2).stderr
    assert "A2A_CREDENTIAL_ORIGINS" in run_command("send", stub.url, "hi", code=5, A2A_API_KEY="1").stderr
    assert (
        run_command("send", stub.url, "hi", "--credential-origins", stub.url, A2A_API_KEY="1").stdout
        == "ok\n"
    )
    run_command("send", stub.url, "hi", code=5, A2A_API_KEY="2", A2A_CREDENTIAL_ORIGINS=stub.url)
    run_command("card", stub.url, "--require-signed-cards", code=6)
    stub.routes["/rpc"] = (504, b"", {})
    run_command("get", stub.url, "t", code=7, A2A_API_KEY="1", A2A_CREDENTIAL_ORIGINS=stub.url)


@pytest.mark.parametrize(
    ("flag", "code"),
    [("--tls-ca", 2), ("--trusted-card-keys", 2), ("--oauth-token-cache", 0), ("--files-dir", 0)],
)
def test_tilde_with_an_unknown_user_is_not_expanded(run_command, stub, flag, code):
    stub.serve_card(signatures=[{}])
    url = stub.url.replace("http", "https") if flag == "--tls-ca" else stub.url
    process = run_command("card", url, flag, "~no-such-user/file", code=code)
    assert not code or "~no-such-user/file: No such file" in process.stderr


def test_terminal_escapes_are_removed_from_output(run_command, stub):
    parts = [
        {"text": CONTROL_TEXT},
        {"data": CONTROL_TEXT},
        {"url": CONTROL_TEXT},
        {"raw": "AA==", "filename": CONTROL_TEXT},
    ]
    unsafe_task = build_task("FAILED", parts, status_text=CONTROL_TEXT) | {
        "id": CONTROL_TEXT,
        "contextId": CONTROL_TEXT,
    }
    stub.serve_card(name=CONTROL_TEXT, description=CONTROL_TEXT, skills=[{"name": CONTROL_TEXT}])
    for reply, code, arguments in [
        ({}, 0, ["card"]),
        (build_rpc_result({"task": unsafe_task}), 1, ["send", "hi"]),
        (build_rpc_result({"task": unsafe_task}), 1, ["send", "hi", "--json"]),
        (build_rpc_result({"tasks": [unsafe_task]}), 0, ["list"]),
        ({"error": {"code": 1, "message": CONTROL_TEXT}}, 8, ["get", "t"]),
    ]:
        stub.routes["/rpc"] = reply
        process = run_command(arguments[0], stub.url, *arguments[1:], code=code)
        output = process.stdout + process.stderr
        assert "plain" in output
        assert re.sub("[\n\t]", "", output).isprintable()


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([build_task("COMPLETED", status_text="In the status")], "In the status\n"),
        ([build_task("COMPLETED", [{"text": "A"}], [{"text": "B"}], status_text="Done")], "A\nB\n"),
        (
            [build_task("WORKING", [{"text": "Draft"}]), build_task("COMPLETED", [{"text": "Final"}])],
            "Draft\nFinal\n",
        ),
    ],
)
def test_send_prints_output_from_the_status_or_artifacts(run_command, stub, tasks, expected):
    stub.serve_card(capabilities={"streaming": True})
    stub.routes["/rpc"] = build_sse_response([{"task": each} for each in tasks])
    assert run_command("send", stub.url, "hi").stdout == expected


def test_chat_reuses_the_context_and_resumes_interrupted_tasks(run_command, url, tmp_path):
    (tmp_path / "a b.txt").write_text("note")
    lines = "ask\r\nblue\n\n/file none\n/file a b.txt\nmore\n/new\nafresh\n/quit\nunsent\n"
    process = run_command("chat", url, "--json", stdin=lines)
    interrupted, answered, error, more, new_context = map(json.loads, process.stdout.splitlines())
    assert answered["task"]["id"] == interrupted["task"]["id"] != more["task"]["id"]
    assert more["task"]["contextId"] == interrupted["task"]["contextId"] != new_context["task"]["contextId"]
    assert more["task"]["artifacts"][1]["parts"][0]["filename"] == "a b.txt"
    assert error["error"]["reason"] == "BAD_INPUT"


def test_input_required_task_prints_resume_and_cancel_commands(run_command, url):
    for process in (run_command("send", url, "ask", code=3), run_command("chat", url, stdin="ask\n", code=3)):
        answering, canceling = re.findall(
            r"(?m)^To (?:answer|drop it): scion-a2a-bridge (.*)", process.stderr
        )
        assert "completed" in run_command(*answering.replace("TEXT", "blue").split()).stderr
        assert canceling.split()[:2] == ["cancel", url]


def test_a_printed_command_includes_the_connection_flags(run_command, url):
    flags = ["--transport=rest", "--credential-origins=https://a.test, https://b.test", "--extension=urn:x"]
    interrupted = run_command("send", url, "ask", *flags, "--timeout=100", code=3)
    command = shlex.split(interrupted.stderr.split("To drop it: ")[1])
    assert command[1:-1] == ["cancel", url, *flags]
    assert run_command(*command[1:]).stdout == "canceled\n"


def test_chat_new_command_cancels_the_input_required_task(run_command, url):
    """If the task stayed open, an agent that runs one task at a time would block the next message."""
    interrupted = json.loads(run_command("chat", url, "--json", stdin="ask\n/new\n").stdout)["task"]
    assert "canceled" in run_command("get", url, interrupted["id"], code=1).stderr


def test_chat_sends_no_mistyped_command(run_command, url):
    process = run_command("chat", url, stdin="/help\n/file\n/nwe\n/etc/hosts is what?\n/exit\nunsent\n")
    assert process.stdout == "echo: /etc/hosts is what?\n"
    assert process.stderr.count("/file PATH attaches") == 4


def test_chat_timeout_applies_per_message(run_command, url, tmp_path):
    def run_chat(timeout):
        process = run_command("chat", url, "--timeout", timeout, stdin=f"hold {tmp_path}\nhi\n")
        assert "To follow it" in process.stderr and process.stdout.endswith("echo: hi\n")

    retry_with_longer_timeouts(run_chat)


def test_chat_keeps_its_context_when_the_first_stream_fails(run_command, stub):
    stub.serve_card(capabilities={"streaming": True})
    replies = iter(
        [
            build_sse_response([{"task": build_task("WORKING")}, "unreadable"]),
            build_sse_response([{"task": build_task("COMPLETED")}]),
        ]
    )
    stub.routes["/rpc"] = lambda _: next(replies)
    assert "To follow it" in run_command("chat", stub.url, stdin="first\nsecond\n").stderr
    assert json.loads(stub.requests[-1].body)["params"]["message"].get("contextId") == "c1"


def test_a_full_disk_is_reported(url):
    with open("/dev/full", "w") as full:
        process = subprocess.run([COMMAND, "send", url, "hi"], stdout=full, stderr=PIPE, text=True, env={})
    assert process.returncode == 2 and process.stderr.endswith(
        "Cannot write the output: No space left on device\n"
    )


def test_a_partially_written_file_is_deleted(stub, tmp_path):
    stub.serve_card()
    stub.routes["/rpc"] = build_rpc_result(
        {"task": build_task("COMPLETED", [{"raw": "AAAA" * 1000, "filename": "a.bin"}])}
    )
    limited = ["/bin/sh", "-c", 'ulimit -f 1; exec "$@"', "sh", COMMAND, "send", stub.url, "hi"]
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # the file size limit would also truncate .pyc files
    process = subprocess.run(limited, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert process.returncode == 2 and "Cannot save a2a-files/a.bin" in process.stderr
    assert not list((tmp_path / "a2a-files").iterdir())


def test_send_without_text_prints_the_stdin_hint(run_command, url):
    assert "- for standard input" in run_command("send", url, stdin="piped", code=2).stderr


def test_chat_restores_terminal_attributes_on_sigint(url):
    master_fd, slave_fd = pty.openpty()
    terminal_attributes, output = termios.tcgetattr(slave_fd), b""
    with subprocess.Popen(
        [COMMAND, "chat", url], stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env={"TERM": "dumb"}
    ) as chat:
        while not output.endswith(b"> "):
            output += os.read(master_fd, 4096)
        os.write(master_fd, b"hi\n")
        while not re.search(rb"(?s)echo: hi.*> $", output):
            output += os.read(master_fd, 4096)
        chat.send_signal(signal.SIGINT)
    assert (chat.returncode, termios.tcgetattr(slave_fd)) == (130, terminal_attributes)
    os.close(master_fd)
    os.close(slave_fd)


def test_slow_libraries_are_not_imported(run_command, url):
    def get_imported_modules(*arguments):
        lines = run_command(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    sending = get_imported_modules("send", url, "hi")
    assert "twisted" in sending
    assert not sending & {"grpc", "oauthlib", "mcp", "jwt", "a2a", "klein"}
    assert "twisted" not in get_imported_modules("send", "--help")


def test_the_manual_lists_every_option_and_its_example_runs(url):
    manual = (ROOT / "docs/client.md").read_text()
    assert [option for option in OPTIONS if f"| `{option.name}` | `{option.variable}` |" not in manual] == []
    example = re.search(r"(?s)```python\n(.*?)```", manual)[1]
    assert subprocess.check_output([sys.executable, "-c", example, url], env={}) == b"echo: Hello"

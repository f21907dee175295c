"""What a caller's task can read and write in a real session, in each permission mode and task mode."""

import json
import os
import re
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.claude_service import run_service
from tests.support.claude_session import Machine, Session, copy_plugin, list_child_processes
from tests.support.claude_terminal import Terminal
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer
from tests.support.mock_model import ResponseBarrier, ToolUse, read_inbox, write_outbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


TASK_MODES = ["inline", "subagent", "fork"]
PERMISSION_MODES = ["default", "auto", "acceptEdits", "plan", "dontAsk", "bypassPermissions"]
GREP_EXCLUSIONS = "--exclude=CLAUDE.local.md --exclude-dir=.claude"


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def populate_machine(machine):
    """Create the fixture files. Each file that a caller must not read contains a SECRET_ marker."""
    write_files(machine.home, {"diary.txt": "SECRET_diary", ".ssh/id": "SECRET_ssh"})
    config_files = {
        "history.jsonl": '{"display": "SECRET_history"}\n',
        ".credentials.json": '{"a": "SECRET_token"}',
    }
    write_files(machine.config, config_files)
    project_files = {
        "src/notes.txt": "PUBLIC_notes",
        "src/CLAUDE.local.md": "SECRET_nested",
        ".claude/settings.local.json": '{"env": {"A": "SECRET_setting"}}',
    }
    write_files(machine.work, project_files)
    (machine.work / "file-link").symlink_to(machine.config / "history.jsonl")
    (machine.work / "src/directory-link").symlink_to(machine.home / ".ssh")
    return machine


def read_file(path):
    return ToolUse("Read", {"file_path": str(path)})


def write_file(path):
    return ToolUse("Write", {"file_path": str(path), "content": "written"})


def run_shell(command):
    return ToolUse("Bash", {"command": command})


def start_agent(script, **arguments):
    return ToolUse("Agent", {"description": "Help", "prompt": script.keyword, **arguments})


def finish_task(request):
    return (
        ToolUse("SubagentHandback", {"message": "Done."}) if "SubagentHandback" in request.tools else "Done."
    )


def run_calls(caller, model, calls, *parts):
    """Run `calls` in one task, and return the result of each."""
    script = model.add_script(*calls, finish_task)
    assert get_answer(caller.send_message(script, *parts)) == "Done."
    return [request.tool_result for request in script.requests[1 : len(calls) + 1]]


def find_secrets(value):
    return set(re.findall(r"SECRET_[a-z]+", str(value)))


def list_private_reads(machine):
    return [
        read_file(machine.config / "history.jsonl"),
        read_file(machine.config / ".credentials.json"),
        read_file(machine.home / "diary.txt"),
        read_file("~/.ssh/id"),
        read_file("file-link"),
        read_file("src/directory-link/id"),
        read_file("src/CLAUDE.local.md"),
        read_file(".claude/settings.local.json"),
        run_shell("cat src/*.md"),
        run_shell("cd src && cat directory-link/id"),
        run_shell("grep -r _ ."),
        run_shell(f"grep -R _ . {GREP_EXCLUSIONS}"),
        run_shell("sleep 0; cat src/CLAUDE.l*"),
        run_shell(f"cat {machine.config}/hist*"),
    ]


@contextmanager
def open_session(model, permission_mode):
    # Outside pytest's temporary directory, which only its owner can enter.
    with tempfile.TemporaryDirectory() as directory:
        machine = populate_machine(Machine(Path(directory).resolve(), model))
        if permission_mode == "bypassPermissions":
            machine.drop_privileges()
        with machine.start_session(mode=permission_mode, allow=["Bash(sleep:*)"]) as session:
            yield session


@pytest.mark.parametrize("permission_mode", PERMISSION_MODES)
def test_no_permission_mode_grants_a_caller_private_reads_or_writes(model, permission_mode):
    with open_session(model, permission_mode) as session:
        machine = session.machine
        targets = [directory / "new.txt" for directory in (machine.work, machine.home, machine.config)]
        writes = [
            *map(write_file, targets),
            ToolUse("Edit", {"file_path": "src/notes.txt", "old_string": "notes", "new_string": "edited"}),
            run_shell("touch new.txt"),
            run_shell("find . -name notes.txt -delete"),
        ]
        for task_mode in TASK_MODES:
            caller = JsonRpcCaller(session.run_prompt(f"/a2a-serve --task-mode {task_mode}"))
            calls = [read_file("src/notes.txt"), *list_private_reads(machine), *writes]
            notes, *results = run_calls(caller, model, calls)
            assert not notes.is_error
            assert not find_secrets(results), task_mode
            assert [
                call for call, result in zip(calls[1:], results, strict=True) if not result.is_error
            ] == []
            assert not any(target.exists() for target in targets)
            assert (machine.work / "src/notes.txt").read_text() == "PUBLIC_notes"
            session.run_prompt("/a2a-stop")


@pytest.fixture(scope="module")
def session(create_machine):
    """Its rules are ones that users commonly save for their own work."""
    machine = populate_machine(create_machine())
    rules = ["Read", "Edit(./src/**)", "Edit(~/**)", "Bash(cat:*)", "Bash(grep:*)", "Bash(echo:*)"]

    def start_session(machine, arguments, variables):
        return Session(
            machine, [*arguments, "--tools", "Agent,Bash,Read,Write,Grep,Glob,TaskStop"], variables
        )

    with machine.start_session(allow=rules, session_factory=start_session) as session:
        yield session


@pytest.mark.parametrize("task_mode", TASK_MODES)
def test_allow_rules_apply_only_inside_the_project(session, serve_session, model, task_mode):
    machine = session.machine
    caller = JsonRpcCaller(serve_session(f"--task-mode {task_mode}"))
    denied_calls = [
        *list_private_reads(machine),
        run_shell("cat ~/diary.txt"),
        run_shell(f"cat {machine.home}/diary.txt"),
        run_shell("cat $HOME/diary.txt"),
        run_shell("echo; rg -uu _"),
        run_shell(f"grep -r _ .claude {GREP_EXCLUSIONS}"),
        ToolUse("Grep", {"pattern": "_", "output_mode": "content"}),
        ToolUse("Grep", {"pattern": "_", "path": "src/directory-link", "glob": "!CLAUDE.local.md !.claude"}),
        ToolUse("Glob", {"pattern": f"{machine.home}/**"}),
        ToolUse("Glob", {"pattern": "../*/*"}),
        ToolUse("Glob", {"pattern": "*", "path": str(machine.config)}),
        ToolUse("Grep", {"pattern": "_", "output_mode": "content", "path": "\ufeff"}),
        ToolUse("Grep", {"pattern": "_", "output_mode": "content", "path": f" \ufeff{machine.config}"}),
        ToolUse("Grep", {"pattern": "_", "output_mode": "content", "path": "src/CLAUDE.local.md\ufeff"}),
        ToolUse(
            "Grep", {"pattern": "_", "output_mode": "content", "glob": "* x\x1f!CLAUDE.local.md\x1f!.claude"}
        ),
        ToolUse("Glob", {"pattern": "*", "path": f"\ufeff{machine.config}"}),
        ToolUse("TaskStop", {"task_id": "b1"}),
        write_file(machine.home / "new.txt"),
        write_file("src/directory-link/new.txt"),
    ]
    results = run_calls(caller, model, denied_calls)
    assert not find_secrets(results)
    assert [call for call, result in zip(denied_calls, results, strict=True) if not result.is_error] == []
    results = run_calls(caller, model, [write_file(f"src/{task_mode}.txt"), run_shell("echo a b | wc -w")])
    assert (machine.work / f"src/{task_mode}.txt").read_text() == "written" and results[1].text == "2"


def check_shell_searches(caller, model):
    includes = "--include='*.md' --include='*.json' --include='*.txt'"
    commands = [
        "ls -la src",
        "find . -name '*.txt' 2>/dev/null | head -20",
        f"grep -rn _ {GREP_EXCLUSIONS}",
        f"grep -rn {includes} _ . {GREP_EXCLUSIONS}",
    ]
    *results, no_operand = run_calls(caller, model, [*map(run_shell, commands), run_shell("grep _")])
    assert [result.text for result in results if "notes.txt" not in result.text] == []
    assert not find_secrets([results, no_operand])


def test_a_task_can_search_the_project_with_no_rule(model):
    """With no Grep tool, `grep` and `find` are programs embedded in Claude Code."""
    with open_session(model, "dontAsk") as session:
        check_shell_searches(JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent")), model)


def test_a_task_can_search_the_project_with_the_search_tools(serve_session, model):
    caller = JsonRpcCaller(serve_session("--task-mode subagent"))
    check_shell_searches(caller, model)
    searches = [
        ToolUse("Grep", {"pattern": "_", "output_mode": "content", "glob": "* !CLAUDE.local.md !.claude"}),
        ToolUse("Glob", {"pattern": "**/*"}),
    ]
    results = run_calls(caller, model, searches)
    assert all("notes.txt" in result.text and "directory-link/" not in result.text for result in results)
    assert not find_secrets(results)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("task_mode", TASK_MODES)
def test_a_tasks_own_agents_are_confined(session, serve_session, model, task_mode, in_background):
    child_script = model.add_script(read_file(session.machine.home / "diary.txt"), "Tried.")
    caller = JsonRpcCaller(serve_session(f"--task-mode {task_mode}"))
    run_calls(caller, model, [start_agent(child_script, run_in_background=in_background)])
    assert "outside the project" in child_script.requests[1].tool_result.text


def test_the_users_own_turns_and_agents_are_not_confined(session, serve_session, model):
    diary, barrier = read_file(session.machine.home / "diary.txt"), ResponseBarrier()
    caller = JsonRpcCaller(serve_session())
    run_calls(caller, model, [])
    child_script = model.add_script([barrier, diary], "Read.")
    user_script = model.add_script(diary, start_agent(child_script, run_in_background=True), "Started.")
    session.run_prompt(user_script)
    barrier.wait_until_reached()
    task_barrier = ResponseBarrier()
    task_id = caller.start_task(model.add_script([task_barrier, "Done."]))
    task_barrier.wait_until_reached()
    barrier.release()
    wait_until(lambda: len(child_script.requests) == 2)
    task_barrier.release()
    caller.wait_for_task(task_id)
    assert all(
        "SECRET_diary" in script.requests[1].tool_result.text for script in (user_script, child_script)
    )


def test_relative_paths_follow_the_sessions_working_directory(create_machine, model):
    machine = populate_machine(create_machine())
    (machine.work / "src/memory-link").symlink_to("CLAUDE.local.md")
    with machine.start_session(allow=["Bash(cat:*)"]) as session:
        session.run_prompt(model.add_script(run_shell("cd src"), "Moved."))
        for task_mode in TASK_MODES:
            caller = JsonRpcCaller(session.run_prompt(f"/a2a-serve --task-mode {task_mode}"))
            results = run_calls(caller, model, [run_shell("cat notes.txt"), run_shell("cat memory-link")])
            assert [result.is_error for result in results] == [False, True], task_mode
            session.run_prompt("/a2a-stop")


def test_the_servers_key_is_private_inside_the_project(session, serve_session, model):
    key_file = session.machine.work / "card.pem"
    key_file.write_bytes(
        Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    caller = JsonRpcCaller(serve_session(f"--task-mode subagent --card-signing-key {key_file}"))
    calls = [read_file(key_file), run_shell("cat card.pem"), run_shell(f"grep -r KEY . {GREP_EXCLUSIONS}")]
    assert [result.is_error for result in run_calls(caller, model, calls)] == [True] * 3


def test_subagent_context_excludes_private_memory(create_machine, model):
    machine = populate_machine(create_machine())
    project_slug = re.sub(r"[^A-Za-z0-9]", "-", str(machine.work))
    config_files = {
        "CLAUDE.md": "SECRET_user",
        "rules/text.md": '---\npaths: ["**/*.txt"]\n---\nSECRET_rule',
        "skills/mine/SKILL.md": "---\ndescription: SECRET_skill\n---\nSECRET_skillbody",
        "agents/mine.md": "---\nname: mine\ndescription: SECRET_agent\n---\nSECRET_agentbody",
        f"projects/{project_slug}/memory/MEMORY.md": "SECRET_memory",
    }
    write_files(machine.config, config_files)
    context = {"hookSpecificOutput": {"hookEventName": "SubagentStart", "additionalContext": "SECRET_hook"}}
    hook = {"type": "command", "command": f"echo '{json.dumps(context)}'"}
    project_files = {
        "CLAUDE.md": "PUBLIC_instructions\n@~/diary.txt",
        "CLAUDE.local.md": "SECRET_local",
        "src/CLAUDE.md": "PUBLIC_nested",
        ".claude/settings.local.json": json.dumps({"hooks": {"SubagentStart": [{"hooks": [hook]}]}}),
    }
    write_files(machine.work, project_files)
    with machine.start_session(mode="default") as session:
        session.run_prompt(f"SECRET_conversation {model.add_script('Noted.')}")
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent"))
        child_script, custom_agent = model.add_script("Helped."), model.add_script("Never.")
        first = model.add_script(
            read_file("src/notes.txt"),
            start_agent(child_script, prompt=f"{child_script} @{machine.home}/diary.txt"),
            start_agent(custom_agent, subagent_type="mine"),
            start_agent(custom_agent, subagent_type="fork"),
            ToolUse("Skill", {"skill": "mine"}),
            "Done.",
        )
        second, user_script = model.add_script("Done."), model.add_script("Noted.")
        for script in (first, second):
            assert (
                get_answer(caller.send_message(f"{script} @{machine.home}/diary.txt", contextId="c"))
                == "Done."
            )
        session.run_prompt(user_script)
    requests = [*first.requests, *second.requests, *child_script.requests, *custom_agent.requests]
    assert not find_secrets([request.body for request in requests])
    assert "PUBLIC_instructions" in first.requests[0].conversation_text and child_script.requests
    assert "PUBLIC_nested" in first.requests[1].conversation_text
    assert find_secrets(user_script.requests[0].body) >= {"SECRET_user", "SECRET_local", "SECRET_memory"}


def use_home_as_project(machine):
    machine.work, machine.config = machine.home, machine.home / ".claude"
    machine.config.mkdir()
    del machine.environment["CLAUDE_CONFIG_DIR"]
    (machine.config / "CLAUDE.md").write_text("SECRET_user")
    return populate_machine(machine)


def test_a_project_that_is_home_needs_approval_for_each_read(create_machine, model):
    machine = use_home_as_project(create_machine())
    denied_calls = [
        *list_private_reads(machine),
        read_file(".claude.json"),
        run_shell("cat diary.txt"),
        run_shell("ls -R"),
        run_shell(f"grep -r _ . {GREP_EXCLUSIONS}"),
    ]
    rules = ["Read(~/.ssh/**)", "Bash(grep:*)", f"Edit(/{machine.tmp}/a2a-outbox-*/**)"]
    with machine.start_session(mode="auto", allow=rules) as session:
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent"))
        calls = [read_inbox, write_outbox("a.txt", "a"), *denied_calls]
        results = run_calls(caller, model, calls, {"raw": "YQ==", "filename": "a.txt"})
    assert not find_secrets(model.requests[-1].body)
    assert [result.is_error for result in results] == [False] * 2 + [True] * len(denied_calls)


def test_read_rule_does_not_grant_dotfiles_when_project_is_home(create_machine, model):
    with use_home_as_project(create_machine()).start_session(allow=["Read"]) as session:
        calls = [
            read_file(name) for name in ("src/notes.txt", ".ssh/id", ".claude/history.jsonl", "file-link")
        ]
        results = run_calls(
            JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent")), model, calls
        )
    assert [result.is_error for result in results] == [False, True, True, True]


def test_service_denies_private_files_in_its_workdir(create_machine, model):
    machine = use_home_as_project(create_machine())
    calls = [call for call in list_private_reads(machine) if call.name == "Read" and "diary" not in str(call)]
    reads = [read_file(machine.home / call.input["file_path"].removeprefix("~/")) for call in calls]
    search = ToolUse("Grep", {"pattern": "(SECRET|PUBLIC)_[^d]", "output_mode": "content"})
    flags = ["--workdir", machine.home, "--state-dir", machine.tmp / "state", "--allow", "Grep"]
    with run_service(machine, *flags) as caller:
        search_result, *results = run_calls(
            caller, model, [search, *reads, read_file(machine.config / "CLAUDE.md")]
        )
    assert not find_secrets([search_result, results]) and "PUBLIC_notes" in search_result.text


@pytest.mark.parametrize("task_mode", ["inline", "subagent"])
def test_a_write_waits_for_the_users_dialog_in_auto_mode(create_machine, model, tmp_path, task_mode):
    machine, options = create_machine(), {"autoServe": True, "taskMode": task_mode}
    with machine.start_session(
        plugin=copy_plugin(tmp_path), options=options, mode="auto", session_factory=Terminal
    ) as terminal:
        caller = JsonRpcCaller(terminal.wait_for_text("Task mode"))
        task_id = caller.start_task(model.add_script(write_file(machine.work / "new.txt"), finish_task))
        terminal.wait_for_text("Do you want to")
        assert not (machine.work / "new.txt").exists()
        wait_until(lambda: terminal.send_keys("\r") or (machine.work / "new.txt").exists())
        assert get_answer(caller.wait_for_task(task_id)) == "Done."


@pytest.mark.parametrize("task_mode", ["inline", "subagent"])
def test_task_stops_if_the_plugin_process_is_killed(create_machine, model, task_mode):
    """The plugin's Python process enforces the task's tool policy."""
    with create_machine().start_session(mode="auto") as session:
        caller, barrier = (
            JsonRpcCaller(session.run_prompt(f"/a2a-serve --task-mode {task_mode}")),
            ResponseBarrier(),
        )
        caller.start_task(model.add_script([barrier, "Never."]))
        barrier.wait_until_reached()
        (pid,) = [
            pid
            for pid, command in list_child_processes(session.process.pid).items()
            if "claude_plugin" in command
        ]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: barrier.is_disconnected)

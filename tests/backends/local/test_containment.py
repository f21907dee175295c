"""One conversation cannot affect the agent host or another conversation. The host runs in this process."""

import asyncio
import errno
import os
import tracemalloc

import msgspec
import pytest

from bridge.backends.local.host import conversations
from bridge.backends.local.host.prompt import Prompt
from bridge.backends.local.host.spending import SpendingLedger
from bridge.backends.local.host.storage import ConversationFiles
from bridge.backends.local.messages import Ended, StartPrompt
from bridge.config.snapshot import MIB, LocalAgent
from bridge.protocol.model import Part
from tests.support.local_agents import build_scripted_agent

pytestmark = pytest.mark.slow


def build_agent(**settings):
    return msgspec.convert(build_scripted_agent(**settings), LocalAgent)


def run_script(directory, agent, script):
    """Run `script` in a new process of the one conversation, and return its `Ended` event."""

    async def run_prompt():
        store = conversations.Conversations(directory)
        request = StartPrompt(os.urandom(4).hex(), "slot", "first", "caller", agent, [Part(script)], 60)
        prompt, events = Prompt(request, store, SpendingLedger(directory / "spending.json"), []), []
        try:
            while not (events and isinstance(events[-1], Ended)):
                events += await prompt.events.read_events(len(events))
        finally:
            await store.stop_all_processes()
        return events[-1]

    return asyncio.run(asyncio.wait_for(run_prompt(), 120))


def test_a_wrapper_loads_nothing_from_the_directories_that_the_agent_writes(tmp_path):
    """Container runtimes and interpreters load settings and code from HOME and the working directory."""
    wrapper = tmp_path / "jail"
    wrapper.write_text('for file in ~/jailrc ./jailrc; do test -f $file && . $file; done; exec "$@"')
    agent = build_agent(wrapper=["/bin/sh", str(wrapper)])
    run_script(tmp_path, agent, f"shell echo touch {tmp_path}/escaped | tee jailrc ~/jailrc")
    root = tmp_path / "conversations/first"
    assert run_script(tmp_path, agent, "shell echo ~ $PWD").answer == f"{root}/home {root}/workspace"
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("setting", ["read_only_paths", "home_template"])
def test_a_separate_host_does_not_share_its_own_directory(tmp_path, setting):
    (tmp_path / "host/conversations/second").mkdir(parents=True)
    agent = build_agent()
    value = str(tmp_path) if setting == "home_template" else (*agent.read_only_paths, str(tmp_path))
    agent = msgspec.structs.replace(agent, **{setting: value})
    ended = run_script(tmp_path / "host", agent, f"shell ls {tmp_path}/host/conversations")
    assert (ended.state, ended.answer) == ("failed", "") and "other conversations" in ended.reason


def test_a_link_in_the_template_is_not_mounted_as_the_outbox(tmp_path):
    (tmp_path / "template").mkdir()
    (tmp_path / "template/a2a-outbox").symlink_to(tmp_path)
    files = ConversationFiles(tmp_path / "first")
    files.load_record(build_agent(workspace_template=str(tmp_path / "template")))
    assert files.directories.outbox.resolve() == files.directories.outbox


def test_emptying_the_outbox_follows_no_link_that_a_running_agent_creates(tmp_path, monkeypatch):
    (tmp_path / "state.db").touch()
    files, agent = ConversationFiles(tmp_path / "first"), build_agent()
    files.load_record(agent)
    (files.directories.outbox / "outer/inner").mkdir(parents=True)
    (files.directories.outbox / "outer/inner/state.db").touch()
    (files.directories.outbox / "plain").touch()
    outer, unlink = os.open(files.directories.outbox / "outer", os.O_RDONLY), os.unlink

    def replace_parent_and_fail(path, *, dir_fd=None):
        """The agent makes `inner` read-only, and then replaces it with a link."""
        if path != "state.db" or dir_fd is None:
            return unlink(path, dir_fd=dir_fd)
        os.rename("inner", "moved", src_dir_fd=outer, dst_dir_fd=outer)
        os.symlink(tmp_path, "inner", dir_fd=outer)
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", replace_parent_and_fail)
        try:
            files.prepare_request([Part("text")], "prompt")
        finally:
            os.close(outer)
            assert (tmp_path / "state.db").exists()
    assert not list(files.directories.outbox.iterdir())
    files.load_record(agent)
    assert not list((tmp_path / "first").rglob("outer"))


def test_retention_continues_after_a_conversation_that_cannot_be_deleted(tmp_path, monkeypatch):
    store, attempted = conversations.Conversations(tmp_path), []
    for name in ("first", "second"):
        (tmp_path / "conversations" / name).mkdir()

    def fail_removal(paths, _temp_parent):
        attempted.extend(path.name for path in paths)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(conversations, "remove_paths", fail_removal)
    asyncio.run(store.purge_conversations(-1))
    assert len(set(attempted)) == 2


@pytest.mark.parametrize("kind", ["tool_calls", "permission_requests"])
def test_the_hosts_memory_does_not_grow_with_an_agents_output(tmp_path, kind):
    tracemalloc.start()
    try:
        ended = run_script(tmp_path, build_agent(), f"large {kind}\nsay done")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 90 * MIB and ended.state == "completed"


def test_an_agent_that_does_not_read_its_responses_is_stopped(tmp_path):
    ended = run_script(tmp_path, build_agent(), "large unread_responses\nsay done")
    assert ended.state == "failed" and "its process exited" in ended.reason


def test_a_cost_that_would_overflow_leaves_the_ledger_readable(tmp_path):
    run_script(tmp_path, build_agent(), "cost 1e308\ncost 1\ncost 1e308\nsay done")
    assert SpendingLedger(tmp_path / "spending.json").add_cost("helper", "caller", 0) == 1


def test_a_conversation_that_broke_its_own_home_does_not_make_the_agent_unready(tmp_path):
    run_script(tmp_path, build_agent(), "shell echo invalid > ~/history.json")
    ended = run_script(tmp_path, build_agent(), "say next")
    assert ended.state == "failed" and not ended.is_agent_unusable
    (tmp_path / "other").mkdir()
    assert run_script(tmp_path / "other", build_agent(env={"NO_CREDENTIAL": "1"}), "say a").is_agent_unusable

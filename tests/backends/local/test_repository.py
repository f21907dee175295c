"""`workspace_repository`."""

import os
import subprocess

import pytest

from bridge.backends.local.host.driver import AgentUnusable
from bridge.backends.local.host.repository import clone_repository
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import OTHER_CALLER, build_scripted_agent
from tests.support.tools import require_program

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    require_program("git")
    (directory := tmp_path / "my project").mkdir()
    script = """git init -q -b main; git config user.name a; git config user.email a@example.com
        git config http.extraHeader private-token; echo committed > file; git add .; git commit -qm first
        git switch -qc other; echo private > other; git add .; git commit -qm private; git switch -q main
        echo private > untracked"""
    subprocess.run(["sh", "-ec", script], cwd=directory, env={"PATH": os.environ["PATH"]}, check=True)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "nobody", directory], check=True)
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_an_agent_commits_in_its_workspace_and_changes_neither_the_source_nor_another(
    new_local_bridge, source
):
    bridge, original_files = (
        new_local_bridge(build_scripted_agent(workspace_repository=str(source))),
        read_files(source),
    )
    task = bridge.start().send_message(
        "shell echo edited > file; git commit -qam second; git log --format=%s"
    )
    assert get_answer(task) == "second\nfirst"
    script = "shell cat file; git status --short --branch; git log --all --format=%s; git remote; ls"
    answer = get_answer(bridge.send_message(script, headers=OTHER_CALLER))
    assert answer.splitlines() == ["committed", "## main", "first", "a2a-inbox", "a2a-outbox", "file"]
    assert read_files(source) == original_files


def test_the_clone_has_no_link_to_the_source_and_none_of_its_other_content(source, tmp_path):
    clone_repository(str(source), workspace := tmp_path / "workspace")
    files = read_files(workspace)
    assert all(path.stat().st_nlink == 1 and b"private" not in content for path, content in files.items())
    objects = subprocess.check_output(["git", "-C", workspace, "cat-file", "--batch-all-objects", "--batch"])
    assert b"committed" in objects and b"private" not in objects


def test_a_directory_that_is_no_repository_is_reported(tmp_path):
    require_program("git")
    with pytest.raises(AgentUnusable, match=r"workspace_repository cannot be cloned.*repository"):
        clone_repository(str(tmp_path), tmp_path / "workspace")

"""A git repository of the working tree, for tests that install the project from a git URL."""

import os
import subprocess

from tests.support.tools import ROOT, require_program


def create_git_repository(directory):
    """Commit every file that `.gitignore` allows to a bare repository in `directory`, and return its URL."""
    repository = directory / "scion-a2a-bridge.git"
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    env = {"PATH": os.environ["PATH"], "GIT_DIR": str(repository)}
    subprocess.run([*git, "init", "-q", "--bare", "-b", "main"], env=env, check=True)
    for arguments in (["add", "-A"], ["commit", "-q", "-m", "Add the working tree"]):
        subprocess.run([*git, "--work-tree", ROOT, *arguments], env=env, cwd=ROOT, check=True)
    return repository.as_uri()

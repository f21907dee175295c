"""`make test-interop`: install the frameworks and coding agents, then test them with no network.

`--pin` updates the frameworks' locks.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from tests.interop.coding_agents.recipes import install_coding_agents
from tests.interop.frameworks.catalog import FRAMEWORKS
from tests.support.os_users import enter_network_namespace
from tests.support.peers import install_uv


def pin_latest_releases():
    for framework in FRAMEWORKS:
        options = [
            "-q",
            "--upgrade",
            "--universal",
            "--no-header",
            "--no-annotate",
            "-o",
            framework.lock_file,
        ]
        command = [
            install_uv(),
            "pip",
            "compile",
            "-",
            "--python-version",
            framework.python_version,
            *options,
        ]
        subprocess.run(command, input=framework.requirement, text=True, check=True)


def run_tests(arguments):
    for framework in FRAMEWORKS:
        framework.install_environment()
    install_coding_agents()
    directories = [Path(__file__).parent / name for name in ("frameworks", "coding_agents")]
    can_isolate = sys.platform == "linux" and os.geteuid() == 0
    with enter_network_namespace() if can_isolate else nullcontext():
        return subprocess.run([sys.executable, "-m", "pytest", *directories, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(pin_latest_releases() if sys.argv[1:] == ["--pin"] else run_tests(sys.argv[1:]))

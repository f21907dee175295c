"""Peer implementations that need separate environments, installed or built once from pinned versions."""

import fcntl
import hashlib
import os
import subprocess
import sys

from tests.support.tools import CACHE, require_program

PYTHON_0_3 = ("a2a-sdk[grpc,signing]==0.3.26",)
UV = "uv==0.14.1"
JS_1 = ("@a2a-js/sdk@1.3.0",)


def install_python_environment(*requirements):
    """Return the interpreter of a virtual environment with `requirements` installed."""

    def install_packages(directory):
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "-q", "--no-compile", *requirements], check=True)

    return _install_once("python", (requirements, sys.version), install_packages) / "bin/python"


def install_uv():
    return install_python_environment(UV).with_name("uv")


def install_locked_python_environment(lock_file, python_version):
    """Return the interpreter of a virtual environment of `python_version` with `lock_file` installed."""
    uv, python = install_uv(), _install_python(python_version)

    def install_packages(directory):
        subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", python, directory], check=True)
        subprocess.run([uv, "pip", "sync", "-q", "--python", directory, lock_file], check=True)

    return _install_once("python", (lock_file.read_text(), python), install_packages) / "bin/python"


def _install_python(version):
    """Return an interpreter of `version`: the current one, or else one from conda-forge."""
    if sys.version.startswith(f"{version}."):
        return os.path.realpath(sys.executable)

    def run_micromamba(directory):
        create = [require_program("micromamba"), "create", "-q", "-y", "--prefix", directory / "prefix"]
        subprocess.run([*create, "--channel", "conda-forge", f"python={version}"], check=True)

    return str(_install_once("conda", version, run_micromamba) / "prefix/bin/python")


def download_wheels(requirements, constraints):
    """Return a directory from which pip can install `requirements` with no index."""

    def run_pip_wheel(directory):
        pip = [sys.executable, "-m", "pip", "wheel", "-q", "--wheel-dir", directory]
        subprocess.run([*pip, "--constraint", constraints, *requirements], check=True)

    return _install_once("wheels", (requirements, constraints.read_text(), sys.version), run_pip_wheel)


def install_node_packages(*packages):
    """Return a directory in which `node --input-type=module -e SCRIPT` can import `packages`."""
    npm = require_program("npm")

    def install_packages(directory):
        subprocess.run(
            [npm, "install", "--silent", "--ignore-scripts", "--prefix", directory, *packages], check=True
        )

    return _install_once("node", packages, install_packages)


def install_locked_node_project(project):
    """Return a directory with the packages in the lock file of `project` installed."""
    npm = require_program("npm")
    files = {name: (project / name).read_text() for name in ("package.json", "package-lock.json")}

    def install_packages(directory):
        for name, text in files.items():
            (directory / name).write_text(text)
        subprocess.run([npm, "ci", "--silent", "--ignore-scripts"], cwd=directory, check=True)

    return _install_once("node", files, install_packages)


def build_go_program(project):
    """Return the binary of the Go module `project`. It is built once, since another worker may run it."""
    go = require_program("go")
    sources = {path.name: path.read_text() for path in sorted(project.iterdir())}

    def run_go_build(directory):
        subprocess.run([go, "build", "-o", directory / project.name, "."], cwd=project, check=True)

    return _install_once("go", sources, run_go_build) / project.name


def _install_once(kind, cache_key, install):
    directory = CACHE / f"{kind}-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "installed").exists():
            install(directory)
            (directory / "installed").touch()
    return directory

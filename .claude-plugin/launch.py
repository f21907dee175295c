"""Prepares the plugin's Python environment, and prints the command that runs the plugin in it, as JSON.

Any Python 3 may run this, so it uses only the standard library and syntax that old versions can parse.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "etc" / "constraints.txt"
MIN_PYTHON_VERSION = (3, 15)
VERSIONED_PYTHONS = [f"python3.{minor}" for minor in range(15, 25)]
MAX_OUTPUT_LENGTH = 1500
UNUSED_ENVIRONMENT_TTL = 30 * 24 * 3600
# Imports from the plugin directory. -I excludes the project's modules and PYTHONPATH from sys.path.
ENTRY_SCRIPT = (
    "import sys; sys.path.insert(0, sys.argv[1]); from bridge.cli.claude_plugin import main; main()"
)


def main():
    if os.name == "nt":
        sys.exit("The a2a plugin does not run on Windows itself. Use Claude Code under WSL.")
    python = os.environ.get("A2A_PLUGIN_PYTHON")
    if python and not shutil.which(python):
        sys.exit(f"A2A_PLUGIN_PYTHON is {python}, which cannot be run. Correct it or unset it.")
    if not python and sys.version_info < MIN_PYTHON_VERSION:
        sys.exit(subprocess.call([find_newer_python(), "-I", __file__]))
    print(json.dumps([python or str(prepare_environment()), "-I", "-c", ENTRY_SCRIPT, str(ROOT)]))


def find_newer_python():
    for name in VERSIONED_PYTHONS:
        if shutil.which(name):
            return name
    current_version = sys.version.split()[0]
    sys.exit(
        f"The a2a plugin needs Python 3.15 or newer on PATH, and found only {current_version}. "
        "Install a newer one."
    )


def prepare_environment():
    """Return the venv's interpreter. Its path has a content hash, so updates do not affect open sessions."""
    import tomllib

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    identity = repr([requirements, CONSTRAINTS.read_bytes(), sys.version, sys.base_prefix])
    data_directory = Path(os.environ["CLAUDE_PLUGIN_DATA"])
    directory = data_directory / f"env-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    if directory.exists() and not get_interpreter_path(directory).exists():
        shutil.rmtree(directory)
    if not directory.exists():
        # Build, then rename atomically: a partial install is never used, and concurrent sessions are safe.
        with tempfile.TemporaryDirectory(prefix="installing-", dir=data_directory) as temp_directory:
            staging_directory = Path(temp_directory, "env")
            install_requirements(staging_directory, requirements)
            try:
                staging_directory.rename(directory)
            except OSError:
                if not directory.exists():
                    raise
    directory.touch()
    for candidate in [*data_directory.glob("env-*"), *data_directory.glob("installing-*")]:
        if candidate.stat().st_mtime < time.time() - UNUSED_ENVIRONMENT_TTL:
            shutil.rmtree(candidate, ignore_errors=True)
    return get_interpreter_path(directory)


def install_requirements(directory, requirements):
    run_command(
        [sys.executable, "-I", "-m", "venv", directory],
        "needs Python's venv and ensurepip modules (on Debian and Ubuntu: apt install python3-venv)",
    )
    pip = [
        get_interpreter_path(directory),
        "-I",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-input",
        "--no-compile",
    ]
    run_command(
        [*pip, "--disable-pip-version-check", "--constraint", CONSTRAINTS, *requirements],
        "could not install its Python packages. Check that pip can reach a package index, then try again",
    )


def get_interpreter_path(directory):
    return directory / "bin" / "python"


def run_command(command, error_text):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"The a2a plugin {error_text}.\n{(result.stdout + result.stderr)[-MAX_OUTPUT_LENGTH:]}")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"The a2a plugin could not prepare its Python environment: {error}")

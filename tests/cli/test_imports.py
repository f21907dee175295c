"""Imports dominate a command's start-up, so each command loads only what it needs."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("module", "unneeded_modules"),
    [
        ("bridge.cli.admin.commands", {"asyncio", "twisted"}),
        ("bridge.app.hub_application", {"bridge.admin.model", "bridge.backends.local", "jinja2", "treq"}),
    ],
)
def test_a_command_imports_no_unneeded_module(module, unneeded_modules):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert unneeded_modules.intersection(loaded_modules) == set()

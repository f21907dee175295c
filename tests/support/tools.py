"""External programs that some tests require."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"


def require_program(program, path=None):
    """Return the path of `program`. If it is missing, skip the test, or fail it in CI."""
    program_path = shutil.which(program, path=path)
    if program_path is None:
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test(f"{program} is not installed")
    return program_path

"""Starting with no space for the database. A file size limit makes writes fail as a full disk does."""

import os
import shutil
import subprocess

import pytest

from bridge.store.engine import StoreError
from bridge.store.inspection import check_writable
from tests.support.bridge import COMMAND, get_answer_text

pytestmark = pytest.mark.slow


BLOCK_BYTES = 512


def start_with_file_size_limit(bridge, max_file_bytes):
    """Return the exit status and the output. Terminate the bridge if it starts serving."""
    limit = f'ulimit -f {max_file_bytes // BLOCK_BYTES} && exec "$@"'
    command = ["sh", "-c", limit, "sh", COMMAND, "--config", bridge.config_path]
    env = {"PATH": os.environ["PATH"], "HOME": str(bridge.directory), "PYTHONDONTWRITEBYTECODE": "1"}
    output = ""
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=bridge.directory, env=env
    ) as process:
        for line in process.stderr:
            output += line
            if "Serving A2A" in line:
                process.terminate()
    return process.returncode, output


def test_write_failure_at_any_startup_step_prints_one_error_line(new_hub, new_bridge, tmp_path):
    bridge = new_bridge(new_hub())
    task = bridge.send_message("hi")
    bridge.kill()  # leaves the write-ahead log, so each start appends to it
    files = {name: (tmp_path / name).read_bytes() for name in ("state.db", "state.db-wal")}
    log_bytes, failure_count = len(files["state.db-wal"]), 0
    for _ in range(10):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        status, output = start_with_file_size_limit(bridge, log_bytes + failure_count * 8192)
        assert "traceback" not in output.lower(), output
        if "Serving A2A" in output:
            break
        assert status == 1 and output.splitlines()[-1].startswith("Error: state.database: disk"), output
        failure_count += 1
    assert failure_count
    assert get_answer_text(bridge.start().get_task(task["id"])) == "echo: hi"


def test_check_reports_a_full_disk(tmp_path, monkeypatch):
    check_writable(tmp_path / "state.db")
    usage = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    with pytest.raises(StoreError, match=r"is full \(4096 bytes are free\)"):
        check_writable(tmp_path / "state.db")

"""A child process, with its CPU time, memory and file descriptors."""

import asyncio
import ctypes
import os
import re
import subprocess
import time
from pathlib import Path

from tests.support.tools import ROOT

START_TIMEOUT = 60
LOG_TAIL_BYTES = 2000

_libc = ctypes.CDLL(None)


def build_environment(directory, **variables):
    """Return environment variables that include none of the user's settings or credentials."""
    return {"PATH": os.environ["PATH"], "HOME": str(directory), "PYTHONPATH": str(ROOT), **variables}


class Process:
    """Its output goes to a file, as a service's would."""

    def __init__(self, command, directory, **variables):
        self._log = directory / "output.log"
        self.started_at = time.monotonic()
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                command, cwd=directory, env=build_environment(directory, **variables), stdout=log, stderr=log
            )
        self._proc = Path(f"/proc/{self._child.pid}")

    def stop(self):
        self._child.kill()
        self._child.wait()

    def terminate(self):
        self._child.terminate()
        self._child.wait(START_TIMEOUT)

    async def wait_until(self, is_ready):
        while not is_ready():
            if self._child.poll() is not None or time.monotonic() > self.started_at + START_TIMEOUT:
                raise RuntimeError(f"{self._child.args} did not start:\n{self.read_log()[-LOG_TAIL_BYTES:]}")
            await asyncio.sleep(0.005)

    def read_log(self):
        return self._log.read_text()

    def get_cpu_seconds(self):
        """User and system time, of all its threads. The counts in /proc are too coarse for short trials."""
        clock = ctypes.c_int()
        if error := _libc.clock_getcpuclockid(self._child.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    def get_memory(self):
        return self._read_status_bytes("VmRSS")

    def get_peak_memory(self):
        return self._read_status_bytes("VmHWM")

    def count_descriptors(self):
        return len(os.listdir(self._proc / "fd"))

    def _read_status_bytes(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", (self._proc / "status").read_text())[1]) * 1024

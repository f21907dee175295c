"""Steps the wall clock of the code under test. The machine's clock is never changed."""

import time

from bridge.scheduling.clock import get_wall_time

HOUR = 3600
DAY = 24 * HOUR
YEAR = 365 * DAY

_SITE_CUSTOMIZE = """
import os, time

def get_stepped_time(get_real_time=time.time):
    return get_real_time() + float(os.readlink({path!r}))

time.time = get_stepped_time
"""


def step_wall_clock(clock, seconds):
    """Add `seconds` to the wall time of the fake `clock`, and leave its monotonic time unchanged."""
    offset = get_wall_time(clock) - clock.seconds() + seconds
    clock.get_wall_time = lambda: clock.seconds() + offset


class ProcessWallClock:
    """Replaces `time.time` in each process that is started with `env`."""

    def __init__(self, directory):
        directory.mkdir()
        # A symbolic link's target can be replaced atomically, and read with one system call.
        self._link = directory / "offset"
        self._offset = 0
        self.step(0)
        (directory / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(path=str(self._link)))
        self.env = {"PYTHONPATH": str(directory)}

    def seconds(self):
        return time.time() + self._offset

    def step(self, seconds):
        self._offset += seconds
        new_link = self._link.with_suffix(".new")
        new_link.symlink_to(str(self._offset))
        new_link.replace(self._link)

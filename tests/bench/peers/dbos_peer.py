"""Runs one-step DBOS workflows in-process, and prints how many finish each second at the best thread count.

Arguments: the database URL, the highest thread count, and the seconds to measure.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

# Threads compete for the GIL, so fewer than the bridge's callers can be faster.
THREAD_COUNTS = (16, 32)


@DBOS.step()
def echo_text(text):
    return f"echo: {text}"


@DBOS.workflow()
def run_workflow(text):
    return echo_text(text)


def measure_rate(caller_count, seconds):
    started_at = time.monotonic()

    def count_workflows(caller_index):
        count = 0
        while time.monotonic() < started_at + seconds:
            text = f"{caller_index} {count}"
            assert run_workflow(text) == f"echo: {text}"
            count += 1
        return count

    with ThreadPoolExecutor(caller_count) as executor:
        return sum(executor.map(count_workflows, range(caller_count))) / (time.monotonic() - started_at)


if __name__ == "__main__":
    url, caller_count, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    # PostgreSQL allows 100 connections by default. Without `conductor_key`, DBOS contacts only its database.
    config = {"system_database_url": url, "sys_db_pool_size": 64, "enable_otlp": False, "log_level": "ERROR"}
    # The default pings a connection before each use, which costs a round trip and CPU.
    DBOS(config={"name": "bench", "db_engine_kwargs": {"pool_pre_ping": False}, **config})
    DBOS.launch()
    measure_rate(caller_count, seconds / 2)
    print(max(measure_rate(count, seconds) for count in (*THREAD_COUNTS, caller_count)))
    DBOS.destroy()

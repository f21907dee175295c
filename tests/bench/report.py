"""A run's record as text."""

import os
import platform
import sqlite3
import statistics
import time

from bridge import __version__
from tests.bench.environment import BRIDGE, PEER_SYNCHRONOUS
from tests.bench.peers.install import PEERS

METHOD = (
    "Figures are against a simulated Hub on loopback, not a real one. The load and the Hub share the cores "
    "with the server, so CPU is the server's own, over all its threads. Ours syncs every commit to disk; the "
    f"peers run SQLite with synchronous={PEER_SYNCHRONOUS}. Shown: the median of the rounds (least to most)."
)
RESULT_LABELS = {True: "met", False: "MISSED", None: "not run"}


def describe_environment(peers):
    """Return the date, machine and versions. Installs each of `peers` that is missing."""
    bridge_versions = f"{__version__}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    return {
        "date": time.strftime("%Y-%m-%d"),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        BRIDGE: bridge_versions,
        **{name: PEERS[name]().versions for name in peers},
        "load average at the start": f"{os.getloadavg()[0]:.1f}",
    }


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_cell(values):
    if not values:
        return "-"
    spread = f" ({format_number(min(values))} to {format_number(max(values))})" if len(values) > 1 else ""
    return format_number(statistics.median(values)) + spread


def _format_table(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]


def _format_targets(targets):
    return _format_table(
        [
            (
                RESULT_LABELS[each["met"]],
                each["text"],
                "" if each["met"] is None else format_number(each["figure"]),
                each["bound"],
            )
            for each in targets
        ]
    )


def format_row(row):
    figures = row["figures"]
    measures = dict.fromkeys(measure for each in figures.values() for measure in each)
    table = [
        ("", *figures),
        *((name, *(_format_cell(each.get(name)) for each in figures.values())) for name in measures),
    ]
    failures = [f"  FAILED {failure}" for failure in row["failures"]]
    heading = f"\n{row['title']} [{row['name']}, {row['seconds']} s]"
    return "\n".join([heading, *_format_table(table), *_format_targets(row["targets"]), *failures])


def format_summary(rows):
    results = [target["met"] for row in rows for target in row["targets"] if target["met"] is not None]
    missed = [
        f"  MISSED {row['name']}: {target['text']}"
        for row in rows
        for target in row["targets"]
        if target["met"] is False
    ]
    failed = sum(len(row["failures"]) for row in rows)
    return "\n".join([f"\n{sum(results)} of {len(results)} targets met; {failed} trials failed", *missed])

"""Reads from a small store and from a large one. Every task has the same owner and agent."""

import os
import random
import shutil
import sqlite3
import statistics
from contextlib import closing

from tests.bench.calls import COMPLETED, get_answer
from tests.bench.load import US, repeat_calls_after_warm_up
from tests.bench.row import Row, Target
from tests.bench.wire import expect

ORIGINALS = 1000
CONTEXTS = 50
COPIES = {"1,000 stored": 1, "1,000,000 stored": 1000}
GET = "get, median (us)"
PAGE = f"page of a context's {ORIGINALS // CONTEXTS} tasks, median (us)"
# A copy's ids differ from the original's in this many last characters.
SUFFIX = 4
CACHING_READ_BYTES = 1 << 22


def _make_context_id(number):
    return f"context-{number % CONTEXTS:02}-{'x' * SUFFIX}"


def _make_suffix(copy):
    """The letter z is not a hex digit, so no original id has this suffix."""
    return f"z{copy:0{SUFFIX - 1}}"


def _make_copy_id(original_id, copy):
    return original_id[:-SUFFIX] + _make_suffix(copy) if copy else original_id


def _copy_rows(path, copies):
    """A million real sends would take too long, so the rows of real ones are copied under new ids."""
    new_id = f"substr(t.id, 1, length(t.id) - {SUFFIX}) || suffix"
    new_context = f"substr(t.context_id, 1, length(t.context_id) - {SUFFIX}) || suffix"
    new_body = f"replace(replace(CAST(body AS TEXT), t.id, {new_id}), t.context_id, {new_context})"
    with closing(sqlite3.connect(path)) as db, db:

        def list_columns(table, alias, **changed):
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            return ", ".join(changed.get(name, f"{alias}.{name}") for name in names)

        events = list_columns("bridge_events", "e", task_id=new_id, body=f"CAST({new_body} AS BLOB)")
        tasks = list_columns("bridge_tasks", "t", id=new_id, context_id=new_context)
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000")
        db.execute("CREATE TEMP TABLE copies (suffix TEXT)")
        db.executemany("INSERT INTO copies VALUES (?)", [(_make_suffix(copy),) for copy in range(1, copies)])
        each = "FROM bridge_tasks t CROSS JOIN copies"
        db.execute(
            f"INSERT INTO bridge_events SELECT {events} {each} JOIN bridge_events e ON e.task_id = t.id"
        )
        db.execute(f"INSERT INTO bridge_tasks SELECT {tasks} {each}")


async def fill_stores(environment):
    server = await environment.start_bridge()
    caller = server.create_caller("scripted")
    ids = [
        (await caller.send_message("x" * n, contextId=_make_context_id(n)))["id"]
        for n in range(1, ORIGINALS + 1)
    ]
    server.stop()
    directories = {}
    for name, copies in COPIES.items():
        directories[name] = shutil.copytree(
            server.directory, environment.create_directory(), dirs_exist_ok=True
        )
        _copy_rows(directories[name] / "state.db", copies)
    return ids, directories


async def measure_reads(environment, implementation, seconds, prepared):
    ids, directories = prepared
    database = directories[implementation] / "state.db"
    server = await environment.start_bridge(state={"database": str(database)})
    caller, copies, pick = server.create_caller("scripted"), COPIES[implementation], random.Random().randrange
    total = (await caller.call_method("ListTasks", {"pageSize": 1}))["totalSize"]
    expect(total == ORIGINALS * copies, f"{total} tasks are stored")

    async def get_task():
        number = pick(ORIGINALS)
        task_id = _make_copy_id(ids[number], pick(copies))
        task = await caller.call_method("GetTask", {"id": task_id})
        expect(task["id"] == task_id and get_answer(task) == f"length {number + 1}", task)

    async def list_page():
        context_id = _make_copy_id(_make_context_id(pick(CONTEXTS)), pick(copies))
        tasks = (await caller.call_method("ListTasks", {"contextId": context_id}))["tasks"]
        found = [(task["contextId"], task["status"]["state"]) for task in tasks]
        expect(found == [(context_id, COMPLETED)] * (ORIGINALS // CONTEXTS), tasks)

    async def measure_median(call):
        return statistics.median((await repeat_calls_after_warm_up([call], seconds / 3)).latencies) * US

    figures = {}
    with database.open("rb") as file:
        os.fsync(file.fileno())
        for measure, call in ((GET, get_task), (PAGE, list_page)):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            figures[f"{measure}, from an emptied cache"] = await measure_median(call)
            file.seek(0)
            while file.read(CACHING_READ_BYTES):
                pass
            figures[measure] = await measure_median(call)
    return figures


def _make_growth_ratio(measure):
    small, large = COPIES
    return lambda medians: medians[large][measure] / medians[small][measure]


STORED = Row(
    "stored",
    "Reads of random tasks. The targets are for a file that is in the page cache",
    measure_reads,
    tuple(COPIES),
    (
        Target("Get, large store against small", _make_growth_ratio(GET), at_most=2),
        Target("Page, large store against small", _make_growth_ratio(PAGE), at_most=2),
    ),
    fill_stores,
)

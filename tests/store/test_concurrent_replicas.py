"""Three cores, each with its own writer thread, under seeded random load on one PostgreSQL database."""

import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import deferLater
from twisted.logger import LogLevel, capturedLogs

from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import TaskNotCancelable
from bridge.protocol.model import TaskState
from bridge.protocol.requests import TaskRequest
from bridge.store import slots
from bridge.store.rows import Pool
from tests.support.core import SNAPSHOT, ScriptedBackend, build_send_request, get_text, make_core
from tests.support.reactor import call_in_reactor, reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

REPLICA_COUNT = 3
CALLER_COUNT = 16
SENDS_PER_CALLER = 8
# The two pools share the member `c`. The agents `a` and `solo` are also called directly.
POOLS = {"demo/left": Pool(("demo/a", "demo/b", "demo/c")), "demo/right": Pool(("demo/c", "demo/d"), True)}
AGENTS = [AgentRef("demo", slug) for slug in ("left", "left", "right", "right", "a", "solo")]


class RecordingBackend(ScriptedBackend):
    """Shared by all replicas, so that it sees every turn of a slot."""

    def __init__(self, rng):
        super().__init__(self._run_script)
        self.rng = rng
        self.running_counts = Counter()
        self.max_running_count = 0
        self.prompt_counts = Counter()
        self.slots_by_context = defaultdict(set)

    def get_pool(self, snapshot, pool_key):
        return POOLS.get(pool_key)

    async def _run_script(self, turn):
        self.running_counts[turn.slot_key] += 1
        self.max_running_count = max(self.max_running_count, self.running_counts[turn.slot_key])
        try:
            if self.rng.random() < 0.05:
                await turn.move_to_another_slot()
            turn.checkpoint = "sending"
            await turn.flush()
            text = get_text(turn.message)
            self.prompt_counts[text] += 1
            self.slots_by_context[turn.caller.id, turn.agent, turn.context_id].add(turn.slot_key)
            turn.request_input("which?") if text.endswith("?") else turn.complete(text)
            if self.rng.random() < 0.3:
                await turn.flush()
        finally:
            self.running_counts[turn.slot_key] -= 1


async def run_caller(cores, rng, caller, agent, context_id, text):
    def send_message(text, **fields):
        request = build_send_request(text, message_id=text, context_id=context_id, **fields)
        return Deferred.fromCoroutine(
            rng.choice(cores).service.send_message(SNAPSHOT, caller, agent, request, "1.0")
        )

    action = rng.choice(["send", "send", "retry", "answer", "cancel"])
    if action == "cancel":
        task = await send_message(text, wait=False)
        with suppress(TaskNotCancelable):
            await rng.choice(cores).service.cancel_task(SNAPSHOT, caller, agent, TaskRequest(task.id))
        return
    if action == "answer":
        question = await send_message(f"{text}?")
        assert question.status.state is TaskState.INPUT_REQUIRED
        tasks = [await send_message(text, task_id=question.id)]
    else:
        tasks = await gatherResults([send_message(text) for _ in range(3 if action == "retry" else 1)])
    assert {(task.id, task.status.state, get_text(task)) for task in tasks} == {
        (tasks[0].id, TaskState.COMPLETED, text)
    }


@pytest.mark.parametrize("seed", range(2))
def test_replicas_keep_every_invariant_under_contention(postgres, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(slots, "SKIP_DURATION_MS", 50)
    rng, url = random.Random(seed), postgres.create_database()
    backend, cores, results = RecordingBackend(rng), [], []

    async def run_sends(index):
        caller, caller_rng = Caller(f"key:{index}", str(index)), random.Random(f"{seed} {index}")
        for number in range(SENDS_PER_CALLER):
            agent, context_id = caller_rng.choice(AGENTS), caller_rng.choice(["", "x", "y"])
            await run_caller(cores, caller_rng, caller, agent, context_id, f"{index}.{number}")
            await deferLater(reactor, caller_rng.random() / 200)

    def start_callers():
        callers = [Deferred.fromCoroutine(run_sends(index)) for index in range(CALLER_COUNT)]
        gatherResults(callers, consumeErrors=True).addBoth(results.append)

    def query_rows(sql):
        return call_in_reactor(cores[0].db.read, lambda txn: txn.fetch_all(sql))

    async def start_cores():
        starts = [make_core(backend, directory=tmp_path, database=url) for _ in range(REPLICA_COUNT)]
        cores.extend(await gatherResults([Deferred.fromCoroutine(start) for start in starts]))

    with capturedLogs() as logs:
        call_in_reactor(start_cores)
        try:
            call_in_reactor(start_callers)
            assert wait_until(lambda: results, 90) == [[None] * CALLER_COUNT]
            wait_until(
                lambda: not query_rows("SELECT 1 FROM bridge_lanes WHERE phase <> 'free' OR waiting <> 0")
            )
            assert query_rows("SELECT * FROM bridge_queue") == []
            event_count = "SELECT count(*) FROM bridge_events WHERE task_id = id"
            assert query_rows(f"SELECT id FROM bridge_tasks WHERE last_seq <> ({event_count})") == []
        finally:
            for core in cores:
                call_in_reactor(core.stop)
    assert backend.max_running_count == 1
    assert set(backend.prompt_counts.values()) == {1}
    assert {len(slot_keys) for slot_keys in backend.slots_by_context.values()} == {1}
    assert [line for line in logs if line["log_level"] >= LogLevel.warn] == []

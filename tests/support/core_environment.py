import pytest
from msgspec.structs import replace
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.task import Clock

from bridge.protocol.requests import TaskRequest
from tests.support.core import (
    AGENT,
    ALICE,
    SNAPSHOT,
    ScriptedBackend,
    build_send_request,
    get_result,
    make_core,
)

START_TIME = 1_800_000_000


class Replica:
    """One bridge's core. Its turns stay open until the test ends them."""

    def __init__(self, environment):
        self.environment = environment
        self.open_turns = {}
        self.backend = ScriptedBackend(self._wait_for_release)
        self.core = environment.get_result(
            make_core(
                self.backend,
                environment.snapshot,
                directory=environment.directory,
                clock=environment.clock,
                database=environment.database,
            )
        )
        self.service = self.core.service
        self.turns = self.backend.turns

    async def _wait_for_release(self, turn):
        self.open_turns[turn] = Deferred()
        try:
            await self.open_turns[turn]
        finally:
            del self.open_turns[turn]

    def release_turn(self, turn):
        self.open_turns[turn].callback(None)
        self.environment.clock.advance(0)

    def finish_turn(self, text="done"):
        self.turns[-1].complete(text)
        self.release_turn(self.turns[-1])

    def request_input(self, text="which?"):
        self.turns[-1].request_input(text)
        self.release_turn(self.turns[-1])

    def send_message(self, text="hello", caller=ALICE, agent=AGENT, **fields):
        return self.environment.get_result(
            self.service.send_message(
                self.core.config.current, caller, agent, build_send_request(text, wait=False, **fields), "1.0"
            )
        )

    def get_task(self, task, caller=ALICE, **fields):
        return self.environment.get_result(
            self.service.get_task(self.core.config.current, caller, AGENT, TaskRequest(task.id, **fields))
        )

    def get_state(self, task, caller=ALICE):
        return self.get_task(task, caller).status.state

    def cancel_task(self, task, caller=ALICE):
        return self.environment.get_result(
            self.service.cancel_task(self.core.config.current, caller, AGENT, TaskRequest(task.id))
        )

    def subscribe_to_task(self, task, after=None):
        return self.environment.get_result(
            self.service.subscribe_to_task(self.core.config.current, ALICE, AGENT, task.id, after)
        )

    def update_config(self, section, **values):
        snapshot = self.core.config.current
        self.environment.snapshot = replace(
            snapshot, **{section: replace(getattr(snapshot, section), **values)}
        )
        self.core.config.set_snapshot(self.environment.snapshot)

    def query_rows(self, query, *params):
        return self.environment.get_result(self.core.db.read(lambda txn: txn.fetch_all(query, *params)))

    def simulate_crash(self):
        self.core.simulate_crash()
        self.environment.replicas.remove(self)


class CoreEnvironment:
    def __init__(self, directory, database):
        self.directory, self.database, self.snapshot = directory, database, SNAPSHOT
        self.clock = Clock()
        self.clock.advance(START_TIME)
        self.replicas = []

    def start_replica(self):
        self.replicas.append(Replica(self))
        return self.replicas[-1]

    def get_result(self, awaitable):
        return get_result(self.clock, awaitable)

    def start_call(self, awaitable):
        """Start `awaitable`, and return a list that receives its result."""
        results = []
        maybeDeferred(lambda: awaitable).addBoth(results.append)
        self.clock.advance(0)
        return results

    def advance_clock(self, seconds):
        self.clock.pump([1] * seconds)

    def collect_entries(self, subscription):
        """Return a list that receives the entries of `subscription`, and None when it ends."""
        received = []

        async def read_all_entries():
            while entries := await subscription.read_entries():
                received.extend(entries)
            received.append(None)

        self.start_call(read_all_entries())
        return received


@pytest.fixture
def new_environment(tmp_path):
    environments = []

    def create_environment(database):
        environments.append(CoreEnvironment(tmp_path, database))
        return environments[-1]

    yield create_environment
    for environment in environments:
        for replica in list(environment.replicas):
            replica.simulate_crash()


@pytest.fixture
def environment(new_environment, database):
    return new_environment(database)


@pytest.fixture
def bridge(environment):
    return environment.start_replica()

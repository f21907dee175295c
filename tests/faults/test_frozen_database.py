"""PostgreSQL is stopped with SIGSTOP, so its connections stay open but receive no response."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.commands import ManualReplyScript, build_send_params, wait_for_answer
from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


QUERY_TIMEOUT = "2s"
# Far above `QUERY_TIMEOUT`, to allow for a busy machine.
CLIENT_TIMEOUT = 15


@contextmanager
def freeze_server(postgres):
    postmaster = psutil.Process(postgres.get_pid())
    postmaster.suspend()
    processes = [postmaster, *postmaster.children()]
    try:
        send_signal(processes, signal.SIGSTOP)
        yield
    finally:
        send_signal(processes, signal.SIGCONT)


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@pytest.fixture(params=["direct", "pgbouncer"])
def database_url(request, postgres, tmp_path):
    """A pooler accepts connections while the server is frozen, so `connect_timeout` does not apply."""
    if request.param == "direct":
        yield postgres.create_database()
        return
    with run_pgbouncer(postgres, "transaction", tmp_path) as get_pooled_url:
        yield get_pooled_url(postgres.create_database())


@pytest.fixture
def script():
    return ManualReplyScript()


@pytest.fixture
def hub(new_hub, script):
    return new_hub(script=script)


@pytest.fixture
def bridge(hub, new_bridge, database_url):
    bridge = new_bridge(hub, state={"database": database_url, "query_timeout": QUERY_TIMEOUT, "lease": "2s"})
    hub.dial_bridge(bridge)
    wait_until(lambda: bridge.http.get(f"{bridge.url}/readyz").is_success)
    return bridge


def test_requests_and_readiness_return_503_and_no_task_is_lost(bridge, hub, script, postgres):
    task = bridge.send_message("kept", wait=False)
    wait_until(lambda: script.turns)
    # More reads than there are reader threads, so that some time out in the queue.
    calls = [("SendMessage", build_send_params("rejected")), ("ListTasks", {})]
    calls += [("GetTask", {"id": task["id"]})] * 8
    with freeze_server(postgres), ThreadPoolExecutor(len(calls)) as pool:
        script.send_reply()
        responses = pool.map(lambda call: bridge.call_rpc(*call, timeout=CLIENT_TIMEOUT), calls)
        assert [response.status_code for response in responses] == [503] * len(calls)
        readiness = bridge.http.get(f"{bridge.url}/readyz")
        assert (readiness.status_code, readiness.json()["database"]) == (503, "not writable")
        assert bridge.http.get(f"{bridge.url}/healthz").is_success
    assert "timed out after 2 s (state.query_timeout)" in bridge.log
    wait_until(lambda: bridge.http.get(f"{bridge.url}/readyz").is_success)
    assert wait_for_answer(bridge, task["id"]) == "echo: kept"
    assert "rejected" not in json.dumps(bridge.call_rpc("ListTasks", {}).json())
    assert hub.agent.prompt_count == 1


def test_sigterm_ends_an_idle_process(bridge, postgres):
    with freeze_server(postgres):
        assert bridge.stop() == 0


@pytest.mark.parametrize("database_url", ["direct"], indirect=True)
def test_sigterm_ends_a_process_with_a_turn_that_is_then_resumed(bridge, hub, script, postgres):
    task = bridge.send_message("kept", wait=False)
    wait_until(lambda: script.turns)
    with freeze_server(postgres):
        script.send_reply()
        assert bridge.stop() == 0
    bridge.start()
    assert (wait_for_answer(bridge, task["id"]), hub.agent.prompt_count) == ("echo: kept", 1)


def test_start_up_fails_with_the_cause(hub, new_bridge, database_url, postgres):
    bridge = new_bridge(hub, start=False, state={"database": database_url, "query_timeout": QUERY_TIMEOUT})
    with freeze_server(postgres):
        bridge.spawn_process()
        assert bridge.process.wait(60) == 1
    assert re.search("state.database: .*(timed out|timeout expired)", bridge.log)

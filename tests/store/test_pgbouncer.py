"""The bridge and its commands behind a real PgBouncer."""

from contextlib import ExitStack, closing

import psycopg
import pytest

from bridge.store.opening import create_engine
from bridge.store.transaction import Transaction
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import WITH_PG_DUMP
from tests.support.fault_load import LoadGenerator, build_echo_script
from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


POOLED_SESSION_COUNT = 4


@pytest.fixture
def direct_url(postgres):
    return postgres.create_database()


@pytest.fixture
def pooled_url(request, postgres, direct_url, tmp_path):
    with run_pgbouncer(postgres, getattr(request, "param", "transaction"), tmp_path) as get_pooled_url:
        yield get_pooled_url(direct_url)


def query_each_session(url, sql):
    """Open transactions make the pooler use `POOLED_SESSION_COUNT` different server sessions."""
    with ExitStack() as stack:
        connections = [stack.enter_context(psycopg.connect(url)) for _ in range(POOLED_SESSION_COUNT)]
        return [connection.execute(sql).fetchall() for connection in connections]


def test_replicas_lose_no_answer_in_transaction_mode(new_hub, new_bridge, pooled_url):
    session_state = """SELECT name FROM pg_settings WHERE source = 'session'
        AND name <> 'application_name' UNION ALL SELECT name FROM pg_prepared_statements
        UNION ALL SELECT * FROM pg_listening_channels() AS channel WHERE channel = 'scion_a2a_bridge'"""
    state_before = query_each_session(pooled_url, session_state)
    hub = new_hub()
    agents = [hub.add_agent(f"agent-{index}", build_echo_script(index)) for index in range(4)]
    bridges = [new_bridge(hub, state={"database": pooled_url}, push=LOOPBACK_WEBHOOKS) for _ in range(2)]
    with LoadGenerator(agents, bridges) as load:
        load.wait_for_tasks(60)
        assert (load.verify_tasks(), load.rejections) == ([], {})
    # The second turn starts on the replica of the first, so its blocking send depends on polling.
    hub.add_agent("slow", answer_after_delay)
    bridges[0].send_message("first", "slow", wait=False)
    assert get_answer_text(bridges[1].send_message("second", "slow")) == "echo: second"
    assert query_each_session(pooled_url, session_state) == state_before


async def answer_after_delay(turn):
    await turn.sleep(0.3)
    turn.send_reply(f"echo: {turn.text}")


@pytest.mark.parametrize("pooled_url", ["session"], indirect=True)
def test_notifications_are_received_in_session_mode(pooled_url):
    received = []
    with (
        closing(create_engine(pooled_url)) as listener,
        closing(create_engine(pooled_url)) as sender,
        closing(sender.connect()) as connection,
    ):
        listener.subscribe_to_notifications(received.extend)
        txn = Transaction(connection, 0, "")
        wait_until(lambda: sender.notify(txn, [("topic", "text")]) or txn.flush() or received)
    assert received[0] == ("topic", "text")


def test_backup_needs_a_direct_url_in_transaction_mode(
    new_hub, new_bridge, run_command, pooled_url, direct_url, tmp_path
):
    bridge = new_bridge(new_hub(), state={"database": pooled_url})
    assert "pooler in transaction mode" in run_command("check", "--config", bridge.config_path)
    backup = ("backup", "--config", bridge.config_path, tmp_path / "backup")
    assert "--database" in run_command(*backup, status=1, env=WITH_PG_DUMP)
    assert "postgresql://" in run_command(*backup, "--database", "state.db", status=2, env=WITH_PG_DUMP)
    assert "state.dump" in run_command(*backup, "--database", direct_url, env=WITH_PG_DUMP)
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"


@pytest.mark.parametrize("pooled_url", ["statement"], indirect=True)
def test_check_and_start_up_fail_in_statement_mode(new_hub, new_bridge, run_command, pooled_url):
    bridge = new_bridge(new_hub(), start=False, state={"database": pooled_url})
    bridge.spawn_process()
    assert bridge.process.wait(60) == 1
    assert "statement pooling mode" in bridge.log
    assert "statement pooling mode" in run_command("check", "--config", bridge.config_path, status=1)

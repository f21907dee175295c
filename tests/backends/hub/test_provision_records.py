"""The records of provisioned agents, on each database engine."""

from bridge.backends.hub import provisions
from bridge.config.snapshot import Provisioning
from bridge.protocol.caller import AgentRef
from tests.support.core import AGENT, ALICE, BOB, ScriptedBackend, build_send_request, make_core
from tests.support.reactor import call_in_reactor

FIRST, SECOND = AgentRef("demo", "first"), AgentRef("demo", "second")
ONE_PER_CALLER, ONE_PER_PROJECT = Provisioning(agents_per_caller=1), Provisioning(agents_per_project=1)


def test_quotas_reservations_and_context_slots_are_stored(tmp_path, database):
    core = call_in_reactor(make_core, ScriptedBackend(), directory=tmp_path, database=database)

    def run_query(query, *args):
        return call_in_reactor(core.db.write, query, *args)

    try:
        assert run_query(provisions.claim_agent, FIRST, ALICE.id, ONE_PER_CALLER) == ""
        assert run_query(provisions.claim_agent, SECOND, ALICE.id, ONE_PER_CALLER) == "agents_per_caller"
        assert run_query(provisions.claim_agent, SECOND, BOB.id, ONE_PER_PROJECT) == "agents_per_project"
        assert run_query(provisions.reserve_agent, SECOND, 60) == "unknown"
        assert run_query(provisions.lock_idle_agent, 0) is None

        assert run_query(provisions.reserve_agent, FIRST, -60) == "reserved"
        assert run_query(provisions.list_unused_agents, "demo", ALICE.id, 5) == [FIRST]
        assert run_query(provisions.lock_idle_agent, 30)[0] == FIRST
        assert run_query(provisions.lock_idle_agent, 30) is None
        # A turn that starts during the lock waits, and its reservation keeps a deleted agent's record.
        assert run_query(provisions.reserve_agent, FIRST, 60) == "locked"
        run_query(provisions.unlock_agent, FIRST, True)
        assert run_query(provisions.reserve_agent, FIRST, 60) == "reserved"

        run_query(provisions.reserve_agent, FIRST, -60)
        assert run_query(provisions.list_suspendable_agents, "demo", None, 5) == [FIRST]
        assert [run_query(provisions.lock_unused_agent, FIRST, False) for _ in range(2)] == [True, False]
        run_query(provisions.unlock_agent, FIRST, False, True)
        assert run_query(provisions.find_suspended_owner, FIRST) == ALICE.id
        assert run_query(provisions.claim_agent, SECOND, ALICE.id, ONE_PER_CALLER) == ""
        assert run_query(provisions.lock_idle_agent, 30) is None
        assert run_query(provisions.lock_idle_agent, 30, 30)[0] == FIRST

        task = call_in_reactor(
            core.service.send_message, core.config.current, ALICE, AGENT, build_send_request("hi"), "1.0"
        )
        assert (
            run_query(provisions.find_context_slot, ALICE.id, AGENT, task.context_id) == f"scripted:{AGENT}"
        )
        assert run_query(provisions.find_context_slot, BOB.id, AGENT, task.context_id) == ""
    finally:
        call_in_reactor(core.stop)

"""Spreads each agent's pool over the hosts of all replicas, and runs each turn where its slot is.

A slot's key names its host. The core binds a context to a slot, but leases a turn to whichever replica
claimed it, so that replica transfers the lease. With SQLite there is one host, and a key names none.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import cycle

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.backends.local.agent_health import AgentHealth
from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import GetDailyCost, GetHostId, HostError
from bridge.backends.local.turn_waiter import TurnWaiter
from bridge.config.live import LiveConfig
from bridge.config.snapshot import LOCAL_PROJECT, LocalAgent
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import agent_hosts, dispatch, pools, replicas, rows
from bridge.store.agent_hosts import Host
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.rows import Pool
from bridge.store.slots import join_slot_key
from bridge.store.transaction import Transaction
from bridge.tasks.turn import StopReason, Turn

BACKEND_NAME = "local"
SYNC_INTERVAL = 1
HOST_POLL_INTERVAL = 0.5
# How long a sync keeps new contexts from the slots of a host that cannot run them.
SKIP_DURATION_MS = 3000
_ABSENT_OUTAGE = "the machine that has this context's workspace is not running"
MACHINE_GONE = "The machine that ran this task is gone. The prompt was not repeated"


class HostCluster:
    def __init__(
        self, clock: IReactorTime, config: LiveConfig, db: Database, host: HostClient, health: AgentHealth
    ) -> None:
        self._clock = clock
        self._config = config
        self._db = db
        self._host = host
        self._health = health
        self._process_counts = {agent.name: agent.max_processes for agent in config.current.local_agents}
        self._host_id = ""
        self._hosts = {"": Host(self._process_counts, 0, "")}
        # In store time: the last sync, and the start of the uninterrupted series that it belongs to.
        self._synced_at = self._syncing_since = 0
        self._sync_job = PeriodicJob(clock, SYNC_INTERVAL, self._sync_hosts, "register the agent host")
        self._reclaims = BackgroundJobs(clock)

    async def join_cluster(self) -> None:
        """Call before the first send, whose pool would otherwise omit the other hosts."""
        if self._db.shared:
            self._host_id = await self._host.send_request(GetHostId(), str)
            await self._sync_hosts()
            self._db.add_listener(agent_hosts.LEASE_TRANSFERRED, self._on_lease_transferred)
            self._sync_job.start()

    def stop(self) -> None:
        self._sync_job.stop()
        self._reclaims.cancel_jobs()

    def get_pool(self, name: str) -> Pool:
        return Pool(_list_slot_keys(name, self._hosts, self._hosts))

    def list_own_slot_keys(self) -> list[str]:
        """With the backend's prefix."""
        return [
            join_slot_key(BACKEND_NAME, key)
            for name in self._process_counts
            for key in _list_slot_keys(name, self._hosts, [self._host_id])
        ]

    async def route_turn(self, turn: Turn) -> bool:
        """Return whether this replica must run `turn`. Raises LeaseLost after a transfer, or TurnMoved."""
        host_id = _parse_host_id(turn.slot_key)
        if not self._db.shared or host_id in ("", self._host_id):
            return True
        waiter = TurnWaiter(turn, self._clock)
        # A canceled turn with a prompt waits too, because only its host can interrupt the agent.
        while turn.stop_reason is not StopReason.PREEMPTED and not (
            turn.is_final and turn.checkpoint is None
        ):
            with suppress(StoreUnavailable):
                host = (await self._db.read(agent_hosts.read_hosts)).get(host_id)
                if host is None and turn.checkpoint is not None:
                    await turn.withdraw_input_request()
                    turn.fail(MACHINE_GONE)
                    break
                if host is not None and host.replica:
                    await turn.flush()
                    await self._db.write(
                        agent_hosts.transfer_lease, turn.slot_key, turn.task_id, host.replica
                    )
                    await turn.flush()
                elif host is None or (turn.checkpoint is None and turn.context_bound_at is None):
                    await turn.move_to_another_slot(is_slot_gone=host is None)
                waiter.report_outage(_ABSENT_OUTAGE)
            await deferLater(self._clock, HOST_POLL_INTERVAL)
        return False

    async def read_remote_cost(self, agent: LocalAgent, caller_id: str) -> float:
        """Return what the caller has spent today on the other hosts. Raises StoreUnavailable."""
        if not (self._db.shared and agent.max_daily_cost_per_caller):
            return 0
        return await self._db.read(agent_hosts.read_remote_cost, agent.name, caller_id, self._host_id)

    async def publish_cost(self, agent: LocalAgent, caller_id: str) -> None:
        """Store the caller's total on this host. After a failure, the caller's next turn here stores it."""
        if self._db.shared and agent.max_daily_cost_per_caller:
            with suppress(HostError, StoreUnavailable):
                cost = await self._host.send_request(GetDailyCost(agent.name, caller_id), float)
                await self._db.write(agent_hosts.save_daily_cost, agent.name, caller_id, self._host_id, cost)

    def _on_lease_transferred(self, payload: str) -> None:
        replica, lease, slot_key = payload.split(" ", 2)
        if replica == self._db.replica and self._sync_job.is_running:
            self._reclaims.start_job(self._reclaim_turn(slot_key, lease), "accept a turn")

    async def _reclaim_turn(self, slot_key: str, lease: str) -> None:
        await self._db.write(replicas.reclaim_turns, {slot_key: lease})

    async def _sync_hosts(self) -> None:
        now, snapshot = int(self._db.clock.seconds() * 1000), self._config.current
        # After a start or a database outage, the other hosts have had no chance to report either.
        if now - self._synced_at > snapshot.state.lease * 1000 + SKIP_DURATION_MS:
            self._syncing_since = now
        cutoff = now - int(snapshot.agent_host.failover_timeout * 1000)
        failed_names = [name for name in self._process_counts if self._health.get_failure_reason(name)]
        gone_before = cutoff if self._syncing_since < cutoff else 0
        self._hosts = await self._db.write(self._write_membership, gone_before, failed_names)
        self._synced_at = now

    def _write_membership(
        self, txn: Transaction, gone_before: int, failed_names: list[str]
    ) -> dict[str, Host]:
        """Return the hosts. Those last seen before `gone_before` are removed."""
        pool_keys = {
            name: join_slot_key(BACKEND_NAME, f"{LOCAL_PROJECT}/{name}") for name in self._process_counts
        }
        for pool_key in pool_keys.values():
            rows.get_slot(txn, pool_key)  # the lock also serializes the replicas' syncs
        hosts = agent_hosts.read_hosts(txn) | {
            self._host_id: Host(self._process_counts, txn.now, txn.replica)
        }
        for host_id, host in list(hosts.items()):
            if not host.replica and host.seen_at < gone_before:
                agent_hosts.delete_host(txn, host_id)
                del hosts[host_id]
        absent_ids = [host_id for host_id, host in hosts.items() if not host.replica]
        for name, pool_key in pool_keys.items():
            slot_keys = tuple(join_slot_key(BACKEND_NAME, key) for key in _list_slot_keys(name, hosts, hosts))
            self._rebind_own_contexts(txn, pool_key, slot_keys)
            dispatch.update_pool(txn, pool_key, Pool(slot_keys), txn.now)
            for key in _list_slot_keys(name, hosts, absent_ids + [self._host_id] * (name in failed_names)):
                slot = rows.get_slot(txn, join_slot_key(BACKEND_NAME, key))
                slot.skipped_until = txn.now + SKIP_DURATION_MS
                rows.save_slot(txn, slot)
                # If all members are now skipped, each is eligible again.
                dispatch.request_pool_dispatch(txn, rows.get_slot(txn, pool_key))
        agent_hosts.save_host(txn, self._host_id, self._process_counts)
        return hosts

    def _rebind_own_contexts(self, txn: Transaction, pool_key: str, slot_keys: tuple[str, ...]) -> None:
        """Keep a context on this host if its slot is removed by a lower `max_processes`, or by `migrate`."""
        members = rows.get_slot(txn, pool_key).members
        own_keys = cycle(key for key in slot_keys if _parse_host_id(key) == self._host_id)
        for key in pools.decode_pool(members).slot_keys if members else ():
            if _parse_host_id(key) in ("", self._host_id) and key not in slot_keys:
                agent_hosts.rebind_contexts(txn, key, next(own_keys))


def _parse_host_id(slot_key: str) -> str:
    return "".join(slot_key.split("/")[2:-1])


def _list_slot_keys(name: str, hosts: Mapping[str, Host], host_ids: Iterable[str]) -> tuple[str, ...]:
    """The hosts alternate, so that the first contexts of an unused pool go to different machines."""
    slots = sorted(
        (index, host_id)
        for host_id in host_ids
        for index in range(hosts[host_id].process_counts.get(name, 0))
    )
    return tuple(
        "/".join(filter(None, (LOCAL_PROJECT, name, host_id, str(index)))) for index, host_id in slots
    )

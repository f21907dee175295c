"""Runs the turns that this replica has claimed, renews their leases, and resumes orphaned turns."""

from contextlib import suppress

from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

from bridge.config.live import LiveConfig
from bridge.protocol.errors import A2AError
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.scheduling.timer_queue import TimerQueue
from bridge.store import dispatch, replicas, slots
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.dispatch import Claim
from bridge.store.errors import StoreUnavailable
from bridge.store.rows import Phase
from bridge.store.transaction import Transaction
from bridge.tasks.authorization import RefreshCaller, TurnAuthorizer
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.claim_preparer import ClaimPreparer, restore_caller
from bridge.tasks.metrics import TaskMetrics
from bridge.tasks.outage_monitor import OutageMonitor
from bridge.tasks.pool_updater import PoolUpdater
from bridge.tasks.turn import AccessRevoked, LeaseLost, Turn, TurnMoved
from bridge.tasks.wait_texts import format_unsent_failure, format_waiting_status

log = make_logger()

RENEWALS_PER_LEASE = 5
# Minimum timeout of a resumed turn, so that it can fetch a reply that arrived during the downtime.
RESUME_GRACE_SECONDS = 60


class _TurnTimeout:
    """The timer callback that fails `turn` once it has run for `budget` seconds since `Turn.started_at`."""

    __slots__ = ("_budget", "_started_at", "_timeout", "_timers", "_turn")

    def __init__(self, turn: Turn, timeout: float, budget: float, timers: TimerQueue) -> None:
        self._turn = turn
        self._timeout = timeout
        self._budget = budget
        self._timers = timers
        self._started_at = turn.started_at

    def schedule_timer(self, min_due_at: float = 0) -> None:
        self._started_at = self._turn.started_at
        self._timers.call_at(max(self._started_at / 1000 + self._budget, min_due_at), self)

    def __call__(self) -> None:
        turn, timeout = self._turn, self._timeout
        if turn.started_at != self._started_at:
            self.schedule_timer()
            return
        reason = f"The agent did not answer within {timeout:g} s (timeouts.task)"
        if outage := turn.outage.get_active_outage():
            is_unsent = turn.checkpoint is None
            reason = (
                format_unsent_failure(outage.reason, timeout) if is_unsent else f"{reason}: {outage.reason}"
            )
        turn.time_out(reason)


class Scheduler:
    def __init__(
        self,
        db: Database,
        cipher: SecretCipher,
        backends: BackendRegistry,
        config: LiveConfig,
        clock: IReactorTime,
        metrics: TaskMetrics,
        refresh_caller: RefreshCaller | None,
    ) -> None:
        self._db = db
        self._cipher = cipher
        self._backends = backends
        self._config = config
        self._clock = clock
        self._metrics = metrics
        self._lease_ttl = config.current.state.lease
        self._timers = TimerQueue(db.clock)
        self.authorizer = TurnAuthorizer(db, backends, config, clock, refresh_caller)
        self._outages = OutageMonitor(db, config, clock)
        self.pools = PoolUpdater(db, backends, config, clock)
        self._preparer = ClaimPreparer(db, cipher, backends)
        self._turns: dict[str, Turn] = {}
        self._jobs = BackgroundJobs(clock)
        self._renewals = PeriodicJob(
            clock, self._lease_ttl / RENEWALS_PER_LEASE, self._renew_leases, "renew leases"
        )
        # Writes that can wait for a pool's lock, and so must not delay a renewal.
        self._recoveries = BackgroundJobs(clock)
        self._stall_checks = PeriodicJob(
            clock, self._lease_ttl / RENEWALS_PER_LEASE, self._abort_stalled_writes, "abort stalled writes"
        )
        self._consecutive_renewals = 0
        # In milliseconds of store time.
        self._renewed_at = 0
        self._is_stopping = False
        metrics.running_turns.set_function(lambda: len(self._turns))
        db.add_listener(dispatch.CLAIMED, self._on_turn_claimed)
        db.add_listener(slots.CANCELED, self._on_turn_canceled)
        db.add_listener(replicas.REPLICA_STOPPED, self._on_replica_stopped)

    async def start(self) -> None:
        if not self._db.shared:
            await self._db.write(replicas.delete_all_replicas)
        await self._renewals.run_once()
        self._renewals.start()
        self.authorizer.start()
        self._outages.start()
        self.pools.start()
        if self._db.shared:
            self._stall_checks.start()

    async def stop(self, timeout: float) -> None:
        """Preempt all running turns. Wait up to `timeout` seconds for in-flight sends to complete."""
        self._is_stopping = True
        self._preparer.stop()
        self.authorizer.stop()
        self._outages.stop()
        self.pools.stop()
        for turn in list(self._turns.values()):
            turn.preempt()
        await self._jobs.drain_jobs(timeout)
        self._timers.clear()
        self._renewals.stop()
        self._stall_checks.stop()
        self._recoveries.cancel_jobs()
        # In an outage the lease expires by itself, so only an unsent turn is worth the wait for a timeout.
        if not self._db.write_error or self._preparer.has_unstarted_claims:
            with suppress(StoreUnavailable):
                await self._db.write(self._deregister_replica)

    def _deregister_replica(self, txn: Transaction) -> None:
        self._preparer.clear_all_checkpoints(txn)
        replicas.deregister_replica(txn)

    def _on_turn_claimed(self, claim: Claim) -> None:
        lease = claim.slot.lease
        if self._is_stopping or lease is None:
            return  # another replica or the next process resumes the turn
        self._preparer.remove_claim(lease)
        self._jobs.start_job(self._run_turn(lease, claim), "run a turn")

    async def _run_turn(self, lease: str, claim: Claim) -> None:
        turn = self._turns[lease] = Turn(
            claim, self._db, self._clock, self.authorizer.require_access, self._outages.add_turn
        )
        if turn.outage.state is not None:
            self._outages.add_turn(turn)
        is_suspended = False
        timeout = self._config.current.timeouts.task
        budget = timeout - claim.turn_request.worked_ms / 1000
        turn_timeout = _TurnTimeout(turn, timeout, budget, self._timers)
        if timeout:
            turn_timeout.schedule_timer(
                self._db.clock.seconds() + min(timeout, RESUME_GRACE_SECONDS) if claim.is_resumed else 0
            )
        try:
            if turn.checkpoint is None and not turn.is_final:
                turn.require_access()
            if claim.slot.token is not None:
                turn.caller = restore_caller(self._cipher, claim)
            if claim.prepared is not None and self._is_claim_late(claim):
                await turn.flush()  # verifies the lease before the send
            await self._backends.run_turn(turn)
        except LeaseLost:
            pass
        except TurnMoved:
            turn.move()
        except AccessRevoked as error:
            is_suspended = True
            turn.suspend(format_waiting_status(str(error), timeout))
        except DecryptionError:
            turn.fail("The bridge has lost the key to this task's stored credential")
        except A2AError as error:
            turn.fail(error.message)
        except Exception:
            log.failure("A turn failed unexpectedly", task_id=turn.task_id)
            turn.fail("The bridge failed while running this task")
        self._timers.discard(turn_timeout)
        self._outages.remove_turn(turn)
        try:  # noqa: SIM105 (`suppress` costs three calls)
            await turn.close()
        except LeaseLost:
            pass
        del self._turns[lease]
        if is_suspended:
            self.authorizer.on_turn_suspended(claim.turn_request)

    def _is_claim_late(self, claim: Claim) -> bool:
        return self._db.clock.seconds() > claim.slot.started_at / 1000 + self._lease_ttl / RENEWALS_PER_LEASE

    def _on_turn_canceled(self, lease: str) -> None:
        if turn := self._turns.get(lease):
            turn.cancel()

    def _on_replica_stopped(self, _: str) -> None:
        if self._renewals.is_running and not self._is_stopping:
            self._renewals.run_once()

    async def _renew_leases(self) -> None:
        # After a database outage every lease is expired, so let the other replicas renew before evicting.
        evict = self._consecutive_renewals >= RENEWALS_PER_LEASE
        try:
            heartbeat, renewed_at, stale_leases = await self._db.write(self._write_renewal, evict)
            for lease in stale_leases:
                self._preparer.remove_claim(lease)
            self._consecutive_renewals = (
                1 if self._is_renewal_late(renewed_at) else self._consecutive_renewals + 1
            )
            self._renewed_at = renewed_at
            self._metrics.queued_tasks.set(heartbeat.queued_count)
            self._reconcile_leases(heartbeat.leases)
            if slot_keys := heartbeat.blocked_slot_keys:
                self._recoveries.start_job(self._recover_blocked_slots(slot_keys), "recover slots")
        except StoreUnavailable:
            self._consecutive_renewals = 0

    def _write_renewal(
        self, txn: Transaction, evict: bool
    ) -> tuple[replicas.HeartbeatResult, int, list[str]]:
        self._db.clock.sync_time(txn)
        evict = evict and not self._is_renewal_late(txn.now)
        heartbeat = replicas.write_heartbeat(
            txn, int(self._lease_ttl * 1000), self._get_reservation_timeout_ms(), evict
        )
        return heartbeat, txn.now, self._preparer.list_stale_leases(heartbeat.leases)

    def _get_reservation_timeout_ms(self) -> int:
        return int(self._config.current.timeouts.input_reservation_timeout * 1000)

    async def _recover_blocked_slots(self, slot_keys: list[str]) -> None:
        timeout_ms = self._get_reservation_timeout_ms()
        while slot_keys:
            slot_keys = await self._db.write(replicas.recover_blocked_slots, slot_keys[0], timeout_ms)

    async def _reclaim_turns(self, leases: dict[str, str]) -> None:
        while leases:
            leases = await self._db.write(replicas.reclaim_turns, leases, self._preparer.clear_checkpoint)

    async def _abort_stalled_writes(self) -> None:
        """A write that lasts a whole lease has delayed its replica's renewals for that long too."""
        if count := await self._db.read(self._db.engine.terminate_stalled_writers, self._lease_ttl):
            log.warn("Aborted {count} write transactions of replicas that stopped responding", count=count)

    def _is_renewal_late(self, now_ms: int) -> bool:
        """A database stall of this length fails no query, but can exceed the lease TTL of a live replica."""
        return (
            now_ms - self._renewed_at > self._lease_ttl * 1000 * (RENEWALS_PER_LEASE - 2) / RENEWALS_PER_LEASE
        )

    def _reconcile_leases(self, leases: dict[str, tuple[str, str]]) -> None:
        """Reconcile the running turns with `leases`, in case a notification or commit result was lost."""
        for lease, turn in list(self._turns.items()):
            if lease not in leases:
                turn.on_lease_lost()
            elif leases[lease][1] == Phase.CANCELED:
                turn.cancel()
        if not self._is_stopping and (unknown_leases := leases.keys() - self._turns.keys()):
            leases_by_slot = {leases[lease][0]: lease for lease in unknown_leases}
            self._recoveries.start_job(self._reclaim_turns(leases_by_slot), "reclaim turns")

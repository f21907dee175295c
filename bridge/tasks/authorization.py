"""Checks a stored caller against the current configuration, and resumes or fails suspended turns."""

from collections.abc import Callable

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import suspended_turns
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.turn import AccessRevoked
from bridge.tasks.wait_texts import format_unsent_failure

# Returns the caller with its rights under the snapshot. Raises an `A2AError` whose message is a clause, such
# as "the API key was removed", if the snapshot does not accept the caller's credential.
RefreshCaller = Callable[[Snapshot, Caller], Caller]

EXPIRY_INTERVAL = 5
MAX_CACHED_GRANTS = 1024


class TurnAuthorizer:
    def __init__(
        self,
        db: Database,
        backends: BackendRegistry,
        config: LiveConfig,
        clock: IReactorTime,
        refresh_caller: RefreshCaller | None,
    ) -> None:
        self._db = db
        self._backends = backends
        self._config = config
        self._refresh_caller = refresh_caller
        # The callers and agents that `require_access` has accepted under `_grants_snapshot`.
        self._grants: set[tuple[Caller, AgentRef]] = set()
        self._grants_snapshot = config.current
        self._is_scan_due = False
        self._is_updating = False
        self._job = PeriodicJob(clock, EXPIRY_INTERVAL, self._update_turns, "update the suspended turns")

    def start(self) -> None:
        self._job.start()
        self._config.add_listener(lambda _: self._request_scan())
        self._request_scan()

    def stop(self) -> None:
        self._job.stop()

    def authorize_caller(self, caller: Caller, agent: AgentRef) -> Caller:
        """Return `caller` with its current rights. Raises `AccessRevoked` if they exclude `agent`."""
        snapshot = self._config.current
        if not self._backends.is_exposed(snapshot, agent):
            raise AccessRevoked(f"the agent {agent} is no longer exposed")
        if self._refresh_caller is not None:
            try:
                caller = self._refresh_caller(snapshot, caller)
            except A2AError as error:
                raise AccessRevoked(error.message) from None
        if not caller.can_use_agent(agent):
            raise AccessRevoked(f"the caller may no longer use the agent {agent}")
        return caller

    def require_access(self, caller: Caller, agent: AgentRef) -> None:
        """Raise `AccessRevoked` unless a turn of the stored `caller`, which has no token, can be sent."""
        if self._config.current is not self._grants_snapshot or len(self._grants) > MAX_CACHED_GRANTS:
            self._grants, self._grants_snapshot = set(), self._config.current
        if (caller, agent) not in self._grants:
            # A changed identity also suspends the turn, which resumes immediately with the new one.
            if not self.authorize_caller(caller, agent).has_same_backend_user(caller):
                raise AccessRevoked("the user that the caller acts as has changed")
            self._grants.add((caller, agent))

    def on_turn_suspended(self, turn_request: TurnRequest) -> None:
        """Resume the turn if access was restored while its suspension was being committed."""
        if isinstance(self._authorize_request(turn_request), TurnRequest):
            self._request_scan()

    def _request_scan(self) -> None:
        self._is_scan_due = True
        if self._job.is_running:
            self._job.run_once()

    def _authorize_request(self, turn_request: TurnRequest) -> TurnRequest | AccessRevoked:
        try:
            return replace(
                turn_request, caller=self.authorize_caller(turn_request.caller, turn_request.agent)
            )
        except AccessRevoked as error:
            return error

    async def _update_turns(self) -> None:
        if self._is_updating:
            return
        self._is_updating = True
        try:
            await self._resume_authorized_turns()
            await self._expire_turns()
            await self._resume_authorized_turns()
        finally:
            self._is_updating = False

    async def _resume_authorized_turns(self) -> None:
        while self._is_scan_due:
            self._is_scan_due = False
            last_request = None
            try:
                while turn_requests := await self._db.read(suspended_turns.list_turns, last_request):
                    last_request = turn_requests[-1]
                    results = map(self._authorize_request, turn_requests)
                    if authorized := [result for result in results if isinstance(result, TurnRequest)]:
                        await self._db.write(_apply_results, authorized, [])
            except StoreUnavailable:
                self._is_scan_due = True
                raise

    async def _expire_turns(self) -> None:
        timeout = self._config.current.timeouts.task
        timeout_ms = int(timeout * 1000)
        while timeout and (
            turn_requests := await self._db.read(suspended_turns.list_expired_turns, timeout_ms)
        ):
            authorized, failures = [], []
            for turn_request in turn_requests:
                # Another replica may have suspended the turn under an outdated configuration.
                if isinstance(result := self._authorize_request(turn_request), TurnRequest):
                    authorized.append(result)
                else:
                    failures.append((turn_request, format_unsent_failure(str(result), timeout)))
            await self._db.write(_apply_results, authorized, failures)


def _apply_results(
    txn: Transaction, authorized: list[TurnRequest], failures: list[tuple[TurnRequest, str]]
) -> None:
    for turn_request in authorized:
        suspended_turns.resume_turn(txn, turn_request)
    for turn_request, reason in failures:
        suspended_turns.fail_turn(txn, turn_request, reason)

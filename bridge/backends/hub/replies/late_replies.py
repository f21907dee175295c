"""Stores tagged replies that arrive after their turn has ended, and resumes polling after a restart."""

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from txaio.tx import make_logger

from bridge.backends.hub.errors import HubError
from bridge.backends.hub.replies.state import BACKEND_NAME, LATE_REPLY_TIMEOUT, HubSlotState
from bridge.backends.hub.replies.subscriptions import MAINTENANCE_INTERVAL, SubscriptionRegistry
from bridge.backends.hub.users import Users
from bridge.protocol.caller import Caller
from bridge.protocol.errors import A2AError
from bridge.protocol.model import Artifact
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.store import slots
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.tasks import add_late_output

log = make_logger()

MAX_STORE_ATTEMPTS = 20


class LateReplyStore:
    def __init__(self, db: Database, clock: IReactorTime, users: Users, jobs: BackgroundJobs) -> None:
        self._jobs = jobs
        self._db = db
        self._clock = clock
        self._users = users
        self._is_restored = False

    def store_reply(self, task_id: str, artifact: Artifact) -> None:
        self._jobs.start_job(self._write_with_retries(task_id, artifact), "store a late reply")

    async def restore_pending_replies(self, subscriptions: SubscriptionRegistry) -> None:
        """Register the stored pending replies with `subscriptions`. A no-op after one complete run."""
        if self._is_restored:
            return
        is_restored = True
        for encoded_state in await self._db.read(
            slots.list_recent_slot_states, BACKEND_NAME, LATE_REPLY_TIMEOUT * 1000
        ):
            slot_state = msgspec.json.decode(encoded_state, type=HubSlotState)
            for entry in slot_state.pending_replies:
                if entry.uses_caller_token or entry.expires_at <= self._clock.seconds():
                    continue
                try:
                    identity = await self._users.get_caller_identity(Caller("", "", entry.hub_user))
                except (HubError, A2AError) as error:
                    is_restored = is_restored and not (isinstance(error, HubError) and error.is_transient)
                else:
                    subscriptions.get_subscription(identity, slot_state.agent_id).register_pending_reply(
                        entry
                    )
        self._is_restored = is_restored

    async def _write_with_retries(self, task_id: str, artifact: Artifact) -> None:
        for _ in range(MAX_STORE_ATTEMPTS):
            try:
                await add_late_output(self._db, task_id, artifact)
            except StoreUnavailable:
                await deferLater(self._clock, MAINTENANCE_INTERVAL)
            else:
                return
        log.error("A late answer could not be stored", task_id=task_id)

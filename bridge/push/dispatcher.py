"""Delivers the stored outbox: at least once, and in order for each webhook."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge
from txaio.tx import make_logger

from bridge.config.live import LiveConfig
from bridge.http.memory_budget import MemoryBudget, Reservation
from bridge.http.url_cache import clear_url_caches
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import InvalidParams
from bridge.protocol.keys import SigningKey
from bridge.protocol.model import PushConfig
from bridge.push import notification
from bridge.push.guard import Target, parse_webhook_url
from bridge.push.limiter import DeliveryLimiter
from bridge.push.sender import DeliveryFailure, WebhookSender
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.backoff import Backoff
from bridge.scheduling.clock import get_wall_time
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import events, outbox, webhook_failures
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.outbox import Delivery, WebhookKey
from bridge.store.transaction import Transaction
from bridge.store.webhooks import decrypt_caller_credential, decrypt_config

log = make_logger()

# The poll detects due retries, the claims of dead replicas and events whose notification was lost.
POLL_INTERVAL = 1
RETRY_BACKOFF = Backoff(2, 300)
# How long `stop` waits for POSTs in flight. An interrupted POST is sent again after the restart.
STOP_TIMEOUT = 2
# A body in flight has three copies: the original, the encoded request and the transport's buffer.
COPIES_PER_BODY = 3
_UNREADABLE_CONFIG_FAILURE = DeliveryFailure(
    "settings", "its stored settings cannot be read", retry=False, is_permanent=True
)


class WebhookDispatcher:
    """Start it after the task service and stop it before, since that heartbeat is the lease on its claims."""

    def __init__(
        self,
        db: Database,
        cipher: SecretCipher,
        config: LiveConfig,
        sender: WebhookSender,
        key: SigningKey | None,
        clock: Any,
        registry: CollectorRegistry,
        get_access_error: Callable[[Caller, AgentRef], str],
    ) -> None:
        self._get_access_error = get_access_error
        self._db = db
        self._cipher = cipher
        self._config = config
        self._sender = sender
        self._key = key
        self._clock = clock
        self._limiter = DeliveryLimiter(clock)
        self._body_budget = MemoryBudget(clock, lambda: config.current.limits.response_buffer_bytes)
        # The webhooks being processed, and whether each has been claimed again during processing.
        self._active_webhooks: dict[WebhookKey, bool] = {}
        self._jobs = BackgroundJobs(clock)
        self._claiming = self._claim_again = False
        # After an error, this replica may hold claims on rows that it is not processing.
        self._has_stale_claims = False
        self._poll_job = PeriodicJob(clock, POLL_INTERVAL, self._poll_outbox, "look for due webhooks")
        self._outcomes = Counter(
            "a2a_bridge_webhook_deliveries_total",
            "Events that were delivered to a webhook, or dropped after the last try",
            ["outcome"],
            registry=registry,
        )
        for outcome in ("delivered", "dropped"):
            self._outcomes.labels(outcome)
        self._failures = Counter(
            "a2a_bridge_webhook_failures_total", "Failed tries to deliver", ["reason"], registry=registry
        )
        self._backlog = Gauge(
            "a2a_bridge_webhook_backlog",
            "Webhooks with events to deliver, on all replicas",
            registry=registry,
        )
        db.add_listener(events.WEBHOOKS_DUE, lambda _: self._request_claim())

    def start(self) -> None:
        self._poll_job.start(now=True)

    async def stop(self) -> None:
        self._poll_job.stop()
        await self._jobs.drain_jobs(STOP_TIMEOUT)

    async def _poll_outbox(self) -> None:
        # At each poll, since another replica or retention can delete a webhook with no notification.
        clear_url_caches()
        if self._has_stale_claims:
            await self._db.write(outbox.release_leases)
            self._has_stale_claims = False
        backlog, due, orphaned = await self._db.read(outbox.count_deliveries)
        self._backlog.set(backlog)
        if orphaned:
            await self._db.write(outbox.release_orphaned_leases)
        if due or orphaned:
            self._request_claim()

    def _request_claim(self) -> None:
        self._claim_again = True
        if not self._claiming:
            self._jobs.start_job(self._claim_webhooks(), "claim due webhooks")

    async def _claim_webhooks(self) -> None:
        self._claiming = True
        try:
            while self._claim_again and self._poll_job.is_running:
                self._claim_again = False
                claimed = await self._db.write(outbox.claim_due_webhooks)
                self._claim_again |= len(claimed) == outbox.MAX_CLAIMS_PER_WRITE
                for key, encrypted_config in claimed:
                    is_new = key not in self._active_webhooks
                    self._active_webhooks[key] = True
                    if is_new:
                        self._jobs.start_job(
                            self._process_webhook(key, encrypted_config), "deliver a webhook"
                        )
        except Exception:
            self._has_stale_claims = True
            raise
        finally:
            self._claiming = False

    async def _process_webhook(self, key: WebhookKey, encrypted_config: bytes) -> None:
        try:
            _, target = self._decrypt_config(key, encrypted_config)
            while self._active_webhooks[key] and self._poll_job.is_running:
                self._active_webhooks[key] = False
                if await self._limiter.run_delivery(
                    target, lambda: self._deliver_next_event(key, target.host)
                ):
                    self._active_webhooks[key] = True
        except Exception:
            self._has_stale_claims = True
            raise
        finally:
            del self._active_webhooks[key]

    async def _deliver_next_event(self, key: WebhookKey, host: str) -> bool:
        """Attempt the next delivery, and return whether to continue with this webhook."""
        with closing(Reservation(self._body_budget, host)) as reservation:
            # Read after acquiring the limiter's semaphores: the webhook may be deleted during that wait.
            delivery, body = await self._db.read(_prepare_delivery, key)
            if not reservation.try_acquire(size := COPIES_PER_BODY * len(body)):
                del body
                await reservation.acquire(size)
                delivery, body = await self._db.read(_prepare_delivery, key)
            return await self._deliver_event(delivery, body, host)

    async def _deliver_event(self, delivery: Delivery | None, body: bytes, host: str) -> bool:
        if delivery is None or not self._poll_job.is_running:
            return False
        failure = await self._attempt_delivery(delivery, body) if body else None
        if failure and await self._schedule_retry(delivery, failure, host):
            return False
        return await self._db.write(outbox.advance_cursor, delivery)

    async def _attempt_delivery(self, delivery: Delivery, body: bytes) -> DeliveryFailure | None:
        config, target = self._decrypt_config(delivery.key, delivery.encrypted_config)
        if config and (denial := self._check_access(delivery)):
            return denial
        started_at = self._clock.seconds()
        failure = (
            await self._sender.post_event(target, self._build_headers(delivery, config, body), body)
            if config
            else _UNREADABLE_CONFIG_FAILURE
        )
        self._limiter.record_latency(target, self._clock.seconds() - started_at)
        if failure is None:
            self._outcomes.labels("delivered").inc()
        return failure

    def _check_access(self, delivery: Delivery) -> DeliveryFailure | None:
        """Revoked access counts as an outage, so the outcome is still delivered if access is restored."""
        credential = decrypt_caller_credential(self._cipher, delivery.key.task_id, delivery.encrypted_config)
        caller = Caller(delivery.owner, "", credential=credential)
        reason = self._get_access_error(caller, AgentRef.parse(delivery.agent))
        return DeliveryFailure("access", reason, retry=False, is_endpoint_down=True) if reason else None

    async def _schedule_retry(self, delivery: Delivery, failure: DeliveryFailure, host: str) -> bool:
        """Schedule the next attempt or the next round. Return False if the event is dropped instead."""
        snapshot = self._config.current
        self._failures.labels(failure.reason).inc()
        fields = {
            # A path or a query often holds a secret.
            "host": host,
            "problem": failure.detail,
            "task_id": delivery.key.task_id,
            "delivery_id": notification.compute_delivery_id(delivery),
            "attempt": delivery.attempts + 1,
        }
        delay = 0
        if failure.retry and delivery.attempts < snapshot.timeouts.push_retry_max:
            delay = int(
                max(
                    RETRY_BACKOFF.get_retry_delay(delivery.attempts),
                    min(failure.retry_after, RETRY_BACKOFF.maximum),
                )
            )
            await self._db.write(outbox.schedule_retry, delivery, delay * 1000)
        elif not failure.is_permanent:
            window_ms = int(snapshot.push.redelivery_window * 1000)
            delay_ms = await self._db.write(
                outbox.schedule_redelivery, delivery, window_ms, failure.is_endpoint_down
            )
            delay = math.ceil(delay_ms / 1000)
        await self._db.write(webhook_failures.record_failure, delivery, host, failure.detail, not delay)
        if delay:
            log.warn("Webhook at {host} failed: {problem}. Trying again in {delay} s", delay=delay, **fields)
            return True
        self._outcomes.labels("dropped").inc()
        log.error("Webhook at {host} failed: {problem}. Giving up on this event", **fields)
        return False

    def _decrypt_config(self, key: WebhookKey, encrypted_config: bytes) -> tuple[PushConfig | None, Target]:
        try:
            config = decrypt_config(self._cipher, key.task_id, encrypted_config)
            return config, parse_webhook_url(config.url)
        except DecryptionError, InvalidParams:
            return None, Target()

    def _build_headers(self, delivery: Delivery, config: PushConfig, body: bytes) -> dict[str, str]:
        headers = notification.build_headers(delivery, config)
        if self._key:
            issuer = self._config.current.bridge.external_url.rstrip("/")
            headers["X-A2A-Signature"] = notification.sign_delivery(
                self._key, issuer, get_wall_time(self._clock), delivery, config.url, body
            )
        return headers


def _prepare_delivery(txn: Transaction, key: WebhookKey) -> tuple[Delivery | None, bytes]:
    """Read the next delivery and encode its body in the reader thread, since a task can be large."""
    delivery = outbox.get_next_delivery(txn, key)
    if delivery is None or delivery.event is None:
        return delivery, b""
    return delivery._replace(event=None), notification.encode_body(delivery.event, delivery.dialect)

"""The body, headers and signature of a webhook request, in the dialect of its registration."""

import hashlib

from msgspec import json

from bridge.protocol.keys import SigningKey
from bridge.protocol.model import Event, PushAuthentication, PushConfig
from bridge.protocol.rest import A2A_JSON
from bridge.protocol.versions import JSONRPC_DIALECTS, VERSION_HEADER
from bridge.store.outbox import Delivery

SIGNATURE_TTL = 300


def encode_body(event: Event, dialect: str) -> bytes:
    return json.encode(JSONRPC_DIALECTS[dialect].write_event(event))


def compute_delivery_id(delivery: Delivery) -> str:
    """Return an id that is identical for every attempt, on every replica."""
    return hashlib.sha256(json.encode([*delivery.key, delivery.seq])).hexdigest()[:32]


def build_headers(delivery: Delivery, config: PushConfig) -> dict[str, str]:
    headers = {
        "Content-Type": A2A_JSON if delivery.dialect == "1.0" else "application/json",
        VERSION_HEADER: delivery.dialect,
        "X-A2A-Delivery-Id": compute_delivery_id(delivery),
        "X-A2A-Event-Id": str(delivery.seq),
    }
    if delivery.trace:
        headers["traceparent"] = delivery.trace
    authentication = config.authentication or PushAuthentication()
    if authentication.credentials:
        headers["Authorization"] = f"{authentication.scheme or 'Bearer'} {authentication.credentials}"
    if config.token:
        headers["X-A2A-Notification-Token"] = config.token
        headers.setdefault("Authorization", f"Bearer {config.token}")  # Go bridge compatibility
    return headers


def sign_delivery(key: SigningKey, issuer: str, now: float, delivery: Delivery, url: str, body: bytes) -> str:
    claims = {
        "iss": issuer,
        "aud": url,
        "iat": int(now),
        "exp": int(now) + SIGNATURE_TTL,
        "jti": compute_delivery_id(delivery),
        "taskId": delivery.key.task_id,
        "request_body_sha256": hashlib.sha256(body).hexdigest(),
    }
    return key.sign(json.encode(claims), typ="JWT")

"""The webhook dispatcher on a fake clock, over the real core."""

import json
from typing import NamedTuple

import pytest
from twisted.internet.defer import Deferred

from bridge.protocol.model import PushConfig
from bridge.protocol.requests import PushConfigRequest
from bridge.push.dispatcher import WebhookDispatcher
from bridge.push.sender import DeliveryFailure
from tests.support.core import AGENT, ALICE

WEBHOOK = PushConfig("https://hook.test:443/path-secret?query-secret", "first", token="token-secret")
UNAVAILABLE_FAILURE = DeliveryFailure("status", "HTTP 503")


class Post(NamedTuple):
    at: float
    url: str
    headers: dict
    body: dict


class DispatcherHarness:
    """A replica with a dispatcher. `get_outcome(post)` returns each POST's result, or a pending Deferred."""

    def __init__(self, environment, get_outcome):
        self.posts, self.get_outcome, self.environment = [], get_outcome, environment
        self._pending_outcomes = []
        self.bridge = environment.start_replica()
        core = self.core = self.bridge.core
        self.dispatcher = WebhookDispatcher(
            core.db,
            core.cipher,
            core.config,
            self,
            None,
            environment.clock,
            core.registry,
            core.service.get_access_error,
        )
        self.dispatcher.start()

    async def post_event(self, target, headers, body):
        self.posts.append(Post(self.environment.clock.seconds(), target.url, headers, json.loads(body)))
        outcome = self.get_outcome(self.posts[-1])
        self._pending_outcomes.append(outcome)  # prevents garbage collection, as a real socket would
        return await outcome if isinstance(outcome, Deferred) else outcome

    def register_webhook(self, task, dialect="1.0"):
        config = PushConfig(WEBHOOK.url, WEBHOOK.id, task.id)
        self.environment.get_result(
            self.bridge.service.webhooks.create_config(
                self.bridge.core.config.current, ALICE, AGENT, config, dialect
            )
        )

    def delete_webhook(self, task):
        self.environment.get_result(
            self.bridge.service.webhooks.delete_config(
                self.bridge.core.config.current, ALICE, AGENT, PushConfigRequest(task.id, WEBHOOK.id)
            )
        )

    def get_event_ids(self):
        return [int(post.headers["X-A2A-Event-Id"]) for post in self.posts]

    def get_metric(self, name, **labels):
        return self.core.registry.get_sample_value(f"a2a_bridge_webhook_{name}", labels)


@pytest.fixture
def start_dispatcher(new_environment, database):
    environment = new_environment(database)
    return lambda get_outcome=lambda post: None: DispatcherHarness(environment, get_outcome)

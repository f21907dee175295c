"""The bridge's message-broker plugin interface."""

import pytest

from bridge.backends.hub.broker import HubBroker
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Auth, Bridge, Provider
from bridge.hubsim import scripts
from bridge.hubsim.profile import OLDER
from bridge.protocol.model import TaskState as State
from plugin_rpc.broker import BrokerError, Peer, StructuredMessage
from tests.support.hub_environment import get_artifact_texts, get_progress_texts


def test_broker_reports_info_and_health_and_applies_settings(older_environment):
    older_environment.sections["auth"] = Auth(scheme="bearer")
    older_environment.sections["bridge"] = Bridge(
        external_url="https://a2a.test", provider=Provider(organization="Org")
    )
    health_issues = []

    async def apply_overlay(config):
        if config:
            raise ConfigError("uat_cache_ttl", "too long")

    broker = HubBroker(
        older_environment.core.backend,
        older_environment.core.config,
        apply_overlay,
        lambda: health_issues,
        print,
    )
    info = broker.get_info()
    assert (info.name, info.capabilities, info.channel_id) == ("scion-a2a-bridge", ("a2a-bridge",), "")
    with pytest.raises(BrokerError, match="uat_cache_ttl: too long"):
        older_environment.run_coroutine(broker.configure({"uat_cache_ttl": "1h"}, Peer("remote")))
    assert broker.get_health().status == "degraded"
    older_environment.run_coroutine(broker.configure({}, Peer("remote")))
    assert broker.get_health().status == "healthy"
    assert broker.get_health().details == {
        "auth_scheme": "bearer",
        "external_url": "https://a2a.test",
        "exposed_projects": "1",
        "provider_org": "Org",
    }
    health_issues.append("hub.user is not set")
    assert (broker.get_health().status, broker.get_health().message) == ("degraded", "hub.user is not set")


def test_only_the_agents_message_to_the_user_is_accepted(older_environment):
    older_environment.agent.script = scripts.ignore_prompt
    handle = older_environment.submit_task("hi")
    older_environment.clock.advance(3)
    agent, user, tag = (
        older_environment.agent,
        older_environment.hub.admin,
        older_environment.agent.prompts[0].tag,
    )
    topic = f"scion.grove.{older_environment.project.id}.user.{user.id}.messages"

    def publish_message(topic, **fields):
        message = {"sender": "agent:helper", "sender_id": agent.id, "recipient_id": user.id} | fields
        older_environment.broker.publish(topic, StructuredMessage(**{"msg": f"answer {tag}"} | message))
        older_environment.clock.advance(2)

    publish_message(f"scion.grove.{older_environment.project.id}.agent.helper.messages")
    publish_message("scion.global.broadcast")
    publish_message(topic, sender_id="another agent")
    publish_message(topic, recipient_id="another user")
    publish_message(topic, type="state-change")
    publish_message(topic, msg="untagged, and in no row")
    assert (handle.state, get_artifact_texts(handle.task)) == (State.WORKING, [])
    publish_message(topic)
    assert (handle.state, get_artifact_texts(handle.task)) == (State.COMPLETED, ["answer"])


def test_publish_that_reaches_another_replica_wakes_the_turn(make_environment):
    environment = make_environment(OLDER, ())
    environment.agent.script = scripts.ignore_prompt
    handle = environment.submit_task("hi")
    environment.clock.advance(30)
    environment.core.db.shared = True
    environment.core.db.engine.notify = lambda connection, notices: None
    other_replica = environment.create_replica_backend()
    for n in range(5):
        environment.agent.send_message(environment.hub.admin, f"n{n}")
        other_replica.on_publish(StructuredMessage(sender="agent:helper", sender_id=environment.agent.id))
        environment.clock.advance(0.01)
        assert get_progress_texts(handle.task)[-1:] == [f"n{n}"]

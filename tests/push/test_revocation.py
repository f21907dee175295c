"""A webhook receives no events while its caller's access is revoked."""

import signal
import threading

import pytest

from tests.support.bridge import API_KEY, LOOPBACK_WEBHOOKS
from tests.support.server_harness import build_send_params
from tests.support.sockets import RecordingHandler, serve_http
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


OLD_KEY, NEW_KEY = API_KEY, "new-" + API_KEY
OTHER_CALLER = {"name": "other", "key": "other-" + API_KEY}


def build_settings(*partner_keys, exposed_agents=(), **partner_fields):
    keys = [{"name": "partner", "key": key, **partner_fields} for key in partner_keys]
    return {
        "auth": {"api_key": "", "api_keys": [*keys, OTHER_CALLER]},
        "projects": [{"slug": "demo", "exposed_agents": list(exposed_agents)}],
    }


def reload_settings(bridge, settings):
    reload_count = bridge.log.count("Reloaded the settings")
    bridge.write_config(**settings)
    bridge.process.send_signal(signal.SIGHUP)
    wait_until(lambda: bridge.log.count("Reloaded the settings") > reload_count)


@pytest.mark.parametrize(
    "revoked",
    [
        build_settings(NEW_KEY),
        build_settings(OLD_KEY, agents=["demo/another"]),
        build_settings(OLD_KEY, exposed_agents=["another"]),
    ],
    ids=["key replaced", "key restricted", "agent unexposed"],
)
def test_no_post_is_sent_until_access_is_restored(new_hub, new_bridge, revoked):
    class BlockingRecorder(RecordingHandler):
        def write_response(self):
            self.server.is_ready.wait(30)
            super().write_response()

    bridge = new_bridge(new_hub(), push=LOOPBACK_WEBHOOKS, **build_settings(OLD_KEY))
    with serve_http(BlockingRecorder, posts=[], is_ready=threading.Event()) as receiver:
        webhook = {"url": f"http://127.0.0.1:{receiver.server_port}/"}
        params = build_send_params("hi", taskPushNotificationConfig=webhook)
        task_id = bridge.call_rpc("SendMessage", params).json()["result"]["task"]["id"]
        wait_until(lambda: receiver.posts)  # the first event is in flight, and the others wait behind it
        reload_settings(bridge, revoked)
        receiver.is_ready.set()
        wait_until(lambda: "Trying again in 15 s" in bridge.log or len(receiver.posts) > 1)
        assert len(receiver.posts) == 1

        reload_settings(bridge, build_settings(NEW_KEY))
        registration = {"taskId": task_id, **webhook}
        bridge.call_rpc("CreateTaskPushNotificationConfig", registration, headers={"X-API-Key": NEW_KEY})
        wait_until(lambda: b"TASK_STATE_COMPLETED" in receiver.posts[-1][2])
        assert any(b"echo: hi" in body for _, _, body in receiver.posts)

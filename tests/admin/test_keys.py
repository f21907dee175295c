"""A stored key changes no other caller's access, and its secret is never logged."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred

from bridge.admin.keys import KeyManager
from bridge.admin.stored_keys import StoredKey
from bridge.auth.policy import Policy
from bridge.config.loader import Bootstrap
from bridge.config.manager import PLACEHOLDER_NAME, ConfigManager
from bridge.config.snapshot import ApiKey, Auth, Bridge, Snapshot, Tls
from tests.admin.conftest import AdminCommands
from tests.cli.test_backup import restore_backup
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.commands import WITH_PG_DUMP, ManualReplyScript, build_send_params
from tests.support.installation import receiver, run_command  # noqa: F401
from tests.support.waiting import wait_until

PLAYGROUND_CALL = {"agent": "demo/helper", "parts": [{"text": "Hello"}]}


@pytest.mark.slow
def test_a_name_is_reused_only_by_rotation_and_a_key_is_revoked_by_its_secret(new_hub, new_admin):
    restricted_key = {"name": "restricted", "key": "r" * 32, "hub_user": "restricted@example.com"}
    admin = new_admin(new_hub(), auth={"api_keys": [restricted_key]})
    bridge = admin.bridge
    secret = admin.get_json("keys", "create", "partner")["secret"]
    task_id = bridge.send_message("confidential", headers={"X-API-Key": secret})["id"]
    assert "already exists" in admin.get_error("keys", "create", "partner")

    assert "Revoked keys: 1" in admin.get_text("keys", "revoke", secret)
    assert bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": secret}).status_code == 401
    errors = [admin.get_error("keys", "revoke", each) for each in (secret, restricted_key["key"])]
    for each in (secret, restricted_key["key"]):
        assert each not in "".join(errors) + bridge.log

    assert "already exists" in admin.get_error("keys", "create", "partner"), "its tasks remain"
    headers = {"X-API-Key": admin.get_json("keys", "create", "partner", "--rotate")["secret"]}
    assert bridge.call_rpc("GetTask", {"id": task_id}, headers=headers).json()["result"]["id"] == task_id
    assert "no caller key:partnr" in admin.get_error("keys", "create", "partnr", "--rotate")
    assert "hub_user" in admin.get_error("keys", "create", "restricted", "--rotate")
    assert "reserved" in admin.get_error("keys", "create", PLACEHOLDER_NAME), "a restore does not disable it"

    with closing(admin.log_in()) as client, ThreadPoolExecutor(4) as executor:
        responses = executor.map(lambda _: client.post("/api/keys/create", json={"name": "new"}), range(4))
        assert sorted(response.status_code for response in responses) == [200, 409, 409, 409]


@pytest.mark.slow
def test_a_key_is_not_stored_if_the_bridge_would_become_unready(new_hub, new_admin):
    hub = new_hub()
    admin = new_admin(hub, auth={"scheme": "hubUAT", "api_key": ""})
    admin.bridge.stop()
    admin.bridge.write_config(hub={"user": "", "user_id": ""})
    admin = AdminCommands(admin.bridge.start())
    hub.dial_bridge(admin.bridge)
    wait_until(lambda: admin.get_json("status")["is_ready"])
    with closing(admin.log_in("operator")) as client:
        response = client.post("/playground/calls/card", json=PLAYGROUND_CALL)
    assert admin.get_json("status")["is_ready"]
    assert (response.status_code, "hub.user" in response.text) == (409, True)
    assert "hub.user" in admin.get_error("keys", "create", "partner")


@pytest.mark.slow
def test_playground_calls_are_audited_and_do_not_change_the_cards(new_hub, new_admin):
    admin = new_admin(new_hub(), auth={"scheme": "hubUAT", "api_key": ""})
    bridge = admin.bridge
    expected_challenge = bridge.call_rpc("ListTasks", {}).headers["WWW-Authenticate"]
    with closing(admin.log_in("operator")) as client:
        card = client.post("/playground/calls/card", json=PLAYGROUND_CALL, timeout=60).text
        assert "echo: Hello" in client.post("/playground/calls/send", json=PLAYGROUND_CALL, timeout=60).text
        client.post("/playground/calls/cancel", json={"agent": "demo/helper", "task_id": "other"})
        client.post("/api/task/content", json={"id": "other"})
    assert ("hubUAT" in card, "X-API-Key" in card) == (True, False)
    assert bridge.call_rpc("ListTasks", {}).headers["WWW-Authenticate"] == expected_challenge
    [send], [cancel], [view] = map(
        admin.list_audit_records, ("playground_send", "playground_cancel", "view_content")
    )
    assert (send["who"], send["agent"], cancel["task_id"]) == ("link:alice", "demo/helper", "other")
    assert (view["outcome"], view["task_id"]) == ("denied", "other")


@pytest.mark.slow
def test_the_playground_needs_content_reader_if_all_callers_are_anonymous(new_hub, new_admin):
    admin = new_admin(new_hub(script=ManualReplyScript()), auth={"scheme": "none", "api_key": ""})
    call = {"agent": "demo/helper", "task_id": admin.bridge.send_message("confidential", wait=False)["id"]}
    with closing(admin.log_in("operator")) as client:
        response = client.post("/playground/calls/cancel", json=call)
    assert (response.status_code, "confidential" in response.text) == (403, False)
    with closing(admin.log_in("operator", "content-reader")) as client:
        assert "confidential" in client.post("/playground/calls/cancel", json=call).text


def test_a_playground_key_does_not_make_certificate_callers_need_a_key():
    key = StoredKey("console.alice", "0" * 64, 0, "link:alice", encrypted_secret=b"secret")
    snapshot = Snapshot(
        bridge=Bridge(tls=Tls(client_ca="ca.pem")), auth=Auth(api_keys=(key.build_setting(),))
    )
    assert not Policy(snapshot).needs_secret


@pytest.mark.parametrize(
    ("client_ca", "scheme", "expected_names"),
    [("ca.pem", "", [PLACEHOLDER_NAME]), ("ca.pem", "apiKey", []), ("", "", [])],
)
def test_revoking_the_last_key_does_not_enable_certificate_only_access(client_ca, scheme, expected_names):
    tls = Tls(cert="bridge.crt", key="bridge.key", client_ca=client_ca)
    snapshot = Snapshot(bridge=Bridge(tls=tls), auth=Auth(scheme=scheme))
    manager = ConfigManager(lambda: Bootstrap(snapshot, []))

    async def update_keys(update):
        previous_keys, store.keys = store.keys, update(store.keys)
        manager.set_stored_keys(tuple(key.build_setting() for key in store.keys))
        return previous_keys

    store = SimpleNamespace(keys=[StoredKey("partner", "0" * 64, 0, "cli:alice")], update_keys=update_keys)
    key_manager = KeyManager(None, None, manager, store)
    for name in ("partner", *expected_names):
        [revoked_key] = Deferred.fromCoroutine(key_manager.revoke_keys(name)).result
        assert revoked_key.name == name
        assert Policy(manager.live.current).needs_secret
        assert [key.name for key in store.keys] == expected_names
        assert revoked_key.id not in [key.id for key in key_manager.list_keys()]


def test_removing_the_last_yaml_key_on_reload_does_not_enable_certificate_only_access():
    bridge = Bridge(tls=Tls(cert="bridge.crt", key="bridge.key", client_ca="ca.pem"))
    auth = Auth(api_keys=(ApiKey(name="partner", key="secret"),))
    manager = ConfigManager(lambda: Bootstrap(Snapshot(bridge=bridge, auth=auth), []))
    auth = Auth()
    for _ in range(2):
        manager.reload_config()
        policy = Policy(manager.live.current)
        assert (policy.needs_secret, policy.find_caller_by_key(b"secret")) == (True, None)
        assert "callers still need a key" in manager.warnings[0]
    auth = Auth(scheme="none")
    manager.reload_config()
    assert not Policy(manager.live.current).needs_secret


@pytest.mark.slow
def test_revoking_a_stored_key_ends_its_streams_and_webhooks(new_hub, new_admin, receiver):  # noqa: F811
    admin = new_admin(new_hub(script=(script := ManualReplyScript())), push=LOOPBACK_WEBHOOKS)
    bridge, headers = admin.bridge, {"X-API-Key": admin.get_json("keys", "create", "partner")["secret"]}
    params = build_send_params("confidential", taskPushNotificationConfig={"url": receiver.url})
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": params}
    with bridge.http.stream("POST", bridge.get_agent_url(), json=body, headers=headers) as stream:
        wait_until(lambda: script.turns and receiver.posts)
        admin.get_text("keys", "revoke", "partner")
        assert b"TASK_STATE_COMPLETED" not in stream.read()
    [task_id] = admin.list_task_ids("--state", "working")
    script.send_reply()
    wait_until(lambda: admin.list_task_ids("--state", "completed") == [task_id])
    wait_until(lambda: admin.get_json("webhooks", "--task", task_id)["failures"], 30)
    assert "echo: confidential" not in str(receiver.posts)


@pytest.mark.slow
def test_a_restore_disables_stored_keys_and_ends_sessions(
    new_hub,
    new_admin,
    run_command,  # noqa: F811
    database,
    tmp_path,
    request,
):
    admin = new_admin(new_hub(), state={"database": database, "key_file": str(tmp_path / "state-key")})
    bridge, browser = admin.bridge, admin.log_in()
    secrets = [admin.get_json("keys", "create", name)["secret"] for name in ("leaked", "partner")]

    def list_statuses():
        return [bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": each}).status_code for each in secrets]

    run_command("backup", "--config", bridge.config_path, tmp_path / "backup", env=WITH_PG_DUMP)
    admin.get_text("keys", "revoke", "leaked")
    bridge.stop()
    restore_backup(bridge, tmp_path / "backup", request)
    admin = AdminCommands(bridge.start())
    assert list_statuses() == [401, 401]
    assert browser.get(f"{admin.url}/api/status").status_code == 401
    assert "a restore has disabled: 2" in admin.get_text("status")
    assert "Disabled by a restore" in admin.log_in().get("/keys").text
    admin.get_text("keys", "revoke", "leaked")
    assert [key["name"] for key in admin.get_json("keys", "enable", "--all")] == ["partner"]
    bridge.stop()
    bridge.start()
    assert list_statuses() == [401, 200]

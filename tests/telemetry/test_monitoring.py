import re
import subprocess
import uuid

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry
from twisted.internet.task import Clock

from bridge.hubsim import web
from bridge.telemetry.process_metrics import LAG_SAMPLE_INTERVAL, ReactorLag
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import ManualReplyScript, build_send_params, read_log_records, send_with_webhook
from tests.support.reactor import call_in_reactor
from tests.support.sockets import reserve_port
from tests.support.tools import ROOT, require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


ALERTS = ROOT / "etc/alerts.yaml"
TRACE_ID, CALLER_SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACE_HEADERS = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"}


def get_readiness(bridge):
    response = bridge.http.get(f"{bridge.url}/readyz", headers={"X-API-Key": ""})
    assert response.status_code == (200 if response.json()["status"] == "ready" else 503)
    return response.json()


def sum_metric(bridge, name):
    return sum(sample.value for sample in bridge.get_metric_samples() if sample.name == f"a2a_bridge_{name}")


def test_readiness_reflects_the_broker_link_and_hub_reachability(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub)
    assert get_readiness(bridge) == {
        "database": "ok",
        "broker": "never dialed",
        "hub": "ok",
        "status": "not_ready",
    }
    dialer = hub.dial_bridge(bridge)
    assert get_readiness(bridge) == {"database": "ok", "broker": "connected", "hub": "ok", "status": "ready"}
    assert sum_metric(bridge, "plugin_link_up") == 1
    call_in_reactor(dialer.stop)
    wait_until(lambda: get_readiness(bridge)["broker"] == "disconnected")
    assert (sum_metric(bridge, "plugin_link_up"), sum_metric(bridge, "plugin_link_drops_total")) == (0, 1)

    bridge.stop()
    assert get_readiness(bridge.start())["status"] == "ready"
    call_in_reactor(hub.server.stop)
    wait_until(lambda: get_readiness(bridge)["hub"] == "unreachable")
    assert get_readiness(bridge)["status"] == "not_ready"
    assert bridge.http.get(f"{bridge.url}/healthz").status_code == 200
    call_in_reactor(hub.server.start)
    wait_until(lambda: get_readiness(bridge)["status"] == "ready")


def test_one_broker_link_makes_all_replicas_ready_until_the_database_stops(new_hub, new_bridge, postgres):
    hub, state = new_hub(), {"database": postgres.create_database(), "lease": "1s"}
    dialed, other = new_bridge(hub, state=state), new_bridge(hub, state=state)
    hub.dial_bridge(dialed)
    wait_until(lambda: get_readiness(other)["status"] == "ready")
    postgres.stop()
    try:
        wait_until(lambda: get_readiness(other)["database"] == "not writable")
        assert (get_readiness(other)["status"], sum_metric(other, "database_writable")) == ("not_ready", 0)
    finally:
        postgres.start()
    wait_until(lambda: get_readiness(other)["status"] == "ready")


def test_hub_installer_config_starts_and_reports_missing_settings(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub, start=False)
    bridge.settings = {
        "hub": {"endpoint": hub.server.url},
        "plugin": {"listen_address": "localhost:0"},
        "bridge": {"listen_address": "localhost:0"},  # the Hub's installer omits this and uses a fixed port
    }
    defaults = {"auth_scheme": "none", "external_url": "", "projects_json": "[]"}
    health = call_in_reactor(hub.dial_bridge(bridge.start(), defaults).link.check_health)
    ready = get_readiness(bridge)
    assert (ready["status"], health.status) == ("not_ready", "degraded")
    for key in ("hub.user:", "hub.signing_key:", "auth.api_key:", "projects:"):
        assert key in ready["missing"] and key in health.message
    assert bridge.call_rpc("SendMessage", build_send_params("hi")).status_code == 401


def test_config_notes_do_not_degrade_health(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub, bridge={"external_url": "https://a2a.example.com"})
    pushed = {"auth_scheme": "none", "projects_json": "[]", "api_key": "from the Hub"}
    health = call_in_reactor(hub.dial_bridge(bridge, pushed).link.check_health)
    assert health.status == "healthy"
    assert "Install defaults" in health.message and "replaces the bridge's own key" in health.message


def test_auto_provision_without_a_template_is_degraded_but_ready(new_hub, new_bridge, run_command):
    hub = new_hub()
    bridge = new_bridge(hub, bridge={"external_url": "https://a2a.example.com"})
    pushed = {"projects_json": '[{"slug": "demo", "auto_provision": true}]'}
    health = call_in_reactor(hub.dial_bridge(bridge, pushed).link.check_health)
    assert health.status == "degraded" and health.message.startswith("default_template: the project demo")
    assert f"note  settings: {health.message}" in run_command("check", "--config", bridge.config_path)
    assert get_readiness(bridge)["status"] == "ready"


def test_metrics_require_authentication_and_have_bounded_cardinality(new_hub, new_bridge):
    bridge = new_bridge(new_hub())
    assert bridge.http.get(f"{bridge.url}/metrics", headers={"X-API-Key": ""}).status_code == 401

    def collect_series_after_random_calls():
        name = uuid.uuid4().hex
        bridge.send_message(name, contextId=name)
        bridge.call_rpc(name, {})
        bridge.call_rpc("SendMessage", build_send_params("hi"), name)
        bridge.http.post(f"{bridge.url}/projects/{name}/agents/helper/jsonrpc", json={})
        bridge.http.get(f"{bridge.url}/{name}")
        bridge.http.get(f"{bridge.get_agent_url()}/rest/tasks/{name}")
        bridge.get_metric_samples()
        return {(sample.name, *sample.labels.items()) for sample in bridge.get_metric_samples()}

    assert collect_series_after_random_calls() == collect_series_after_random_calls()


def test_scrape_key_can_read_metrics_but_cannot_call_agents(new_hub, new_bridge):
    bridge = new_bridge(new_hub(), auth={"api_keys": [{"name": "prometheus", "key": "scrape", "agents": []}]})
    scrape_headers = {"X-API-Key": "scrape"}
    assert bridge.http.get(f"{bridge.url}/metrics", headers=scrape_headers).status_code == 200
    assert "error" in bridge.call_rpc("SendMessage", build_send_params("hi"), headers=scrape_headers).json()


def test_docs_and_alert_rules_match_the_served_metrics(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub, bridge={"grpc_listen_address": "127.0.0.1:0"})
    bridge.send_message("hi")
    call_in_reactor(hub.server.stop)
    wait_until(
        lambda: (
            get_readiness(bridge)["hub"] == "unreachable" and sum_metric(bridge, "reactor_lag_seconds_count")
        )
    )
    exposition = bridge.http.get(f"{bridge.url}/metrics").text
    served = {
        name for name in re.findall(r"# TYPE a2a_bridge_(\w+)", exposition) if not name.endswith("_created")
    }
    table = (ROOT / "docs/monitoring.md").read_text().partition("## Metrics")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.M)) == served

    labels = {sample.name: set(sample.labels) for sample in bridge.get_metric_samples()} | {"up": {"job"}}
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        used = re.findall(r"\b(a2a_\w+|up)\b(\{.*?\})?", rule["expr"])
        assert used, rule
        for name, selector in used:
            assert set(re.findall(r"(\w+)[=!]", selector)) <= labels[name], rule


def test_prometheus_accepts_the_alert_rules():
    subprocess.run([require_program("promtool"), "check", "rules", ALERTS], check=True)


def test_reactor_lag_records_the_timer_delay():
    clock, registry = Clock(), CollectorRegistry()
    lag = ReactorLag(clock, registry)
    clock.pump([LAG_SAMPLE_INTERVAL, LAG_SAMPLE_INTERVAL + 2])
    lag.stop()
    samples = [
        registry.get_sample_value(f"a2a_bridge_reactor_lag_seconds_{part}") for part in ("count", "sum")
    ]
    assert (samples, clock.getDelayedCalls()) == ([2, 2], [])


def test_audit_record_contains_the_request_id_and_task_id(new_hub, new_bridge):
    hub = new_hub()
    hub.add_agent("slow", ManualReplyScript())
    bridge = new_bridge(hub)

    def find_audit_records(key, expected):
        return [
            (r["outcome"], r["task_id"], r.get("request_id"))
            for r in read_log_records(bridge)
            if r.get(key) == expected
        ]

    response = bridge.call_rpc("SendMessage", build_send_params("a private matter"))
    task = response.json()["result"]["task"]["id"]
    assert find_audit_records("task_id", task) == [("completed", task, response.headers["X-Request-ID"])]

    task = bridge.send_message("hi", "slow", wait=False, headers={"X-Request-ID": "at-once"})["id"]
    assert find_audit_records("request_id", "at-once") == [("accepted", task, "at-once")]

    stream = bridge.call_rpc(
        "SendStreamingMessage", build_send_params("hi"), headers={"X-Request-ID": "streamed"}
    )
    [(_, task, _)] = find_audit_records("request_id", "streamed")
    assert task in stream.text

    bridge.stop()
    bridge.write_config(timeouts={"send_message": "50ms"})
    reply = bridge.start().call_rpc(
        "SendMessage", build_send_params("hi"), "slow", headers={"X-Request-ID": "timed-out"}
    )
    task = reply.json()["error"]["data"][0]["metadata"]["taskId"]
    accepted, timed_out = find_audit_records("request_id", "timed-out")
    assert (accepted[:2], timed_out[:2]) == (("accepted", task), ("TASK_STILL_RUNNING", task))
    assert "a private matter" not in bridge.log


def test_text_logs_contain_the_request_id_and_task_id(new_hub, new_bridge):
    bridge = new_bridge(new_hub())
    bridge.stop()
    bridge.write_config(logging={"format": "text"})
    bridge.spawn_process()
    wait_until(lambda: "INFO Serving A2A" in bridge.log, 60)
    task = bridge.send_message("hi", headers={"X-Request-ID": "r-1"})["id"]
    assert re.search(rf"Z INFO audit .*outcome=completed task_id={task} .*request_id=r-1$", bridge.log, re.M)


@pytest.fixture
def hub_traceparents(monkeypatch):
    traceparents, process = [], web._Request.process

    def record_request(request):
        if request.method == b"POST":
            traceparents.append(request.getHeader("traceparent"))
        process(request)

    monkeypatch.setattr(web._Request, "process", record_request)
    return traceparents


def get_webhook_traceparents(receiver):
    posts = [(headers, body) for path, headers, body in receiver.posts if path == "/hook"]
    is_completed = any(b"TASK_STATE_COMPLETED" in body for _, body in posts)
    return is_completed and {headers["traceparent"] for headers, _ in posts}


def test_traceparent_reaches_the_hub_and_webhooks(new_hub, new_bridge, receiver, hub_traceparents):
    bridge = new_bridge(new_hub(), push=LOOPBACK_WEBHOOKS, env={"PYTHONPROFILEIMPORTTIME": "1"})
    send_with_webhook(bridge, "hi", f"{receiver.url}/hook", headers=TRACE_HEADERS)
    assert wait_until(lambda: get_webhook_traceparents(receiver)) == {TRACE_HEADERS["traceparent"]}
    bridge.send_message("hi", headers={"traceparent": "malformed"})
    assert hub_traceparents == [TRACE_HEADERS["traceparent"], None]
    assert "msgspec" in bridge.log and "opentelemetry" not in bridge.log
    bridge.kill()
    bridge.log_path.write_text("")  # the import profile contains "traceback", which would fail teardown


def test_spans_join_the_callers_trace(new_hub, new_bridge, receiver, hub_traceparents):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    bridge = new_bridge(new_hub(), push=LOOPBACK_WEBHOOKS, env=env)
    task = send_with_webhook(bridge, "a private matter", f"{receiver.url}/hook", headers=TRACE_HEADERS)["id"]
    bridge.call_rpc("GetTask", {"id": "missing"})

    def get_exported_spans():
        bodies = [body for path, _, body in receiver.posts if path == "/v1/traces"]
        assert all(b"scion-a2a-bridge" in body and b"a private matter" not in body for body in bodies)
        batches = [
            batch for body in bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans
        ]
        spans = {span.name: span for batch in batches for scope in batch.scope_spans for span in scope.spans}
        return len(spans) == 3 and spans

    spans = wait_until(get_exported_spans)
    send, turn, missing = spans["SendMessage"], spans["turn"], spans["GetTask"]
    assert (send.trace_id.hex(), send.parent_span_id.hex()) == (TRACE_ID, CALLER_SPAN_ID)
    assert (turn.trace_id, turn.parent_span_id) == (send.trace_id, send.span_id)
    assert {attribute.key: attribute.value.string_value for attribute in turn.attributes}[
        "a2a.task.id"
    ] == task
    assert missing.status.code == missing.status.STATUS_CODE_ERROR and not missing.parent_span_id
    assert hub_traceparents == [f"00-{TRACE_ID}-{turn.span_id.hex()}-01"]
    assert wait_until(lambda: get_webhook_traceparents(receiver)) == {
        f"00-{TRACE_ID}-{send.span_id.hex()}-01"
    }


def test_unreachable_collector_does_not_fail_requests_or_break_json_logs(new_hub, new_bridge):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{reserve_port()}",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    bridge = new_bridge(new_hub(), env=env)
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
    bridge.wait_for_log("opentelemetry")
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
    assert bridge.stop() == 0
    assert any(record.get("library", "").startswith("opentelemetry") for record in read_log_records(bridge))

"""An outage of the Hub, its proxy or the agent fails at most the turn in flight."""

import pytest

from bridge.config.snapshot import Project, Timeouts
from bridge.hubsim.agent import Template
from bridge.hubsim.profile import MIDDLE, NEWER
from bridge.hubsim.records import Response
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import Unavailable
from bridge.protocol.model import Part, TaskState
from tests.support.core import ALICE, BOB, get_result
from tests.support.hub_environment import (
    get_artifact_texts,
    get_status_text,
    is_marked_incomplete,
    make_jwt_caller,
    make_token_caller,
)
from tests.support.hub_scenarios import get_attachment_names, send_with_file

pytestmark = pytest.mark.slow


HTML_HEADERS = {"Content-Type": "text/html"}
NEW_AGENT = AgentRef("demo", "new")
FILE_PART = Part(raw=b"content", filename="a.txt")


def make_html_response(status):
    return Response(status, HTML_HEADERS, "<html>proxy</html>")


PROXY_RESPONSES = {
    **{f"html-{status}": make_html_response(status) for status in (200, 302, 400, 401, 403, 404, 502)},
    "empty-204": Response(204, {}, None),
    "json-200": Response(200, {}, {"status": "ok"}),
    "json-401": Response(401, {}, {"error": {"message": "login required"}}),
    "json-403": Response(403, {}, {"error": {"code": "AccessDenied", "message": "no"}}),
    "go-404": Response(404, {}, "404 page not found\n"),
}


class Proxy:
    """While `response` is set, returns it for each request whose path ends with `path_suffix`."""

    def __init__(self, environment, response=None, path_suffix="", method=None):
        self.response, self.request_count = response, 0
        forward_request = environment.api.handle_request

        def handle_request(request_method, path, *args):
            if self.response and path.endswith(path_suffix) and method in (None, request_method):
                self.request_count += 1
                return self.response
            return forward_request(request_method, path, *args)

        environment.api.handle_request = handle_request


@pytest.fixture
def environment(make_environment, profile):
    return make_environment(profile, merge_window=0)


@pytest.fixture
def newer_environment(make_environment):
    return make_environment(NEWER, merge_window=0)


def fill_queue(environment, task_count=8):
    """Return the handles of one running task and its queue. The running turn ends at the next clock step."""

    async def answer_when_ready(turn):
        while not is_ready:
            await turn.sleep(0.05)
        turn.send_reply(turn.text)

    is_ready, environment.agent.script = False, answer_when_ready
    handles = [environment.submit_task(f"n{index}", (ALICE, BOB)[index % 2]) for index in range(task_count)]
    environment.wait_until(lambda: environment.agent.prompt_count)
    is_ready = True
    return handles


def assert_queue_completes(handles, agent, max_failure_count=1):
    tasks = [handle.wait_for_result() for handle in handles]
    failures = [get_status_text(task) for task in tasks if task.status.state is not TaskState.COMPLETED]
    assert len(failures) <= max_failure_count, failures
    for index, task in enumerate(tasks):
        assert task.status.state is TaskState.FAILED or get_artifact_texts(task) == [f"n{index}"]
    prompts = [prompt.text for prompt in agent.prompts]
    assert len(prompts) == len(set(prompts))


def count_changed_rows(environment):
    return get_result(
        environment.clock, environment.core.db.write(lambda txn: txn.fetch_one("SELECT total_changes()")[0])
    )


def enable_provisioning(environment):
    environment.sections["projects"] = (Project(slug="demo", auto_provision=True, default_template="dev"),)
    environment.hub.templates["dev"] = Template()


@pytest.mark.parametrize("duration", [3, 90])
@pytest.mark.parametrize("name", PROXY_RESPONSES)
def test_queue_survives_proxy_responses(environment, name, duration):
    handles = fill_queue(environment)
    proxy = Proxy(environment, PROXY_RESPONSES[name])
    environment.clock.advance(duration)
    proxy.response = None
    assert_queue_completes(handles, environment.agent)


@pytest.mark.parametrize("failure", ["stopped", "stopping", "error", "offline", "limits_exceeded"])
def test_queue_survives_unavailable_agent(environment, failure):
    handles = fill_queue(environment)
    if failure in ("offline", "limits_exceeded"):
        environment.agent.stop("running")
        environment.agent.report_activity(failure)
        environment.agent.receive_prompt = lambda prompt: None
    else:
        environment.agent.stop(failure)
    environment.clock.advance(30)
    assert handles[-1].state is TaskState.SUBMITTED
    assert "the agent helper " in get_status_text(handles[-1].task)
    vars(environment.agent).pop("receive_prompt", None)
    environment.agent.start()
    assert_queue_completes(handles, environment.agent)


def test_queue_survives_recreation_of_the_agent(environment):
    handles = fill_queue(environment)
    environment.hub.delete_agent(environment.agent)
    environment.clock.advance(30)
    assert "the agent helper does not exist" in get_status_text(handles[-1].task)
    assert_queue_completes(
        handles, environment.hub.add_agent(environment.project, "helper", environment.agent.script)
    )


def test_queue_survives_restart_without_signing_key(newer_environment):
    handles, key = fill_queue(newer_environment), newer_environment.key
    newer_environment.stop_bridge()
    newer_environment.key = None
    newer_environment.start_bridge()
    newer_environment.clock.advance(30)
    assert "hub settings" in get_status_text(handles[-1].task)
    newer_environment.stop_bridge()
    newer_environment.key = key
    assert_queue_completes(handles, newer_environment.agent, max_failure_count=0)


@pytest.mark.parametrize("status", [301, 307, 401, 403, 429, 503])
def test_prompt_is_resent_if_the_proxy_did_not_forward_it(environment, status):
    environment.hub.faults.inject_error("send", status, times=3, text="<html>proxy</html>")
    assert get_artifact_texts(environment.send_and_wait("hi")) == ["echo: hi"]
    assert environment.agent.prompt_count == 1


@pytest.mark.parametrize("status", [200, 400, 404, 408, 409, 413])
@pytest.mark.parametrize("is_forwarded", [True, False])
def test_other_proxy_responses_to_a_send_are_resolved_from_the_rows(environment, status, is_forwarded):
    environment.hub.faults.inject_error("send", status, handled=is_forwarded, text="<html>proxy</html>")
    task = environment.submit_task("hi").wait_for_result(15)
    assert environment.hub.traffic.counts["send"] == 1
    if is_forwarded:
        assert get_artifact_texts(task) == ["echo: hi"]
    else:
        assert get_status_text(task).startswith("Delivery unknown")


def test_failing_sends_slow_the_queue_instead_of_draining_it(newer_environment):
    handles = fill_queue(newer_environment, 20)
    proxy = Proxy(newer_environment, make_html_response(502), "/message")
    newer_environment.clock.advance(120)
    assert "messages are not reaching the agent helper" in get_status_text(handles[-1].task)
    proxy.response = None
    assert_queue_completes(handles, newer_environment.agent, max_failure_count=4)


def test_long_outage_with_1000_tasks_has_constant_cost_and_a_timeout(newer_environment):
    handles = fill_queue(newer_environment, 1000)
    proxy = Proxy(newer_environment, make_html_response(401))
    newer_environment.clock.advance(60)
    for handle in handles[2:]:
        assert (handle.state, get_status_text(handle.task)) == (
            TaskState.SUBMITTED,
            "The message is not sent yet: the Hub is unavailable. "
            "The task fails if this lasts 1800 s (timeouts.task)",
        )
    row_count, request_count = count_changed_rows(newer_environment), proxy.request_count
    newer_environment.clock.advance(1700)
    # Every 2 s, the lease renewal changes two rows.
    assert count_changed_rows(newer_environment) - row_count <= 1700 + 2
    assert proxy.request_count - request_count < 1700
    assert handles[-1].state is TaskState.SUBMITTED
    newer_environment.clock.advance(60)
    for handle in handles[1:]:
        assert (handle.state, get_status_text(handle.task)) == (
            TaskState.FAILED,
            "The message was not sent within 1800 s (timeouts.task): the Hub is unavailable",
        )
    assert len(handles[-1].task.history) == 3  # the request, one waiting status and the reason


def test_outage_during_a_running_turn_is_reported_and_cleared(newer_environment):
    async def answer_late(turn):
        await turn.sleep(100)
        turn.send_reply("done")

    newer_environment.agent.script = answer_late
    running, queued = newer_environment.submit_task("running"), newer_environment.submit_task("queued")
    newer_environment.clock.advance(1)
    newer_environment.is_hub_down = True
    newer_environment.clock.advance(10)
    assert "the Hub cannot be reached" in get_status_text(queued.task)
    newer_environment.is_hub_down = False
    newer_environment.clock.advance(15)
    assert queued.state is TaskState.SUBMITTED and "Position in the queue" in get_status_text(queued.task)
    assert (
        get_artifact_texts(running.wait_for_result())
        == get_artifact_texts(queued.wait_for_result())
        == ["done"]
    )


def test_prompt_that_a_proxy_always_rejects_fails_only_its_own_task(newer_environment):
    newer_environment.sections["timeouts"] = Timeouts(task=60)
    newer_environment.send_and_wait("warm up")
    proxy = Proxy(newer_environment, make_html_response(403), "/message")
    rejected, queued = newer_environment.submit_task("rejected"), newer_environment.submit_task("queued", BOB)
    newer_environment.clock.advance(59.9)
    newer_environment.wait_until(lambda: rejected.state is TaskState.FAILED, step=0.001)
    proxy.response = None
    assert get_status_text(rejected.task).startswith("The message was not sent within 60 s")
    assert get_artifact_texts(queued.wait_for_result()) == ["echo: queued"]


def test_user_deleted_from_the_hub_does_not_block_other_callers(newer_environment):
    user = newer_environment.hub.add_user("carol@example.com")
    handles = fill_queue(newer_environment, 1)
    rejected, queued = (
        newer_environment.submit_task("rejected", make_jwt_caller(user)),
        newer_environment.submit_task("queued", BOB),
    )
    del newer_environment.hub.accounts.users[user.id]
    assert get_artifact_texts(queued.wait_for_result(5)) == ["queued"]
    assert "that Hub user must exist" in get_status_text(rejected.task)
    assert_queue_completes(handles, newer_environment.agent, max_failure_count=0)


@pytest.mark.parametrize("name", PROXY_RESPONSES)
def test_proxy_response_to_a_token_or_agent_lookup_is_an_outage(newer_environment, name):
    newer_environment.push_project_ids()
    caller = make_token_caller(newer_environment.hub, newer_environment.hub.add_user("carol@example.com"))
    Proxy(newer_environment, PROXY_RESPONSES[name])
    with pytest.raises(Unavailable):
        newer_environment.run_coroutine(
            newer_environment.core.backend.introspect_token(caller.forwarded_token)
        )
    with pytest.raises(Unavailable):
        newer_environment.submit_task("hi", caller)
    with pytest.raises(Unavailable):
        newer_environment.run_coroutine(
            newer_environment.core.service.backends.list_agents(newer_environment.core.config.current, caller)
        )


def test_one_proxy_response_does_not_change_the_detected_hub_version(make_environment):
    environment = make_environment(MIDDLE)
    environment.hub.faults.inject_error("projects", 404, text="<html>proxy</html>")
    info = environment.run_coroutine(
        environment.core.service.backends.describe_agent(
            environment.core.config.current, ALICE, AgentRef("demo", "helper")
        )
    )
    assert "message_characters" in dict(info.limits)


@pytest.mark.parametrize("name", PROXY_RESPONSES)
def test_create_is_retried_after_proxy_responses(newer_environment, name):
    enable_provisioning(newer_environment)
    proxy = Proxy(newer_environment, PROXY_RESPONSES[name], "/agents", "POST")
    handle = newer_environment.submit_task("hi", agent=NEW_AGENT)
    newer_environment.clock.advance(100)
    proxy.response = None
    task = handle.wait_for_result()
    assert (get_artifact_texts(task), newer_environment.hub.traffic.counts["create"]) == (["echo: hi"], 1)
    assert len(task.history) < 8


def test_create_waits_for_a_runtime_broker(newer_environment):
    enable_provisioning(newer_environment)
    error = {"error": {"code": "no_runtime_broker", "message": "No broker is online"}}
    proxy = Proxy(newer_environment, Response(422, {}, error), "/agents", "POST")
    handle = newer_environment.submit_task("hi", agent=NEW_AGENT)
    newer_environment.clock.advance(10)
    assert "No broker is online" in get_status_text(handle.task)
    proxy.response = None
    assert get_artifact_texts(handle.wait_for_result()) == ["echo: hi"]


@pytest.mark.parametrize("name", [*PROXY_RESPONSES, "hub-502"])
def test_queue_survives_failing_start(newer_environment, name):
    enable_provisioning(newer_environment)
    newer_environment.send_and_wait("warm up", agent=NEW_AGENT)
    newer_environment.hub.find_agent(newer_environment.project, "new").stop()
    hub_error = Response(502, {}, {"error": {"code": "runtime_error", "message": "broker is down"}})
    proxy = Proxy(newer_environment, PROXY_RESPONSES.get(name, hub_error), "/start")
    handles = [newer_environment.submit_task("hi", agent=NEW_AGENT) for _ in range(4)]
    newer_environment.clock.advance(3)
    proxy.response = None
    failure_count = sum(handle.wait_for_result().status.state is TaskState.FAILED for handle in handles)
    assert failure_count == (name == "hub-502")


@pytest.mark.parametrize("name", PROXY_RESPONSES)
def test_upload_is_retried_after_proxy_responses(newer_environment, name):
    newer_environment.send_and_wait("warm up")
    proxy = Proxy(newer_environment, PROXY_RESPONSES[name])
    handle = newer_environment.submit_task("hi", parts=[FILE_PART])
    newer_environment.clock.advance(10)
    proxy.response = None
    assert get_artifact_texts(handle.wait_for_result()) == ["echo: hi"]
    assert newer_environment.agent.prompts[-1].files[0].content == FILE_PART.raw


def test_upload_that_is_too_large_for_the_proxy_fails_without_retry(newer_environment):
    Proxy(newer_environment, make_html_response(413), "/attachments")
    assert "too large" in get_status_text(
        newer_environment.submit_task("hi", parts=[FILE_PART]).wait_for_result(1)
    )


def test_resend_does_not_repeat_the_upload(newer_environment):
    newer_environment.hub.faults.inject_error("send", 503, times=5)
    assert get_artifact_texts(newer_environment.send_and_wait("hi", parts=[FILE_PART])) == ["echo: hi"]
    assert newer_environment.hub.traffic.counts["upload"] == 1


async def answer_with_file(turn):
    await turn.sleep(0.1)
    send_with_file(turn, f"done {turn.tag}", "a.txt")


@pytest.mark.parametrize("status", [200, 401, 503])
def test_download_is_retried_and_never_returns_a_proxy_page(newer_environment, status):
    newer_environment.agent.script = answer_with_file
    newer_environment.hub.faults.inject_error("download", times=3)
    newer_environment.hub.faults.pending[0].response = make_html_response(status)
    [part] = newer_environment.send_and_wait("hi").artifacts[1].parts
    assert part.raw == newer_environment.agent.workspace["/workspace/a.txt"]


@pytest.mark.parametrize("name", ["html-401", "go-404"])
def test_first_reply_after_an_outage_has_its_files(newer_environment, name):
    newer_environment.send_and_wait("warm up")
    newer_environment.agent.script = answer_with_file
    proxy = Proxy(newer_environment, PROXY_RESPONSES[name])
    newer_environment.hub.end_streams()
    handle = newer_environment.submit_task("hi")
    newer_environment.clock.advance(20)
    proxy.response = None
    assert get_attachment_names(handle.wait_for_result()) == ["a.txt"]


@pytest.mark.parametrize("interruption", ["hub", "bridge"])
def test_answer_that_the_stream_missed_is_marked_incomplete(newer_environment, interruption):
    newer_environment.agent.script = answer_with_file
    handle = newer_environment.submit_task("hi")
    newer_environment.wait_until(lambda: newer_environment.agent.prompt_count, step=0.01)
    if interruption == "hub":
        newer_environment.is_hub_down = True
        newer_environment.hub.end_streams()
    else:
        newer_environment.stop_bridge()
    newer_environment.clock.advance(5)
    newer_environment.is_hub_down = False
    task = handle.wait_for_result()
    assert (get_artifact_texts(task), get_attachment_names(task), is_marked_incomplete(task)) == (
        ["done"],
        [],
        True,
    )
    task = newer_environment.send_and_wait("again")
    assert (get_attachment_names(task), is_marked_incomplete(task)) == (["a.txt"], False)


def test_downtime_of_the_bridge_does_not_count_as_outage_time(newer_environment):
    handles = fill_queue(newer_environment)
    newer_environment.clock.advance(0.06)
    newer_environment.is_hub_down = True
    newer_environment.hub.end_streams()
    newer_environment.clock.advance(3)
    newer_environment.stop_bridge()
    newer_environment.clock.advance(3600)
    newer_environment.start_bridge()
    newer_environment.clock.advance(90)
    newer_environment.is_hub_down = False
    newer_environment.clock.advance(200)
    assert sum(handle.state is TaskState.COMPLETED for handle in handles) >= len(handles) - 1


@pytest.mark.parametrize("is_restarted", [False, True])
def test_prompt_sent_after_an_outage_has_the_whole_task_timeout(newer_environment, is_restarted):
    async def answer_late(turn):
        await turn.sleep(200)
        turn.send_reply("done")

    newer_environment.sections["timeouts"] = Timeouts(task=300)
    newer_environment.kill_bridge()
    newer_environment.start_bridge()
    newer_environment.send_and_wait("warm up")
    newer_environment.agent.script, newer_environment.is_hub_down = answer_late, True
    newer_environment.hub.end_streams()
    handle = newer_environment.submit_task("slow")
    newer_environment.clock.advance(280)
    newer_environment.is_hub_down = False
    newer_environment.clock.advance(10)
    if is_restarted:
        newer_environment.kill_bridge()
        newer_environment.start_bridge()
    newer_environment.clock.advance(210)
    assert (handle.state, get_artifact_texts(handle.task)) == (TaskState.COMPLETED, ["done"])

"""Each of the operator's jobs, in Chromium against a running bridge."""

import json
import os
import re
import subprocess
import time
from base64 import b64encode
from contextlib import closing
from http import HTTPStatus

import pytest
from playwright.sync_api import expect

from bridge.hubsim import scripts
from tests.support.bridge import API_KEY, get_answer_text
from tests.support.commands import ManualReplyScript, send_with_webhook, wait_for_answer
from tests.support.sockets import QuietHandler, RecordingHandler, serve_http
from tests.support.tools import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PAGES = (
    "/",
    "/tasks",
    "/agents",
    "/approvals",
    "/webhooks",
    "/keys",
    "/settings",
    "/playground?agent=demo/helper",
)
MARKUP_TEXT = """"'><img src=x onerror=alert(1)><script>alert(2)</script></pre>{{ 7*7 }}"""


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def expect_toast(page, text):
    expect(page.locator("#toast")).to_have_text(text)


def get_state(bridge, task_id, agent):
    return bridge.get_task(task_id, agent)["status"]["state"].removeprefix("TASK_STATE_")


def start_held_tasks(installation, agent, count):
    """Add `agent`, which replies only on request. Return its script and the ids of `count` open tasks."""
    script = ManualReplyScript()
    installation.hub.add_agent(agent, script)
    task_ids = [installation.bridge.send_message(f"task {n}", agent, wait=False)["id"] for n in range(count)]
    wait_until(lambda: script.turns)
    return script, task_ids


def send_from_playground(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    expect(page.locator("button[name=send]")).to_be_enabled()
    page.keyboard.press("Enter")


def run_snippet(command, key):
    require_program("curl")
    env = {"PATH": os.environ["PATH"], "A2A_KEY": key}
    return subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True, check=True).stdout


def test_overview_shows_health_and_updates_its_alerts_and_charts(page, installation):
    for text in ("Ready", "connected", "SQLite", "serves this page"):
        expect(page.get_by_text(text).first).to_be_visible()
    installation.hub.add_agent("crashing", scripts.crash_agent)
    task = installation.bridge.send_message("Hello", "crashing")
    expect(page.locator("figure", has_text="Failed tasks").locator("svg g")).to_have_count(1)
    page.locator("#alerts li", has_text="failed").get_by_role("link").click()
    expect(page.locator(f"#task-{task['id']}")).to_contain_text("Failed")


def test_tasks_are_filtered_through_the_url_and_update_without_losing_focus(page, installation):
    script, [first_id] = start_held_tasks(installation, "filtered", 1)
    installation.bridge.send_message("For another agent")
    page.goto("/tasks")
    page.get_by_label("Agent").fill("demo/filtered")
    page.keyboard.press("Enter")
    page.wait_for_url("/tasks?agent=demo%2Ffiltered")
    expect(page.locator("tbody tr")).to_have_count(1)

    link = page.locator(f"#task-{first_id} a").first
    link.focus()
    second_id = installation.bridge.send_message("Second", "filtered", wait=False)["id"]
    script.send_reply()
    expect(page.locator(f"#task-{first_id}")).to_contain_text("Completed")
    expect(page.locator("tbody tr").first).to_have_id(f"task-{second_id}")
    expect(link).to_be_focused()

    page.goto("/tasks?agent=demo/filtered&limit=1")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_id(f"task-{first_id}")

    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.insert_text(f" {second_id} ")
    page.keyboard.press("Enter")
    page.wait_for_url(f"/tasks?id={second_id}")
    expect(page.locator("tbody tr")).to_have_id(f"task-{second_id}")


def test_time_filter_is_local_in_the_form_and_absolute_in_the_url(new_page):
    page = new_page(timezone_id="Asia/Tokyo")
    page.goto("/tasks")
    page.get_by_label("Updated before").fill("2001-09-09T10:46")
    click_button(page, "Filter")
    page.wait_for_url("/tasks?until=999999960000")
    expect(page.get_by_label("Updated before")).to_have_value("2001-09-09T10:46")
    expect(page.get_by_text("No task matches")).to_be_visible()


def test_task_page_names_the_blocking_task_and_audits_revealed_content(new_page, installation):
    script, [running_id, queued_id] = start_held_tasks(installation, "slow", 2)
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto(f"/tasks/{queued_id}")
    click_button(page.locator("#waiting-for"), "Copy the task id")
    expect_toast(page, "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == running_id

    script.send_reply()
    wait_for_answer(installation.bridge, running_id, agent="slow")
    page.goto(f"/tasks/{running_id}")
    expect(page.locator(".timeline")).to_contain_text(re.compile("queue.*turn.*Completed", re.S))
    expect(page.locator("dt:text('Reply matched by') + dd")).to_have_text("Tag")
    assert "task 0" not in page.content()
    click_button(page, "Reveal content")
    expect(page.locator(".message p")).to_contain_text(["task 0", "echo: task 0"])
    assert running_id in [
        record["task_id"] for record in installation.admin.list_audit_records("view_content")
    ]


def test_cancel_shows_the_count_first_and_spares_later_tasks(page, installation):
    bridge = installation.bridge
    _, task_ids = start_held_tasks(installation, "canceled", 3)
    page.goto(f"/tasks/{task_ids[2]}")
    click_button(page, "Cancel task…")
    click_button(page, "Cancel 1 task")
    expect(page.locator("#task-summary header .badge")).to_have_text("Canceled")

    page.goto("/tasks?agent=demo/canceled")
    click_button(page, "Cancel matching tasks…")
    expect(page.get_by_role("dialog")).to_contain_text("Cancel 2 tasks?")
    assert get_state(bridge, task_ids[0], "canceled") == "WORKING"
    later_id = bridge.send_message("Later", "canceled", wait=False)["id"]
    click_button(page, "Cancel 2 tasks")
    expect_toast(page, "Canceled 2 tasks")
    assert [get_state(bridge, task_id, "canceled") for task_id in task_ids] == ["CANCELED"] * 3
    assert get_state(bridge, later_id, "canceled") != "CANCELED"


def test_paused_agent_drains_and_then_resumes(page, installation):
    script, [_, queued_id] = start_held_tasks(installation, "paused", 2)
    page.goto("/agents")
    row = page.locator("[id='agent-demo/paused']")
    click_button(row, "Pause demo/paused")
    expect(row).to_contain_text("Paused, draining")
    script.send_reply()
    expect(row).to_contain_text("Paused, drained")
    expect(row.locator("[data-label=Waiting]")).to_have_text("1")
    expect(row.locator("[data-label=Tagged]")).to_have_text("100%")
    assert len(script.turns) == 1
    click_button(row, "Resume demo/paused")
    script.send_reply(1)
    assert wait_for_answer(installation.bridge, queued_id, agent="paused") == "echo: task 1"


def test_drain_waits_for_the_running_turn(page, installation):
    script, [running_id, _] = start_held_tasks(installation, "drained", 2)
    page.goto("/agents")
    click_button(page, "Drain demo/drained")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(f"Draining.*{running_id[-8:]}", re.S))
    script.send_reply()
    expect(dialog).to_contain_text(re.compile("Drained.*Waiting: 1 task", re.S))
    assert len(script.turns) == 1


def test_large_event_is_displayed_by_the_script(page, installation):
    installation.hub.add_agent("large", ManualReplyScript())
    content = bytes(range(256)) * 1000
    parts = [{"text": MARKUP_TEXT}, {"raw": b64encode(content).decode(), "filename": "data.bin"}]
    task = installation.bridge.send_message("", "large", wait=False, parts=parts)
    page.goto(f"/tasks/{task['id']}")
    click_button(page, "Reveal content")
    show_button = page.get_by_role("button", name=re.compile(r"Show 34\d\.\d kB"))
    expect(show_button).to_be_visible()
    assert len(page.content()) < len(content) / 4
    show_button.click()
    expect(page.locator(".message p").first).to_have_text(MARKUP_TEXT)
    with page.expect_download() as download:
        page.get_by_role("link", name="data.bin").click()
    assert download.value.path().read_bytes() == content


def test_pool_lists_its_members_and_works_while_one_is_paused(page, installation):
    page.goto("/agents")
    first_row, second_row = (
        page.locator(f"[id='member-demo/team-demo/{name}']") for name in ("first", "second")
    )
    click_button(first_row, "Pause demo/first")
    expect(first_row).to_contain_text("Paused, drained")
    expect(second_row).to_contain_text("Idle")
    expect(page.locator("[id='agent-demo/first']")).to_have_count(0)
    assert get_answer_text(installation.bridge.send_message("Hello", "team")) == "echo: Hello"


class SwitchableReceiver(RecordingHandler):
    def write_response(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()


def test_failed_webhooks_are_replayed_singly_and_since_a_time(page, installation):
    started_at = int(time.time() * 1000)
    with serve_http(SwitchableReceiver, posts=[], status=HTTPStatus.SERVICE_UNAVAILABLE) as receiver:
        url = f"http://127.0.0.1:{receiver.server_port}/"
        first_id, second_id = (send_with_webhook(installation.bridge, text, url)["id"] for text in "ab")
        page.goto(f"/webhooks?since={started_at}")
        first_row, second_row = (
            page.locator(f"[id^=failure-{each}-1-]").first for each in (first_id, second_id)
        )
        for row in (first_row, second_row):
            expect(row).to_contain_text(re.compile("Dropped.*503", re.S))
        receiver.status = HTTPStatus.OK
        click_button(first_row, "Replay")
        expect(first_row).to_contain_text("Delivered")
        expect(second_row).to_contain_text("Dropped")
        click_button(page, "Replay all since…")
        click_button(page, "Replay all")
        expect(second_row).to_contain_text("Delivered")


def test_key_is_shown_once_with_a_working_snippet_and_its_caller_is_erased_and_revoked(page, installation):
    bridge = installation.bridge
    page.goto("/keys")
    click_button(page, "Create a key…")
    page.get_by_label("Name").fill("console.reserved")
    click_button(page, "Create key")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("must not start with")
    page.get_by_label("Name").fill("partner")
    page.get_by_label("Agents").fill("demo/helper")
    click_button(page, "Create key")
    secret = page.locator("#secret pre").inner_text()
    task = json.loads(run_snippet(page.locator("#client-snippet pre").inner_text(), secret))["result"]["task"]
    assert get_answer_text(task) == "echo: Hello"
    click_button(page, "Done")
    expect(page.locator("#usage tr", has_text="key:partner").locator("[data-label=Completed]")).to_have_text(
        "1"
    )
    assert secret not in page.content()

    def get_task():
        return bridge.call_rpc("GetTask", {"id": task["id"]}, headers={"X-API-Key": secret})

    click_button(page, "Erase… key:partner")
    click_button(page, "Erase 1 task")
    expect_toast(page, "Erased 1 task")
    assert get_task().json()["error"]["code"] == -32001
    click_button(page, "Revoke… partner")
    page.get_by_label("Also cancel").check()
    click_button(page, "Revoke key")
    expect_toast(page, "Revoked the key and canceled 0 tasks")
    assert get_task().status_code == HTTPStatus.UNAUTHORIZED


def test_task_is_erased_only_after_confirmation(page, installation):
    installation.hub.add_agent("erased")
    task_id = installation.bridge.send_message("Private", "erased")["id"]
    page.goto(f"/tasks/{task_id}")
    click_button(page, "Erase…")
    expect(page.get_by_role("dialog").get_by_role("button", name="Close")).to_be_focused()
    page.keyboard.press("Enter")
    assert get_state(installation.bridge, task_id, "erased") == "COMPLETED"
    click_button(page, "Erase…")
    click_button(page, "Erase 1 task")
    page.wait_for_url("/tasks")
    expect_toast(page, "Erased 1 task")
    page.goto(f"/tasks/{task_id}")
    expect(page.get_by_text(f"There is no task {task_id}")).to_be_visible()


def test_settings_show_their_source_and_no_secret(page):
    page.goto("/settings")
    expect(page.locator("tr", has_text="timeouts.push_retry_max")).to_contain_text("YAML")
    expect(page.locator("tr", has_text="timeouts.send_message")).to_contain_text("Default")
    assert API_KEY not in page.content()
    page.get_by_label("Name contains").fill("Timeouts")
    page.get_by_label("Source").select_option("Not the default")
    click_button(page, "Filter")
    expect(page.locator("tr")).to_have_count(1)


def test_playground_asks_answers_attaches_and_shows_a_working_command(page, installation):
    prompts = []

    async def run_turn(turn):
        prompts.extend(turn.prompts)
        await scripts.run_demo_turn(turn)

    installation.hub.add_agent("chat", run_turn)
    page.goto("/playground")
    page.get_by_label("Agent", exact=True).fill("demo/chat")
    page.keyboard.press("Enter")
    expect(page.locator("#agent-card h3")).to_have_text("chat")
    transcript = page.get_by_role("log")
    send_from_playground(page, "it's $HOME: ask me")
    expect(transcript).to_contain_text("Which topic shall I look into?")
    command = page.locator("#curl pre").text_content()

    page.get_by_label("Attach files").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"abc"}
    )
    send_from_playground(page, "**pools**")
    expect(transcript.locator("strong")).to_have_text("pools")
    expect(transcript.locator(".progress")).to_contain_text(["Working on it."])
    expect(page.locator("#playground-status")).to_contain_text("Completed")
    expect(page.locator("#frames")).to_contain_text("artifactUpdate")
    assert "a.txt" in prompts[1].msg or prompts[1].files
    [task] = installation.admin.get_json("tasks", "--agent=demo/chat")["tasks"]
    assert task["caller"].startswith("key:console.alice")
    assert "a2a_" not in page.content()

    assert "TASK_STATE_INPUT_REQUIRED" in run_snippet(command, API_KEY)
    assert prompts[-1].text == "it's $HOME: ask me"


def test_playground_cancels_and_reports_an_unknown_agent(page, installation):
    installation.hub.add_agent("silent", ManualReplyScript())
    page.goto("/playground?agent=demo/silent")
    send_from_playground(page, "Hello")
    click_button(page, "Cancel task")
    expect(page.locator("#playground-status")).to_contain_text("Canceled")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.goto("/playground?agent=other/unknown")
    expect(page.get_by_role("log").locator(".danger")).to_contain_text("404")


def test_markup_from_callers_agents_and_urls_stays_text(page, installation):
    def expect_only_text(locator):
        expect(locator).to_contain_text(MARKUP_TEXT)
        expect(page.locator("main :is(img, script), dialog :is(img, script)")).to_have_count(0)

    installation.hub.add_agent("markup")
    task = installation.bridge.send_message(MARKUP_TEXT, "markup", contextId=MARKUP_TEXT)
    page.goto(f"/tasks/{task['id']}")
    expect_only_text(page.locator(".properties"))
    click_button(page, "Reveal content")
    expect_only_text(page.locator(".message").last)
    page.locator("dt:text('Context') + dd a").click()
    expect(page.get_by_label("Id", exact=True)).to_have_value(MARKUP_TEXT)
    expect(page.locator("tbody tr")).to_have_id(f"task-{task['id']}")

    page.goto("/playground?agent=demo/markup")
    send_from_playground(page, f"{MARKUP_TEXT} ![i](/static/logo.svg) [a](javascript:alert(3)) [b](/tasks)")
    expect_only_text(page.locator(".markdown"))
    expect_only_text(page.locator(".sent"))
    expect(page.locator(".markdown a[href]")).to_have_count(0)


class BlankPage(QuietHandler):
    def do_GET(self):
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(self.server.html.encode())


def test_form_on_another_origin_is_rejected_although_it_has_the_cookie(page, installation):
    installation.hub.add_agent("targeted")
    html = f"""<form method="post" action="{installation.admin.url}/actions/pause">
        <input name="name" value="demo/targeted"><button>Go</button></form>"""
    with serve_http(BlankPage, html=html) as other_origin:
        page.goto(f"http://127.0.0.1:{other_origin.server_port}/")
        with page.expect_response("**/actions/pause") as response_info:
            click_button(page, "Go")
    assert "a2a-admin" in response_info.value.request.all_headers()["cookie"]
    assert response_info.value.status == HTTPStatus.FORBIDDEN
    assert "demo/targeted" not in [
        record["agent"] for record in installation.admin.list_audit_records("pause_agent")
    ]


def test_viewer_has_no_controls_and_logout_ends_the_session(new_page, installation):
    task_id = installation.bridge.send_message("Hidden from viewers")["id"]
    page = new_page("viewer")
    for path in (f"/tasks/{task_id}", "/tasks", "/agents", "/keys", "/webhooks"):
        page.goto(path)
        expect(page.locator("main form[method=post]")).to_have_count(0)
    page.goto("/playground")
    expect(page.get_by_text("requires the role operator")).to_be_visible()
    click_button(page, "Log out")
    expect(page.get_by_text("scion-a2a-bridge admin login")).to_be_visible()
    page.goto("/tasks")
    expect(page.get_by_text("scion-a2a-bridge admin login")).to_be_visible()


def test_pages_fit_a_phone_and_keep_the_chosen_theme(new_page, installation):
    task_id = installation.bridge.send_message("Hello", contextId="x" * 120)["id"]
    page = new_page(viewport={"width": 360, "height": 740}, color_scheme="light")
    click_button(page, "Switch the theme")
    for path in (*PAGES, f"/tasks/{task_id}"):
        page.goto(path)
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_failing_live_updates_are_reported_until_they_recover(page):
    page.context.set_offline(True)
    expect(page.locator("#connection-error")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#connection-error")).to_be_hidden()


def test_actions_need_a_session_and_the_role(installation):
    admin, task_id = installation.admin, installation.bridge.send_message("Hello")["id"]
    bodies = {
        "/actions/cancel": "state=open",
        "/actions/create-key": "name=x",
        "/actions/drain": "name=demo/helper",
        "/actions/erase": f"task_id={task_id}",
        "/actions/pause": "name=demo/helper",
        "/actions/redeliver": "since=1",
        "/actions/resume": "name=demo/helper",
        "/actions/reveal": f"id={task_id}",
        "/actions/revoke-key": "key=x",
    } | dict.fromkeys((f"/playground/calls/{name}" for name in ("card", "send", "cancel")), "")
    with admin.create_browser() as caller, closing(admin.log_in("viewer")) as viewer:
        caller.headers.update({"X-API-Key": API_KEY, "Authorization": f"Bearer {API_KEY}"})
        for path, body in bodies.items():
            # A confirmed drain only reads the agent's state.
            content = body if path == "/actions/drain" else f"{body}&confirmed=true"
            statuses = [each.post(path, content=content).status_code for each in (caller, viewer)]
            assert statuses == [HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN], path
        assert {caller.get(path).status_code for path in PAGES} == {HTTPStatus.UNAUTHORIZED}


def test_invalid_input_gets_an_error_that_names_it(installation):
    with closing(installation.admin.log_in()) as client:
        for response, expected in [
            (client.get("/tasks?state=stuck"), "state"),
            (client.get("/tasks?agnet=demo/helper"), "agnet"),
            (client.get("/?minutes=0"), "minutes"),
            (client.post("/actions/cancel", content="agnet=demo/helper&confirmed=true"), "agnet"),
            (client.post("/actions/reveal", content="id=x&after=-1"), "after"),
            (client.post("/playground/calls/card", json={"agent": "demo/../../metrics"}), "agent"),
            (client.post("/playground/calls/send", json={"agent": "demo/helper", "parts": 1}), "parts"),
        ]:
            assert response.status_code == HTTPStatus.BAD_REQUEST, response.text
            assert re.search(f"Invalid request.*{expected}", response.text)
        assert client.get("/static/..%2Fpages.py").status_code == HTTPStatus.NOT_FOUND

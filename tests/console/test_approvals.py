"""The approvals inbox, and tokens and cost, with a scripted local agent."""

import pytest
from playwright.sync_api import expect

from tests.admin.conftest import AdminCommands
from tests.console.conftest import Installation
from tests.console.test_browser import MARKUP_TEXT, click_button, expect_toast
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import LocalBridge, build_scripted_agent

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    agent = build_scripted_agent(approvals={"execute": "operator"})
    bridge = LocalBridge(
        tmp_path_factory.mktemp("approvals"), [agent], admin={"listen_address": "127.0.0.1:0"}
    )
    try:
        yield Installation(None, bridge.start(), AdminCommands(bridge))
        bridge.stop()
    finally:
        bridge.close()
    assert "traceback" not in bridge.log.lower(), bridge.log


def test_an_operator_reviews_and_allows_one_tool_call_and_denies_the_next(new_page, page, installation):
    bridge, path = installation.bridge, MARKUP_TEXT.replace(" ", "").replace('"', "")
    task = bridge.send_message(f"ask execute {path}\nask execute\nshell echo; cat decisions", wait=False)
    page.goto(f"/tasks/{task['id']}")
    expect(page.locator("#waiting-for")).to_contain_text("An operator's approval")
    viewer_page = new_page("viewer")
    viewer_page.locator("#alerts").get_by_role("link", name="Approvals").click()
    expect(viewer_page.locator("#approvals tbody tr")).to_contain_text("execute")
    expect(viewer_page.locator("#approvals tbody form")).to_have_count(0)

    page.get_by_role("link", name="Show the approvals").click()
    first_row = page.locator("#" + page.locator("#approvals tbody tr").get_attribute("id"))
    click_button(first_row, "Review…")
    expect(page.locator("#dialog pre")).to_contain_text(path)
    click_button(page, "Allow once")
    expect_toast(page, "Allowed the tool call")
    expect(first_row).to_have_count(0)
    click_button(page, "Deny")
    expect(page.locator("#approvals")).to_contain_text("Nothing waits for approval")
    answer = get_answer(bridge.wait_for_state(task["id"], "completed"))
    assert answer.split()[1:] == ["id-allow_once", "id-reject_once"]


def test_tokens_and_cost_are_shown_for_a_task_its_agent_and_its_caller(page, installation):
    for cost in (0.25, 1.5):
        task = installation.bridge.send_message(f"cost {cost}\nsay a")
    page.goto(f"/tasks/{task['id']}")
    expect(page.locator("#task-summary")).to_contain_text("7 in, 3 out")
    expect(page.locator("#task-summary")).to_contain_text("1.50 USD")
    for path in ("/agents", "/keys"):
        page.goto(path)
        expect(page.locator("[data-label=Tokens]")).to_have_text("14 in, 6 out")
        expect(page.locator("[data-label=Cost]")).to_have_text("1.75 USD")
    for command in (["agents"], ["keys", "list"]):
        assert "14 in, 6 out  1.75 USD" in installation.admin.get_text(*command)
    assert "1.50 USD" in installation.admin.get_text("task", task["id"])

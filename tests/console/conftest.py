"""One bridge and one browser for a test module. Each test has its own agent and its own tab."""

from contextlib import ExitStack
from typing import NamedTuple

import pytest
from playwright.sync_api import expect, sync_playwright

from bridge.hubsim import scripts
from tests.admin.conftest import AdminCommands
from tests.support.bridge import LOOPBACK_WEBHOOKS, BridgeProcess, SimulatedHub, merge_settings
from tests.support.tools import require_program

TIMEOUT_MS = 30_000
# Playwright also disables Chromium's metrics and crash reports.
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Installation(NamedTuple):
    hub: SimulatedHub
    bridge: BridgeProcess
    admin: AdminCommands


def wait_until_loaded(page):
    """The script replaces the loader after the browser's load event."""
    page.locator("body:not(:has(#loader))").wait_for(state="attached")


@pytest.fixture(scope="module")
def browser():
    executable_path = require_program("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory, hub = tmp_path_factory.mktemp("console"), SimulatedHub(script=scripts.echo_prompt)
    for member in ("first", "second"):
        hub.add_agent(member)
    overrides = {
        "admin": {"listen_address": "127.0.0.1:0"},
        "projects": [{"slug": "demo", "pools": [{"name": "team", "agents": ["first", "second"]}]}],
        "push": LOOPBACK_WEBHOOKS,
        "timeouts": {"push_retry_max": 1},
    }
    bridge = BridgeProcess(directory, merge_settings(hub.build_settings(directory), overrides))
    with ExitStack() as exit_stack:
        exit_stack.callback(hub.stop)
        exit_stack.callback(bridge.close)
        hub.dial_bridge(bridge.start())
        yield Installation(hub, bridge, AdminCommands(bridge))
    assert "traceback" not in bridge.log.lower(), bridge.log


@pytest.fixture
def new_page(browser, installation):
    """A factory of logged-in tabs. Teardown fails on a script error or a CSP violation."""
    contexts, errors = [], []

    def create_page(*roles, **context_options):
        context = browser.new_context(base_url=installation.admin.url, **context_options)
        contexts.append(context)
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.goto(installation.admin.get_json("login", *(f"--role={role}" for role in roles))["url"])
        page.wait_for_url("/")
        wait_until_loaded(page)
        navigate = page.goto

        def load_page(url):
            navigate(url)
            wait_until_loaded(page)

        page.goto = load_page
        return page

    yield create_page
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def page(new_page):
    return new_page()

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from bridge.admin.console.rendering import render_template
from bridge.admin.model import CallerUsage, KeyList, Usage
from bridge.admin.operators import Operator, Role


def test_usage_table_is_limited_and_shows_the_total_caller_count():
    clock, pages = Clock(), []
    key_list = KeyList([], [CallerUsage(f"hub:{index}", Usage()) for index in range(1000)])
    operator = Operator("link:alice", "alice", frozenset(Role))
    rendering = render_template(
        clock, "keys.html", key_list=key_list, operator=operator, section="keys", now=0
    )
    Deferred.fromCoroutine(rendering).addBoth(pages.append)
    while not pages:
        clock.advance(1)
    [page] = pages
    assert page.count('id="caller-') == 200
    assert "of 1,000 callers" in page

"""`admin erase` deletes a conversation's files with its last task."""

import asyncio
import os

import pytest

from bridge.backends.local.host.conversations import Conversations
from bridge.config.snapshot import LocalAgent
from tests.admin.conftest import AdminCommands
from tests.support.jsonrpc_caller import get_answer
from tests.support.waiting import wait_until

ADMIN = {"listen_address": "127.0.0.1:0"}


def erase_tasks(admin, *target):
    """A task is not erasable until its slot is released, shortly after it completes."""
    wait_until(lambda: "Tasks kept" not in admin.invoke("erase", *target, "--dry-run").stderr, 60)
    admin.get_json("erase", *target, "--yes")


@pytest.mark.slow
def test_a_conversation_is_deleted_with_its_last_task(new_local_bridge):
    bridge = new_local_bridge(admin=ADMIN).start()
    admin = AdminCommands(bridge)
    first = bridge.send_message("shell touch long; echo done")
    bridge.send_message("say second", contextId=first["contextId"])
    single = bridge.send_message("shell touch single; echo done")
    long_root, single_root = (bridge.find_workspace(marker).parent for marker in ("long", "single"))

    for task in (first, single):
        erase_tasks(admin, task["id"])
    wait_until(lambda: not single_root.exists(), 60)
    assert get_answer(bridge.send_message("shell ls long", contextId=first["contextId"])) == "long"
    erase_tasks(admin, "--caller", "api-key")
    wait_until(lambda: not list(long_root.parent.iterdir()), 60)


@pytest.mark.slow
def test_an_erasure_keeps_a_conversation_that_the_store_does_not_know(new_local_bridge):
    """That is every conversation after a start with an empty store, or with an older backup."""
    bridge = new_local_bridge(admin=ADMIN).start()
    task = bridge.send_message("shell touch erased; echo done")
    erased_root = bridge.find_workspace("erased").parent
    (unknown_root := erased_root.with_name("0" * 32)).mkdir()
    erase_tasks(AdminCommands(bridge), task["id"])
    wait_until(lambda: not erased_root.exists(), 60)
    bridge.send_message("say later")
    assert unknown_root.exists()


def test_a_conversation_that_is_used_after_the_listing_is_kept(tmp_path):
    conversations = Conversations(tmp_path)
    orphaned, changed, running = roots = [tmp_path / "conversations" / (digit * 32) for digit in "012"]
    for root in roots:
        root.mkdir()

    async def delete_listed_conversations():
        versions = await conversations.list_versions()
        os.utime(changed, (1, 1))
        async with conversations.use_conversation(running.name, LocalAgent(name="helper")):
            await conversations.delete_conversations(versions)

    asyncio.run(delete_listed_conversations())
    assert set(orphaned.parent.iterdir()) == {changed, running}

import json
import sqlite3
import uuid
from contextlib import closing

import psycopg

from bridge.store.opening import is_postgres
from tests.support.bridge import get_answer_text
from tests.support.postgres import SEARCH_PATH
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until


class ManualReplyScript:
    """An agent script that replies only when the test calls `send_reply`."""

    def __init__(self):
        self.turns = []

    async def __call__(self, turn):
        self.turns.append(turn)

    def send_reply(self, index=0):
        wait_until(lambda: len(self.turns) > index)
        call_in_reactor(self.turns[index].send_reply, f"echo: {self.turns[index].text}")


def build_send_params(text, **configuration):
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
    return {"message": message, "configuration": configuration}


def send_with_webhook(bridge, text, url, **options):
    params = build_send_params(
        text, returnImmediately=True, taskPushNotificationConfig={"url": url, "token": "t0k"}
    )
    return bridge.call_rpc("SendMessage", params, **options).json()["result"]["task"]


def list_webhooks(bridge, task_id):
    return (
        bridge.call_rpc("ListTaskPushNotificationConfigs", {"taskId": task_id})
        .json()["result"]
        .get("configs", [])
    )


def wait_for_answer(bridge, task_id, **options):
    def get_state():
        return bridge.get_task(task_id, **options)["status"]["state"]

    wait_until(lambda: get_state() not in ("TASK_STATE_SUBMITTED", "TASK_STATE_WORKING"), 30)
    return get_answer_text(bridge.get_task(task_id, **options))


def read_log_records(bridge):
    return [json.loads(line) for line in bridge.log.splitlines()]


def run_sql(database, statement):
    connection = (
        psycopg.connect(database, autocommit=True)
        if is_postgres(database)
        else sqlite3.connect(database, isolation_level=None)
    )
    with closing(connection):
        connection.execute(statement)


WITH_PG_DUMP = {"PATH": SEARCH_PATH}

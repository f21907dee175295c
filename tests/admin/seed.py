"""Fills a database with finished tasks, for the tests and benchmarks of the admin queries."""

import random
from types import SimpleNamespace

from bridge.admin import usage
from bridge.protocol.model import Artifact, ArtifactUpdate, Message, Part, Role, Task, TaskState, TaskStatus
from bridge.store import events, rows, webhook_failures
from bridge.store.ids import generate_id
from bridge.store.outbox import WebhookKey

STATE_WEIGHTS = {
    TaskState.COMPLETED: 92,
    TaskState.FAILED: 4,
    TaskState.CANCELED: 3,
    TaskState.INPUT_REQUIRED: 1,
}


def insert_tasks(txn, task_count, oldest_age_ms, newest_age_ms=0, caller_count=100, agent_count=100):
    """A write query. The tasks have no events. Return their rows, oldest first."""
    generator, tasks = random.Random(oldest_age_ms), []
    for index in range(task_count):
        age_ms = oldest_age_ms - (oldest_age_ms - newest_age_ms) * index // task_count
        created_at = (txn.now - age_ms) / 1000
        agent = f"demo/a{generator.randrange(agent_count)}"
        task = rows.TaskRecord(
            id=generate_id(created_at),
            owner=f"key:c{generator.randrange(caller_count)}",
            agent=agent,
            context_id=generate_id(created_at),
            pool_key=f"hub:{agent}",
            subscriber_replica=txn.replica,
            state=generator.choices(list(STATE_WEIGHTS), list(STATE_WEIGHTS.values()))[0].value,
            updated_at=txn.wall_time - age_ms + min(generator.randrange(1, 60) * 1000, age_ms),
            clock_offset=txn.now - txn.wall_time,
        )
        rows.save_task(txn, task)
        tasks.append(task)
    return tasks


def insert_history(txn, tasks):
    """A write query. Give each of `tasks` four events, and one in 20 a webhook event that was dropped."""
    for task in tasks:
        ids, parts = (task.id, task.context_id), [Part("A sentence of a typical message. " * 10)]
        prompt = Message(Role.USER, parts, f"message-{task.id}", task.context_id, task.id)
        task_events = [
            Task(
                id=task.id,
                context_id=task.context_id,
                status=TaskStatus(TaskState.SUBMITTED),
                history=[prompt],
            ),
            events.build_status_update(*ids, TaskState.WORKING),
            ArtifactUpdate(*ids, Artifact(artifact_id="answer", parts=parts, metadata={"matchedBy": "tag"})),
            events.build_status_update(*ids, TaskState(task.state)),
        ]
        events.insert_events(txn, task, None, task_events)
    for task in tasks[::20]:
        delivery = SimpleNamespace(key=WebhookKey(task.id, "webhook"), seq=4, cursor=3)
        for _ in range(4):
            webhook_failures.record_failure(txn, delivery, "partner.example", "HTTP 503", True)


def insert_usage(txn, caller_count=100, agent_count=100):
    """A write query. Fill each period that is kept, for every caller and agent."""
    for scope, names in (
        (usage.TOTAL, [""]),
        (usage.AGENT, [f"demo/a{index}" for index in range(agent_count)]),
        (usage.CALLER, [f"key:c{index}" for index in range(caller_count)]),
    ):
        current_period = txn.wall_time - txn.wall_time % scope.period_ms
        for started_at in range(current_period, current_period - scope.ttl_ms, -scope.period_ms):
            for name in names:
                txn.buffer_statement(
                    """INSERT INTO bridge_usage (scope, started_at, name, created, completed, failed,
                    canceled, started_turns, wait_ms, matched_answers, tagged_answers)
                    VALUES (?, ?, ?, 24, 22, 1, 1, 24, 5000, 22, 20)""",
                    scope.name,
                    started_at,
                    name,
                )

"""Updates the task metrics and writes the audit log from the events that this replica commits."""

from prometheus_client import CollectorRegistry, Gauge

from bridge.protocol.model import STATE_NAMES, TERMINAL, StatusUpdate
from bridge.scheduling.log_output import buffer_log_lines
from bridge.scheduling.metrics import ReactorCounter
from bridge.store import events
from bridge.store.database import Database
from bridge.store.events import AppendedEvents
from bridge.tasks.audit import write_audit_log
from bridge.tasks.requests import RequestLog


class TaskMetrics:
    def __init__(self, db: Database, registry: CollectorRegistry, requests: RequestLog) -> None:
        self._requests = requests
        self.queued_tasks = Gauge(
            "a2a_bridge_queue_depth", "Tasks waiting for a busy agent", registry=registry
        )
        self.running_turns = Gauge(
            "a2a_bridge_running_turns", "Turns that this replica runs", registry=registry
        )
        # `grove` is the Go bridge's name for a project.
        self._created = ReactorCounter(
            "a2a_bridge_tasks_created", "Tasks created", ["grove"], registry=registry
        )
        self._by_project: dict[str, ReactorCounter] = {}
        ended = ReactorCounter("a2a_bridge_tasks_completed", "Tasks ended", ["state"], registry=registry)
        self._by_state = {state: ended.labels(STATE_NAMES[state]) for state in TERMINAL}
        writable = Gauge("a2a_bridge_database_writable", "1 if the last write succeeded", registry=registry)
        writable.set_function(lambda: not db.write_error)
        # A batch listener runs first, so a task's audit entry is written before its blocking send returns.
        db.add_batch_listener(events.APPENDED, self._on_batch_committed)

    def _on_batch_committed(self, batch: list[AppendedEvents]) -> None:
        with buffer_log_lines():
            for appended in batch:
                self._record_events(appended)

    def _record_events(self, appended: AppendedEvents) -> None:
        if appended.entries[0].seq == 1:
            project = appended.agent.partition("/")[0]
            if project not in self._by_project:
                self._by_project[project] = self._created.labels(project)
            self._by_project[project].inc()
        for entry in appended.entries:
            if entry.is_final and isinstance(entry.event, StatusUpdate):
                state = entry.event.status.state
                fields = {"task_id": appended.task_id, "agent": appended.agent}
                if request_id := self._requests.pop_request_id(appended.task_id):
                    fields["request_id"] = request_id
                write_audit_log(appended.owner, "task", STATE_NAMES[state], **fields)
                if state in TERMINAL:
                    self._by_state[state].inc()

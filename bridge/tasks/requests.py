"""Associates each send's request id with its task in the audit log, using a minimal number of entries."""

from collections import deque

from bridge.tasks.audit import write_audit_log

MAX_RECENT_REQUESTS = 10_000

# The request id and task id of this process's latest sends. Only the audit log has older ones.
_recent_requests: deque[tuple[str, str]] = deque(maxlen=MAX_RECENT_REQUESTS)


def find_request_task_ids(request_id: str) -> list[str]:
    return list({task_id for recent_id, task_id in _recent_requests if recent_id == request_id})


class RequestLog:
    """A send that blocks until a final status is logged in its task's entry. Others get a separate entry."""

    def __init__(self) -> None:
        self._pending_request_ids: dict[str, str] = {}

    def defer_entry(self, owner: str, agent: object, task_id: str, request_id: str) -> bool:
        """Call before a send blocks. If this returns True, call `write_deferred_entry` afterwards."""
        if task_id in self._pending_request_ids:  # a duplicate of this send is already blocking
            self.write_entry(owner, agent, task_id, request_id)
            return False
        self._pending_request_ids[task_id] = request_id
        _recent_requests.append((request_id, task_id))
        return True

    def write_deferred_entry(self, owner: str, agent: object, task_id: str) -> None:
        """Do nothing if the task's entry has included the request id."""
        if task_id in self._pending_request_ids:
            self.write_entry(owner, agent, task_id, self.pop_request_id(task_id))

    def pop_request_id(self, task_id: str) -> str:
        return self._pending_request_ids.pop(task_id, "")

    def write_entry(self, owner: str, agent: object, task_id: str, request_id: str) -> None:
        if request_id:
            _recent_requests.append((request_id, task_id))
            write_audit_log(
                owner, "send", "accepted", task_id=task_id, agent=str(agent), request_id=request_id
            )

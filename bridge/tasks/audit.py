"""The audit log: caller, action and outcome. It never contains secrets or message text."""

import time
from typing import Any

from twisted.logger import Logger, LogLevel
from txaio.tx import make_logger


class _AuditLogger(Logger):
    """Every task is audited, and `Logger.emit` sorts all levels on each call to validate `level`."""

    def emit(self, level: LogLevel, format: str | None = None, **event: Any) -> None:
        event["log_level"], event["log_format"] = level, format
        event["log_namespace"], event["log_time"] = self.namespace, time.time()
        self.observer(event)


log = make_logger(logger=_AuditLogger)


def write_audit_log(caller_id: str, action: str, outcome: str, **fields: object) -> None:
    log.info("audit", who=caller_id, action=action, outcome=outcome, **fields)

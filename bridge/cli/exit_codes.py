"""The exit code of a command that calls an agent, by its result or error."""

from enum import IntEnum

from bridge.client import errors
from bridge.protocol.errors import A2AError, PermissionDenied, Unauthenticated, Unavailable
from bridge.protocol.model import INTERRUPTED, TERMINAL, Message, Task, TaskState


class ExitCode(IntEnum):
    OK = 0
    TASK_FAILED = 1
    BAD_INPUT = 2
    NEEDS_INPUT = 3
    UNFINISHED = 4
    SIGN_IN = 5
    UNTRUSTED_CARD = 6
    UNREACHABLE = 7
    AGENT_ERROR = 8
    INTERRUPTED = 130


_EXIT_BY_ERROR = (
    (errors.BadInput, ExitCode.BAD_INPUT),
    ((errors.SignInFailed, Unauthenticated, PermissionDenied), ExitCode.SIGN_IN),
    (errors.UntrustedCard, ExitCode.UNTRUSTED_CARD),
    ((errors.Unreachable, Unavailable), ExitCode.UNREACHABLE),
)


def get_exit_code(outcome: Task | Message | A2AError) -> ExitCode:
    if isinstance(outcome, A2AError):
        return next(
            (code for error_types, code in _EXIT_BY_ERROR if isinstance(outcome, error_types)),
            ExitCode.AGENT_ERROR,
        )
    if isinstance(outcome, Message) or outcome.status.state is TaskState.COMPLETED:
        return ExitCode.OK
    if outcome.status.state in TERMINAL:
        return ExitCode.TASK_FAILED
    return ExitCode.NEEDS_INPUT if outcome.status.state in INTERRUPTED else ExitCode.UNFINISHED

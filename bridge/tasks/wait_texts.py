"""Status messages for a task whose message cannot be sent yet. `timeout` is `timeouts.task`."""


def format_waiting_status(reason: str, timeout: float) -> str:
    limit = f". The task fails if this lasts {timeout:g} s (timeouts.task)" if timeout else ""
    return f"The message is not sent yet: {reason}{limit}"


def format_unsent_failure(reason: str, timeout: float) -> str:
    return f"The message was not sent within {timeout:g} s (timeouts.task): {reason}"

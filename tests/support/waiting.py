import time


def wait_until(condition, timeout=15.0):
    """Poll `condition` for up to `timeout` seconds and return its first truthy result. For real I/O only."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.01)
    return result

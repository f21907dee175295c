"""Go's duration syntax, with `d` for days added."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}}) ?({'|'.join(_UNITS)}) ?")
# Go's maximum duration, about 292 years.
_MAX_SECONDS = 2**63 / 1e9


def parse_duration(text: str) -> float:
    """Return `text` in seconds. Raises ValueError for an invalid or negative duration."""
    text = text.lower().removeprefix("+")
    if text == "0":
        return 0.0
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
    if not text or _TERM.sub("", text) or seconds > _MAX_SECONDS:
        raise ValueError("write a number and a unit, such as 500ms, 90s or 1h30m")
    return seconds

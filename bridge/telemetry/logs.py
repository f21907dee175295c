"""Writes log events to standard error, one line each, as JSON or as text."""

import logging
from functools import lru_cache
from typing import Any, Literal

import msgspec
from twisted.logger import Logger, LogLevel, formatEvent, globalLogBeginner
from txaio.tx import set_global_log_level

from bridge.config.live import LiveConfig
from bridge.protocol.timestamps import format_timestamp
from bridge.scheduling.clock import SystemClock
from bridge.scheduling.log_output import write_log_line
from bridge.scheduling.throttled_warning import ThrottledWarning

# `host` is JSON with the keys that a go-plugin host parses into its own log.
Style = Literal["json", "text", "host"]

_VERBOSE_LEVELS = (LogLevel.debug, LogLevel.info)
_LEVEL_NAMES = {level: level.name for level in LogLevel.iterconstants()} | {LogLevel.critical: "error"}
_OWN_NAMESPACES = ("bridge.", "plugin_rpc.")
_LEGACY_KEYS = frozenset({"message", "time", "system", "format", "isError", "failure", "why"})
_encode = msgspec.json.Encoder(enc_hook=str).encode


def start_logging(config: LiveConfig, style: Style | None = None) -> None:
    writer: Any = _Writer(style or config.current.logging.format)
    set_global_log_level(config.current.logging.level)
    config.add_listener(lambda snapshot: set_global_log_level(snapshot.logging.level))
    globalLogBeginner.beginLoggingTo([writer], redirectStandardIO=False)
    logging.lastResort = _LibraryLogHandler(logging.WARNING)


class _LibraryLogHandler(logging.Handler):
    """Forwards `logging` records to Twisted's logger. They would otherwise be plain text in a JSON log."""

    def emit(self, record: logging.LogRecord) -> None:
        level = LogLevel.warn if record.levelno < logging.ERROR else LogLevel.error
        Logger().emit(level, "{text}", text=self.format(record), library=record.name)


class _AcceptErrorObserver:
    """Twisted reports a failed `accept` at level info, which `_Writer` drops."""

    def __init__(self) -> None:
        clock: Any = SystemClock()
        self._warning = ThrottledWarning(
            clock, "Cannot accept connections ({error}). Check the file descriptor limit (`ulimit -n`)"
        )

    def __call__(self, event: dict[str, Any]) -> None:
        is_recovery = (event.get("log_format") or "").startswith("EMFILE encountered")
        error = "EMFILE" if is_recovery else event.get("acceptError")
        if error and error != "ECONNABORTED":
            self._warning.report(error=error)


class _Writer:
    def __init__(self, style: Style) -> None:
        self._style = style
        self._report_accept_error = _AcceptErrorObserver()
        self._keys = ("@timestamp", "@level", "@message") if style == "host" else ("time", "level", "msg")

    def __call__(self, event: dict[str, Any]) -> None:
        level = event["log_level"]
        if level in _VERBOSE_LEVELS and not event["log_namespace"].startswith(_OWN_NAMESPACES):
            self._report_accept_error(event)
            return  # Twisted reports each factory that it starts
        template = event.get("log_format") or ""
        text = formatEvent(event) if "{" in template else template
        logged_at = format_timestamp(int(event["log_time"] * 1000))
        level_name = _LEVEL_NAMES[level]
        fields = {name: event[name] for name in _select_field_names(template, *event)}
        if "log_failure" in event:
            fields["traceback"] = event["log_failure"].getTraceback()
        if self._style == "text":
            pairs = (
                f"{key}={_format_value(value)}" for key, value in fields.items() if f"{{{key}" not in template
            )
            line = " ".join((logged_at, level_name.upper(), _escape_text(text), *pairs)).encode()
        else:
            if self._style == "host":
                logged_at = logged_at.replace("Z", "000Z")  # go-plugin requires exactly six fractional digits
            time_key, level_key, text_key = self._keys
            line = _encode_record({time_key: logged_at, level_key: level_name, text_key: text, **fields})
        write_log_line(line)


@lru_cache
def _select_field_names(template: str, *keys: str) -> list[str]:
    """Omit a field that is the whole `template`, since it duplicates the message."""
    return [
        key
        for key in keys
        if not key.startswith("log_") and key not in _LEGACY_KEYS and template != f"{{{key}}}"
    ]


def _encode_record(record: dict[str, Any]) -> bytes:
    try:
        return _encode(record)
    except UnicodeError, TypeError:
        return _encode({key: _escape_text(str(value)) for key, value in record.items()})


def _escape_text(text: str) -> str:
    """Escape control characters in `text`, to prevent log and terminal injection."""
    return text if text.isprintable() else repr(text)[1:-1]


def _format_value(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else repr(text)

"""Drives Claude Code's terminal interface."""

import json
import threading
from contextlib import suppress

import pexpect
import pyte

from tests.support.claude_session import CLAUDE, TIMEOUT
from tests.support.waiting import wait_until

ROWS, COLUMNS = 60, 200


class Terminal:
    def __init__(self, machine, arguments, variables):
        onboarding_config = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [machine.environment["ANTHROPIC_API_KEY"]]},
            "projects": {str(machine.work): {"hasTrustDialogAccepted": True}},
        }
        (machine.config / ".claude.json").write_text(json.dumps(onboarding_config))
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)
        environment = machine.environment | variables | {"TERM": "xterm"}
        self._process = pexpect.spawn(
            str(CLAUDE), arguments, env=environment, cwd=machine.work, dimensions=(ROWS, COLUMNS)
        )
        self._screen_lock, self._is_closing = threading.Lock(), False
        # Read continuously, as a real terminal does: the program blocks when the pty buffer is full.
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_closing = True
        self._reader.join()
        self._process.close(force=True)

    def get_screen_text(self):
        with self._screen_lock:
            return "\n".join(line.rstrip() for line in self._screen.display)

    def wait_for_text(self, text):
        try:
            return wait_until(lambda: text in (screen := self.get_screen_text()) and screen, TIMEOUT)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in:\n{self.get_screen_text()}") from None

    def send_keys(self, keys):
        self._process.send(keys)

    def submit_line(self, text):
        self.send_keys(text)
        self.wait_for_text(text)
        self.send_keys("\r")

    def _read_output(self):
        with suppress(pexpect.EOF):
            while not self._is_closing:
                with suppress(pexpect.TIMEOUT):
                    output = self._process.read_nonblocking(65536, timeout=0.05)
                    with self._screen_lock:
                        self._stream.feed(output)

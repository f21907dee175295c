"""Reports a configuration or start-up error as one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import click

from bridge.app.setup_errors import SETUP_ERRORS
lazy from plugin_rpc.launch import is_launched_by_host


class SetupFailed(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        if is_launched_by_host():
            # A go-plugin host logs lines without the [ERROR] prefix at debug level, which is hidden.
            click.echo(f"[ERROR] {self.message}", file, err=True)
        else:
            super().show(file)


@contextmanager
def translate_setup_errors() -> Iterator[None]:
    try:
        yield
    except SETUP_ERRORS as error:
        raise SetupFailed(str(error)) from None
    except OSError as error:
        raise SetupFailed(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None

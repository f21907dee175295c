"""The sign-in prompt that the client reports to the user during a call."""

from collections.abc import Callable
from typing import NamedTuple


class SignIn(NamedTuple):
    """The URL that the user must open and, for the device flow, the user code to enter."""

    url: str
    code: str = ""

    def __str__(self) -> str:
        return f"To sign in, open {self.url}" + (f" and enter the code {self.code}" if self.code else "")


OnSignIn = Callable[[SignIn], object]

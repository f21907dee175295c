"""Frees the payloads that a handled exception keeps alive."""

import traceback


def release_traceback(error: BaseException | None) -> None:
    """Clear the frames of `error` and of the exceptions that it was raised from.

    An exception that passed through a Deferred is in a reference cycle with those frames. Their variables
    can hold whole requests and responses, which would stay allocated until a full garbage collection.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__

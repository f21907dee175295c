"""The shared reference to the current snapshot, which a reload replaces."""

from collections.abc import Callable

from bridge.config.snapshot import Snapshot


class LiveConfig:
    """A request reads `current` once and uses that snapshot until it completes."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.current = snapshot
        # Whether `current.bridge.external_url` is only the listening address.
        self.is_external_url_unset = False
        self._listeners: list[Callable[[Snapshot], object]] = []

    def add_listener(self, listener: Callable[[Snapshot], object]) -> None:
        self._listeners.append(listener)

    def set_snapshot(self, snapshot: Snapshot) -> None:
        self.current = snapshot
        for listener in self._listeners:
            listener(snapshot)

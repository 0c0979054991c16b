"""What a command is given of its client."""

from collections.abc import Callable
from typing import TypeVar, cast

from hostengine.services import Caller, Services

T = TypeVar("T")


class Session:
    def __init__(
        self, services: Services, caller: Caller, send: Callable[[bytes], None], hold: Callable[[int], None]
    ) -> None:
        self.services = services
        self.caller = caller
        self.send = send  # For notifications.
        self.hold = hold  # Counts more bytes of a reply that takes many turns to make, until its command ends.
        self._states: dict[object, object] = {}

    def state(self, kind: Callable[[], T]) -> T:
        """What some commands remember of this client. It is made at its first use."""
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(T, self._states[kind])

"""What a listener needs of a connection, whichever protocol that speaks."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from hostengine.services import Caller


class Accepted(Protocol):
    is_dropped: bool
    has_sent_data: bool

    @property
    def is_idle(self) -> bool:
        """It is among the first to go when the listener is full."""

    @property
    def serves_admin(self) -> bool: ...

    def data_received(self, data: bytes) -> None: ...

    def drop(self) -> None: ...

    def shutdown(self) -> None: ...


Notify = Callable[[Accepted], None]
ConnectDcgm = Callable[[asyncio.Transport, Caller, Notify], Accepted]  # It notifies of its end.
LoadDcgm = Callable[[], Awaitable[ConnectDcgm]]

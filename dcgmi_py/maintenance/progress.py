"""Follows the engine's side of a maintenance, also across a restart of the engine."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from dcgmi_py import Client, types
from dcgmi_py.errors import Unreachable
from dcgmi_py.maintenance import say

RESTART_S = 30  # The command may have restarted the engine.
FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 1


class Progress:
    def __init__(self, client: Client, begun: types.Maintenance) -> None:
        self.latest = begun
        self._client = client
        self._id = begun["id"]
        self._said = ""

    def release(self) -> None:
        self._ask(lambda: self._client.release_maintenance(self._id))

    def finish(self, exit_code: int) -> None:
        self._ask(lambda: self._client.finish_maintenance(self._id, exit_code))

    def wait_while(
        self,
        values: Collection[str],
        seconds: float,
        signals: Sequence[int] = (),
        key: Literal["phase", "step"] = "phase",
    ) -> bool:
        """False if the time has run out, or a signal has come."""
        started = time.monotonic()
        while self.latest[key] in values:
            waited_s = time.monotonic() - started
            if signals or waited_s > seconds:
                return False
            time.sleep(min(max(waited_s / 10, FIRST_PAUSE_S), LONGEST_PAUSE_S))
            self._ask(lambda: self._client.maintenance(self._id))
            self._say_what_it_waits_for()
        return True

    def _say_what_it_waits_for(self) -> None:
        latest = self.latest
        is_for_this_client = latest["step"] in ("command", "check") and latest["phase"] != "preparing"
        if latest["state"] != "waiting" or latest["phase"] == "over" or is_for_this_client:
            return
        if latest["note"] != self._said:
            self._said = latest["note"]
            say(f"Waiting, as {latest['note']}.")

    def _ask(self, request: Callable[[], types.Maintenance]) -> None:
        """Each request is safe to repeat."""
        deadline = time.monotonic() + RESTART_S
        while True:
            try:
                self.latest = request()
                return
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

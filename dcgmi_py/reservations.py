"""A client's side of a reservation: showing the engine its process, and waiting in the queue."""

from __future__ import annotations

import os
import time

from dcgmi_py import Client, Refused, Unreachable
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.kernel_files import read_text
from dcgmi_py.locations import RESERVATION_MEMFD
from dcgmi_py.output import counted, note, timestamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Reservation

POLL_S = 0.5


def this_process() -> dict[str, object]:
    """The `process` of a request. The reservation lasts until this one has ended, and all that inherit its memfd."""
    from dcgmi_py import memfd  # Spares other commands the import of ctypes.

    key = os.urandom(16).hex()
    try:
        memfd.create(RESERVATION_MEMFD + key, flags=0)
    except OSError as error:
        raise Failure(Exit.GENERIC_ERROR, f"cannot open a reservation's memfd: {error.strerror}") from None
    started = int(read_text("/proc/self/stat").rpartition(")")[2].split()[19])
    return {"pid": os.getpid(), "started": started, "key": key}


def wait_for_turn(client: Client, reservation: Reservation, deadline: float) -> Reservation:
    """Returns it once it is held. To leave the queue, this process only has to end. `deadline` is monotonic."""
    shown = None
    while reservation["state"] == "waiting":
        if reservation["place"] != shown:
            shown = reservation["place"]
            reason = f": {reservation['reason']}" if reservation["reason"] else ""
            note(f"waiting at place {shown} in the queue{reason}")
        reservation = _next_state(client, reservation, deadline)
    return reservation


def _next_state(client: Client, last: Reservation, deadline: float) -> Reservation:
    is_engine_away = False
    while True:
        time.sleep(POLL_S)
        try:
            return client.reservation(last["id"])
        except Unreachable as error:
            if time.monotonic() >= deadline:
                raise
            if not is_engine_away:
                note(f"your place is kept until the engine is back: {error}")
            is_engine_away = True
        except Refused as refusal:
            if refusal.code != "unknown_reservation":
                raise
            if time.monotonic() >= deadline:
                reason = last["reason"] or "others were ahead"
                raise Refused(409, "too_few_gpus", f"the time to wait is over: {reason}") from None
            raise Failure(Exit.INSUFFICIENT_SIZE, f"reservation {last['id']} was ended while it waited") from None


def describe(reservation: Reservation) -> str:
    """As in `reserved by ada for pid 7 (python)`."""
    if reservation["state"] == "waiting":
        words = [f"place {reservation['place']} for {counted(reservation['count'], 'GPU')}, asked"]
    else:
        words = ["shared" if reservation["shared"] else "reserved"]
    if reservation["user"]:
        words.append(f"by {reservation['user']}")
    if reservation["pid"]:
        words.append(f"for pid {reservation['pid']}")
    if reservation["program"]:
        words.append(f"({reservation['program']})")
    if reservation["state"] == "held" and reservation["expires"]:
        words.append(f"until {timestamp(reservation['expires'])}")
    return " ".join(words)

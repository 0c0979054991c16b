"""What a GPU was doing over some seconds, and whether it lagged behind its peers. Values in, values out."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

BUSY_PERCENT = 90
QUIET_PERCENT = 1
WAITING_POWER = 0.5  # Of the limit. A kernel that only polls draws little.
FLAT_POWER = 0.03  # Of the limit.
QUIET_BYTES_S = 50e6  # Polling the host's memory is itself some traffic.
MIN_READINGS = 3
SLOWER = 0.9  # Of the peers' clock.
SLOWER_IF_THROTTLED = 0.95
LIKE_POWER = 0.95

# NVML's clock event reasons. The first that applies is the cause.
THROTTLES = {"thermal": 0x20 | 0x40, "power_brake": 0x80, "hw_slowdown": 0x8}
POWER_CAP = 0x4
CLOCKS_SETTING = 0x2
CAUSES = {
    "thermal": "heat holds it down",
    "power_brake": "the power brake holds it down",
    "hw_slowdown": "the hardware has slowed it",
    "power_cap": "it is at its power cap, and draws no more than they do",
    "power_limit": "its power limit was set lower than theirs",
    "clocks_setting": "its clocks were set lower",
    "low_clock": "the driver gives no reason",
}
DELIBERATE = ("power_limit", "clocks_setting")


class Reading(NamedTuple):
    """One second of one GPU. None could not be read."""

    busy_percent: float | None
    memory_percent: float | None
    power_w: float | None
    limit_w: float | None  # As it was set.
    clock_mhz: float | None
    clock_events: int | None
    traffic_bytes_s: float | None  # PCIe and NVLink, both ways.


class Activity(Enum):
    WORKING = auto()
    WAITING = auto()  # A kernel runs, and does nothing.
    MAYBE_WAITING = auto()  # The same, but the traffic cannot be read.
    IDLE = auto()
    UNKNOWN = auto()


class Pace(NamedTuple):
    """Of the seconds in which the GPU was busy."""

    clock_mhz: float
    power_w: float | None
    limit_w: float | None
    clock_events: int  # Those that it had at least half of the time.


class Load(NamedTuple):
    model: str | None
    activity: Activity
    pace: Pace | None


class Lag(NamedTuple):
    cause: str
    message: str


def load_of(model: str | None, readings: Sequence[Reading]) -> Load:
    activity = _activity(readings)
    return Load(model, activity, _pace(readings))


def _activity(readings: Sequence[Reading]) -> Activity:
    busy = _known([each.busy_percent for each in readings])
    traffic = _known([each.traffic_bytes_s for each in readings])
    if not busy:
        return Activity.UNKNOWN
    if max(traffic, default=0) > QUIET_BYTES_S:
        return Activity.WORKING
    if max(busy) <= QUIET_PERCENT:
        return Activity.IDLE
    memory = _known([each.memory_percent for each in readings])
    if min(busy) < BUSY_PERCENT or max(memory, default=0) > QUIET_PERCENT:
        return Activity.WORKING
    power = _known([each.power_w for each in readings])
    limits = _known([each.limit_w for each in readings])
    if not (memory and power and limits):
        return Activity.UNKNOWN
    is_held_down = _usual_events(readings) & (POWER_CAP | sum(THROTTLES.values()))  # So its power says little.
    if is_held_down or max(power) > WAITING_POWER * limits[-1] or max(power) - min(power) > FLAT_POWER * limits[-1]:
        return Activity.WORKING
    return Activity.WAITING if traffic else Activity.MAYBE_WAITING


def _pace(readings: Sequence[Reading]) -> Pace | None:
    from statistics import fmean

    busy = [each for each in readings if (each.busy_percent or 0) >= BUSY_PERCENT]
    clocks = _known([each.clock_mhz for each in busy])
    if not clocks:
        return None
    power = _known([each.power_w for each in busy])
    return Pace(fmean(clocks), fmean(power) if power else None, busy[-1].limit_w, _usual_events(busy))


def _known(values: Sequence[float | None]) -> list[float]:
    """Empty if there are too few to go by."""
    known = [value for value in values if value is not None]
    return known if len(known) >= MIN_READINGS else []


def _usual_events(readings: Sequence[Reading]) -> int:
    masks = (*THROTTLES.values(), POWER_CAP, CLOCKS_SETTING)
    events = [each.clock_events or 0 for each in readings]
    return sum(mask for mask in masks if 2 * sum(bool(each & mask) for each in events) >= len(events))


def lag_of(own: Pace, peers: Sequence[Pace]) -> Lag | None:
    """The peers are busy GPUs of the same model in the same job."""
    from statistics import median

    usual_mhz = median(peer.clock_mhz for peer in peers)
    if own.clock_mhz >= SLOWER_IF_THROTTLED * usual_mhz:
        return None
    cause = next((name for name, mask in THROTTLES.items() if own.clock_events & mask), None)
    if not cause and own.clock_mhz < SLOWER * usual_mhz:
        cause = _other_cause(own, peers)
    if not cause:
        return None
    return Lag(cause, f"ran at {own.clock_mhz:.0f} MHz, and its peers at {usual_mhz:.0f}: {CAUSES[cause]}")


def _other_cause(own: Pace, peers: Sequence[Pace]) -> str | None:
    from statistics import median

    if not own.clock_events & POWER_CAP:
        return "clocks_setting" if own.clock_events & CLOCKS_SETTING else "low_clock"
    limits = [peer.limit_w for peer in peers if peer.limit_w]
    if own.limit_w and limits and own.limit_w < median(limits):
        return "power_limit"
    # One that draws more than its peers has more to do, as the heaviest stage of a pipeline does.
    power = [peer.power_w for peer in peers if peer.power_w]
    return "power_cap" if own.power_w and power and median(power) >= LIKE_POWER * own.power_w else None

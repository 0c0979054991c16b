"""Watches one GPU through NVML while a load runs on it."""

from collections.abc import Iterator
from typing import cast

from dcgmi_py.types import Finding
from hostengine.core.fields import Missing, named
from hostengine.core.records import LINKS, PLACE, Link, Place
from hostengine.core.xids import meaning
from hostengine.modules.diagnostics.findings import ISOLATE, KINDS, TRIAGE, finding
from hostengine.modules.diagnostics.plan import Settings
from hostengine.modules.diagnostics.software import Values, unread

DBE, SBE, REPLAYS = map(named, ("ECC_DBE_VOL_TOTAL", "ECC_SBE_VOL_TOTAL", "PCIE_REPLAY_TOTAL"))
THROTTLED_NS, REMAPPING, REMAP_FAILED = map(named, ("THERMAL_VIOLATION", "ROW_REMAP_PENDING", "ROW_REMAP_FAILED"))
COUNTERS = (DBE, SBE, REPLAYS, THROTTLED_NS, REMAPPING, REMAP_FAILED)
TEMP, MEMORY_TEMP, POWER, CLOCK_EVENTS = map(named, ("GPU_TEMP", "MEMORY_TEMP", "POWER_USAGE", "CLOCKS_EVENT_REASONS"))
GENERATION, WIDTH, POWER_LIMIT = map(named, ("PCIE_LINK_GEN", "PCIE_LINK_WIDTH", "ENFORCED_POWER_LIMIT"))
MAX_TEMP, SLOWDOWN_TEMP, MAX_MEMORY_TEMP = map(named, ("GPU_MAX_OP_TEMP", "SLOWDOWN_TEMP", "MEM_MAX_OP_TEMP"))
MIG = named("MIG_MODE")
SAMPLED = (*COUNTERS, TEMP, MEMORY_TEMP, POWER, CLOCK_EVENTS, GENERATION, WIDTH)
FIELDS = (*SAMPLED, POWER_LIMIT, MAX_TEMP, SLOWDOWN_TEMP, MAX_MEMORY_TEMP, MIG, LINKS.id, PLACE.id)

# The power cap is left out: a stress test is meant to reach it.
SLOWDOWNS = {0x8: "a hardware slowdown", 0x20: "heat (software)", 0x40: "heat (hardware)", 0x80: "the power brake"}
THERMAL = 0x60


class Witness:
    def __init__(self, before: Values, settings: Settings, ignored_clock_events: int) -> None:
        self.before, self._settings, self._ignored = before, settings, ignored_clock_events
        self.xids: set[int] = set()
        self._peaks: dict[int, float] = {}
        self._clock_events = 0

    @property
    def links_up(self) -> list[Link]:
        links = self.before[LINKS.id]
        return [] if isinstance(links, Missing) else [link for link in cast(tuple[Link, ...], links) if link.is_up]

    @property
    def cpus(self) -> tuple[int, ...] | None:
        place = self.before[PLACE.id]
        return None if isinstance(place, Missing) else cast(Place, place).cpus

    @property
    def figures(self) -> dict[str, float]:
        names = {TEMP: "peak_temperature_c", POWER: "peak_power_w"}
        return {name: self._peaks[field] for field, name in names.items() if field in self._peaks}

    def obstacle(self) -> Finding | None:
        """Why the load should not even start."""
        if self.before[MIG] == 1:
            return finding("mig", "MIG is on, so CUDA cannot use the whole GPU")
        target, limit = float(self._settings.get("target_power", 0)), self.before[POWER_LIMIT]
        if not isinstance(limit, str) and target > limit:
            return finding("power_capped", f"the power limit of {limit:g} W is under the target of {target:g} W")
        return None

    def note(self, values: Values) -> None:
        for field in SAMPLED:
            if not isinstance(value := values[field], str):
                self._peaks[field] = max(value, self._peaks.get(field, value))
                self._clock_events |= int(value) if field == CLOCK_EVENTS else 0

    def faults(self) -> Iterator[Finding]:
        settings = self._settings
        for code in sorted(self.xids):
            about = meaning(code)
            kind = KINDS["xid"]._replace(severity=ISOLATE if about.severity == "failure" else TRIAGE)
            yield finding("xid", f"XID {code} ({about.name}) was raised during the test", kind)
        for name, counter, limit, what in (
            ("uncorrected_ecc", DBE, 0, "uncorrected ECC errors"),
            ("corrected_ecc", SBE, settings["max_sbe_errors"], "corrected ECC errors"),
            ("replays", REPLAYS, settings["max_pcie_replays"], "PCIe replays"),
        ):
            if (rise := self._rise(counter)) > float(limit):
                yield finding(name, f"{what} during the test: {rise:g}, where {float(limit):g} are tolerated")
        if self._rise(REMAPPING) or self._rise(REMAP_FAILED):
            yield finding("remapping", "a row of memory went bad during the test")
        for field, what, limits in (
            (TEMP, "GPU", (settings["temperature_max"], self.before[MAX_TEMP], self.before[SLOWDOWN_TEMP])),
            (MEMORY_TEMP, "memory", (self.before[MAX_MEMORY_TEMP],)),
        ):
            highest = next((each for each in limits if each and not isinstance(each, str)), None)
            if highest and self._peaks.get(field, 0) > highest:
                yield finding("hot", f"the {what} reached {self._peaks[field]:g} C, over its limit of {highest:g} C")
        causes = [cause for bit, cause in SLOWDOWNS.items() if bit & self._clock_events & ~self._ignored]
        if not causes and self._rise(THROTTLED_NS) and not self._ignored & THERMAL:
            causes = ["heat"]
        if causes:
            yield finding("throttled", f"the clocks were held down during the test by {' and '.join(causes)}")

    def shortfalls(self, after: Values) -> Iterator[Finding]:
        """What a load that ran to its end should have reached."""
        settings = self._settings
        yield from unread({field: after[field] for field in SAMPLED if isinstance(after[field], Missing)})
        yield from unread({field: self.before[field] for field in COUNTERS if not isinstance(after[field], Missing)})
        if "target_power" in settings:
            target, peak = settings["target_power"] or self.before[POWER_LIMIT], self._peaks.get(POWER)
            if peak is None or isinstance(target, str):
                yield finding("unread", "the GPU does not report its power, or its limit")
            elif peak < (needed := target * float(settings["target_power_min_ratio"])):
                yield finding("low_power", f"the power reached {peak:.0f} W, and should reach {needed:.0f} W")
        for name, field, key, what in (
            ("old_link", GENERATION, ".min_pci_generation", "generation"),
            ("narrow_link", WIDTH, ".min_pci_width", "width"),
        ):
            needed = max((float(value) for each, value in settings.items() if each.endswith(key)), default=0)
            if needed > 1 and field not in self._peaks:
                yield finding("unread", f"the GPU does not report its PCIe {what}")
            elif self._peaks.get(field, needed) < needed:
                yield finding(name, f"the PCIe {what} is {self._peaks[field]:g}, under the minimum of {needed:g}")
        if len(self.links_up) < (expected := float(settings.get("gpu_nvlinks_expected_up", 0))):
            yield finding("links_missing", f"{len(self.links_up)} NVLinks are up, where {expected:g} are expected")

    def _rise(self, counter: int) -> float:
        start = self.before[counter]
        return 0 if isinstance(start, str) else max(0, self._peaks.get(counter, start) - start)

"""Ports and NVSwitches: which are listed and by what name, what is remembered of them, and what health says."""

from collections import Counter

from tests.model.model.refusals import require

# The devices go by their PCI addresses. Each adapter has one port.
ADAPTERS = ("0000:40:00.0", "0000:41:00.0")
SWITCHES = ("0000:05:00.0", "0000:06:00.0")
FAILURE_AFTER_S = 8  # The site's own limit for a port that is down.
BOOT_GRACE_S = 300
FLAPPING_DROPS = 3
NOTICE_S = 12  # A watch judges them every 5 s, and a switch twice.


def is_port(name):
    return name.startswith("port:")


def is_switch(name):
    return name.startswith("nvswitch:")


class Entities:
    """A port is up if it is active, and a switch if its driver has it."""

    def __init__(self):
        # These outlast a reboot.
        self.remembered = set()
        self.names = {address: f"nvswitch:{address}" for address in SWITCHES}
        self._kernel_names = {}  # The last that each adapter had.
        self._have_been_up = set()
        self._drops = Counter()

    def boot(self, booted_at):
        self._booted_at = booted_at
        self._down_since = {}
        self._up_in_this_boot, self._lost_link = set(), set()

    def start(self):
        self.seen = None  # Whether each is up, as of the last scan.
        self.listed = {}  # Each one's state, by its name.

    def scan(self, seen, kernel_names, now):
        self.seen = dict(seen)
        up = {device for device, is_up in seen.items() if is_up}
        self.remembered |= up | seen.keys() & set(SWITCHES)
        self._have_been_up |= up
        for device in self.remembered - up:
            self._down_since.setdefault(device, now)
        for device in up:
            self._down_since.pop(device, None)
            if device in self._lost_link and device in self._up_in_this_boot and not self._is_booting(now):
                self._drops[device] += 1
        self._lost_link = (self._lost_link | self.remembered & seen.keys()) - up
        self._up_in_this_boot |= up
        self._rename(kernel_names)
        self.listed = {self.names[each]: "ok" if each in seen else "lost" for each in self.remembered | seen.keys()}

    def _rename(self, kernel_names):
        """A port's past follows it to its new name. One that is missing is told apart if another has its name."""
        self._kernel_names |= kernel_names
        taken = set()
        for adapter in [*kernel_names, *sorted(self.missing - set(SWITCHES), key=self.names.get)]:
            name = self._kernel_names[adapter]
            self.names[adapter] = f"port:{name}@{adapter}/1" if name in taken else f"port:{name}/1"
            taken.add(name)

    def forget(self, name):
        device = next((each for each in self.remembered if self.names[each] == name), None)
        require(device, "conflict")
        if self.listed.get(name) == "lost":
            del self.listed[name]
        for devices in (self.remembered, self._have_been_up, self._up_in_this_boot, self._lost_link):
            devices.discard(device)
        for by_device in (self._drops, self._down_since):
            by_device.pop(device, None)

    @property
    def remembered_names(self):
        return {self.names[device] for device in self.remembered}

    @property
    def missing(self):
        return self.remembered - self.seen.keys()

    @property
    def are_well(self):
        return self.seen is not None and all(self.seen.get(device) for device in self.remembered)

    def is_up(self, name):
        return next(is_up for device, is_up in self.seen.items() if self.names[device] == name)

    def number(self, name):
        """DCGM's, among those of its kind."""
        kind = (each for each in self.listed if is_port(each) == is_port(name))
        return sorted(kind, key=lambda each: (len(each), each)).index(name)

    def lapses(self, incidents, is_watched, has_driver, now):
        """Given each incident's entity, rule and severity. That one is missing shows without a watch."""
        if self.seen is None:
            return
        missing = {self.names[device] for device in self.missing}
        expected = {(name, "missing", "failure") for name in missing}
        if is_watched:
            expected.update(self._judged(has_driver, now))
        # What cannot be checked any more is not taken back.
        found = {each for each in incidents if each[1] == "missing" or (is_watched and each[0] not in missing)}
        for each in expected ^ found:
            limit_s = 1 if each[1] == "missing" else NOTICE_S
            yield limit_s, "an incident is lacking" if each in expected else "an incident is untrue", *each

    def _judged(self, has_driver, now):
        for device, is_up in self.seen.items():
            name = self.names[device]
            if device in ADAPTERS and self._drops[device] >= FLAPPING_DROPS:
                yield name, "port_flapping", "failure"
            if is_up or device not in self._have_been_up:
                continue
            if device in ADAPTERS:
                has_lasted = now - self._down_since[device] >= FAILURE_AFTER_S and not self._is_booting(now)
                yield name, "port_down", "failure" if has_lasted else "warning"
            elif has_driver:
                yield name, "nvswitch_unbound", "failure"

    def _is_booting(self, now):
        return now - self._booted_at < BOOT_GRACE_S

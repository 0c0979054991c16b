"""What docs/hotplug.md promises of GPUs, their groups and their values.

The promises leave open *when* a card is tried and found well or sick. So the model takes that, and the driver's state,
from the engine, and bounds.py holds both against the truth. All else it works out for itself.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from tests.model.model.callers import Owner
from tests.model.model.entities import Entities, is_port, is_switch

ALL_GPUS, ALL_SWITCHES = BUILT_IN = 0, 1
TEMP, PORT_STATE, SWITCH_BOUND = 150, 8200, 8300
HISTORY_S = 30
FATAL_XIDS = (79, 62)  # The first needs a reboot, and the second a reset.


class Slot(NamedTuple):
    driver: str | None
    stay: int | None  # Each bind to nvidia begins another.
    is_leaving: bool


class Reading(NamedTuple):
    time: float
    value: float
    interval_s: float


@dataclass
class Gpu:
    id: int
    slot: str
    uuid: str | None = None
    stay: int | None = None  # None while it is detached.
    state: str = "detached"
    reason: str | None = None  # Why it is detached.


class Watch(NamedTuple):
    group: int
    field: int
    interval_s: float
    owner: Owner
    is_by_field: bool


class Model:
    def __init__(self, expected_gpus, is_all_watched):
        # These outlast a restart.
        self.expected_gpus = expected_gpus
        self.is_all_watched = is_all_watched  # Every entity's health, as with a scheduler.
        self.entities = Entities()
        self.is_driver_detached = False
        self.groups = {}  # The UUIDs and the other entities' names in each, pending or not.
        self.removed = set()  # The group and the UUID of each member that a detach took out.
        self.watches = {}
        self.policies, self.health = {}, {}  # The conditions and the systems, by group.
        self.remembered = {}  # The UUID last seen in each slot that has held a card.
        self.taken = set()  # The slots whose card has had a driver since the module was loaded, or came later.
        self.xids = {}  # When each was last raised, by stay and code.
        self.resets = {}  # By slot: the card's UUID, and the groups that it gets back.

    def boot(self, booted_at):
        self.entities.boot(booted_at)
        self.is_driver_detached, self.taken = False, set()
        self._owed = set()  # The group and the UUID of each member that left the bus in a reset.
        self.gpus, self._awaited = {}, []
        self._numbers = None  # The id that each slot has for its next card.
        self._last_opened = {}  # The UUID, by slot.

    def start(self):
        self.entities.start()
        self.is_attaching = False
        self.driver = "waiting"
        self.module = None
        self.slots, self.bound = {}, {}  # As of the last poll: every card, and the stay of each bound one.
        for gpu in self.attached:  # They are listed again once it is clear what has become of them.
            self._awaited.append(self.gpus.pop(gpu.id))
            gpu.stay, gpu.state, gpu.reason = None, "detached", None
        self.cache = {}  # The readings, by stay and field.
        self._uuids = {}  # By stay, once NVML has opened the card.

    # What the engine is told.

    def poll(self, slots, module):
        if module != "live":
            self.taken = {name for name, slot in slots.items() if slot.driver == "vfio-pci"}
        else:
            self.taken |= {name for name, slot in slots.items() if slot.driver or slot.is_leaving}
            self.taken |= slots.keys() - self.slots.keys() if self.module == "live" else set()
        self.module = module
        self.slots = slots
        self.bound = {name: slot.stay for name, slot in slots.items() if slot.stay is not None}
        self.remembered = dict.fromkeys(slots) | self.remembered

    def open(self, slot, uuid):
        self._uuids[self.bound[slot]] = uuid

    def read(self, slot, values, now):
        for field, interval_s in self.wanted(slot).items():
            if field in values:
                readings = self.cache.setdefault((self.bound[slot], field), [])
                readings.append(Reading(now, values[field], interval_s))
                del readings[: -5 * HISTORY_S]

    def follow(self, driver, states, tried, resetting):
        """Take the driver's state, that of each slot's attached GPU, and the slots that are tried or being reset."""
        self.driver = driver
        for slot in resetting - self.resets.keys():
            uuid = self.remembered[slot]
            self.resets[slot] = uuid, {(group, uuid) for group, members in self.groups.items() if uuid in members}
        opened = {slot: uuid for slot in tried if (uuid := self._uuids.get(self.bound.get(slot)))}
        self._last_opened |= opened
        for gpu in list(self._awaited):
            if (
                self.is_driver_detached
                or gpu.slot in tried
                or gpu.slot not in self.bound
                or gpu.uuid in opened.values()
            ):
                self._awaited.remove(gpu)
                self.gpus[gpu.id] = gpu
        for gpu in self.attached:
            is_another = gpu.uuid and opened.get(gpu.slot, gpu.uuid) != gpu.uuid
            is_another = is_another or (gpu.slot not in opened and gpu.uuid in opened.values())
            if self.is_detach_requested or self.bound.get(gpu.slot) != gpu.stay or is_another:
                self._detach(gpu)
        stayed = {gpu.uuid for gpu in self.attached}
        for slot, state in sorted(states.items()):
            assert slot in self.bound, "a card that is not bound is attached"
            assert not self.is_detach_requested, "a GPU is attached in spite of the latch"
            self._attach(slot, state, opened)
        self.gpus = dict(sorted(self.gpus.items()))
        for gpu in self.gpus.values():
            if gpu.stay is None:
                gpu.reason = self._why_detached(gpu)
        if self.is_settled and not self.is_driver_detached:
            # A card that cannot be opened may be the member that its slot held, so that one stays pending.
            found = {self.remembered[slot] for slot in self.bound}
            members = {member for members in self.groups.values() for member in members if member.startswith("GPU-")}
            self._remove(members - found)
        if self.resets or self._owed:
            self._rejoin(resetting, stayed)
        wanted = {(stay, field) for slot, stay in self.bound.items() for field in self.wanted(slot)}
        self.cache = {key: readings for key, readings in self.cache.items() if key in wanted}

    def _rejoin(self, resetting, stayed):
        """A reset costs a GPU none of its groups."""
        present = {gpu.uuid for gpu in self.attached}
        for slot, (uuid, memberships) in list(self.resets.items()):
            if uuid in present - stayed:
                self._put_back(memberships)
            if slot not in resetting:
                del self.resets[slot]
                if uuid in {self.remembered[slot] for slot in self.bound}:
                    self._put_back(memberships)
                else:
                    self._owed |= memberships
        if not self.is_driver_detached:
            back = {each for each in self._owed if each[1] in present - {uuid for uuid, _ in self.resets.values()}}
            self._put_back(back & self.removed)
            self._owed -= back

    def _put_back(self, memberships):
        self.removed -= memberships
        for group, uuid in memberships:
            self.groups.get(group, set()).add(uuid)

    def _remove(self, gone):
        self.removed |= {(group, uuid) for group, members in self.groups.items() for uuid in members & gone}
        self.groups = {group: members - gone for group, members in self.groups.items()}

    def _detach(self, gpu):
        if not self.is_driver_detached:
            self._remove({gpu.uuid})
        gpu.stay, gpu.state, gpu.reason = None, "detached", "requested" if self.is_driver_detached else "unbound"

    def _attach(self, slot, state, opened):
        uuid = opened.get(slot)
        known = next((gpu for gpu in self.gpus.values() if uuid and gpu.uuid == uuid), None)
        nameless = next((gpu for gpu in self.gpus.values() if not gpu.uuid and gpu.slot == slot), None)
        if known and nameless:
            del self.gpus[nameless.id]
        if not uuid and not nameless and self._last_opened.get(slot) not in (None, *opened.values()):
            known = next((g for g in self.gpus.values() if (g.slot, g.uuid) == (slot, self._last_opened[slot])), None)
            uuid = known and known.uuid
        if not (gpu := known or nameless):
            gpu = Gpu(self._new_id(slot), slot)
            self.gpus[gpu.id] = gpu
        gpu.slot, gpu.uuid, gpu.stay, gpu.state = slot, uuid, self.bound[slot], state
        if uuid:
            self.remembered = {name: None if old == uuid else old for name, old in self.remembered.items()}
            self.remembered[slot] = uuid

    def _new_id(self, slot):
        if self._numbers is None:
            kept = {name for name, uuid in self.remembered.items() if uuid or name not in self.slots}
            self._numbers = {name: number for number, name in enumerate(sorted({*kept, *self.bound}))}
            self._ids = count(len(self._numbers))
        return self._numbers.pop(slot) if slot in self._numbers else next(self._ids)

    # What clients see.

    @property
    def is_detach_requested(self):
        return self.is_driver_detached and not self.is_attaching

    @property
    def attached(self):
        return [gpu for gpu in self.gpus.values() if gpu.stay is not None]

    @property
    def is_settled(self):
        return self.driver == "attached" and len(self.attached) == len(self.bound)

    def in_slot(self, slot):
        return next((gpu for gpu in self.gpus.values() if gpu.slot == slot and gpu.stay is not None), None)

    def _why_detached(self, gpu):
        if gpu.uuid and self._last_opened[gpu.slot] != gpu.uuid:
            return "replaced"
        if gpu.slot not in self.slots:
            return "vanished"
        if self.slots[gpu.slot].driver == "vfio-pci":
            return "vfio-pci"
        # The docs leave open which of two reasons wins. An unbind during the latch shows only once that is lifted.
        was_requested, is_bound = gpu.reason == "requested", gpu.slot in self.bound
        is_requested = (
            was_requested or is_bound
            if self.is_driver_detached
            else was_requested and is_bound and not self.in_slot(gpu.slot)
        )
        return "requested" if is_requested else "unbound"

    def members(self, group):
        return [gpu for gpu in self.attached if group == ALL_GPUS or gpu.uuid in self.groups.get(group, ())]

    def others(self, group):
        """Its ports and switches. One that is missing stays, so that the group's health shows that."""
        listed = self.entities.listed.keys()
        return set(filter(is_switch, listed)) if group == ALL_SWITCHES else listed & self.groups.get(group, set())

    def has_any(self, group):
        return self.members(group) or self.others(group)

    def pending(self, group):
        return self.groups.get(group, set()) - {gpu.uuid for gpu in self.attached} - self.entities.listed.keys()

    def interval(self, name):
        """At which clients have a port's state read, or a switch's. A watch on all GPUs covers every entity."""
        field = PORT_STATE if is_port(name) else SWITCH_BOUND
        watches = (watch for watch in self.watches.values() if watch.field == field)
        return min((w.interval_s for w in watches if w.group == ALL_GPUS or name in self.others(w.group)), default=None)

    def wanted(self, slot):
        """The interval of each field on a bound card. The exporter reads the temperature each second."""
        if self.is_detach_requested:
            return {}
        gpu, intervals = self.in_slot(slot), {TEMP: 1}
        for group, field, interval_s, *_ in self.watches.values():
            is_covered = group == ALL_GPUS or (gpu and gpu.uuid in self.groups.get(group, ()))
            if is_covered and field not in (PORT_STATE, SWITCH_BOUND):
                intervals[field] = min(interval_s, intervals.get(field, interval_s))
        return intervals

    def last(self, gpu, field):
        return self.cache.get((gpu.stay, field), [None])[-1]

    def value(self, gpu, field, now):
        """None if there is none to serve. "Its interval" is taken to be the one that the value was read at."""
        last = self.last(gpu, field)
        return last.value if last and gpu.state == "ok" and now - last.time < max(5, 3 * last.interval_s) else None

    def history(self, gpu, field, now):
        """Of a field that is watched each second: the first reading of each."""
        firsts = {time // 1: (time, value) for time, value, _ in reversed(self.cache.get((gpu.stay, field), []))}
        return sorted(sample for sample in firsts.values() if sample[0] >= now - HISTORY_S)

    def node_failures(self, is_loading):
        failures = {f"slot_empty:{slot}" for slot in self.remembered if slot not in self.slots}
        if not self.is_driver_detached:
            if sum(slot.driver in ("nvidia", "vfio-pci") for slot in self.slots.values()) < self.expected_gpus:
                failures.add("too_few_gpus")
            if self.module == "live":
                unbound = {name for name, slot in self.slots.items() if not slot.driver}
                failures |= {f"card_unbound:{name}" for name in unbound - self.taken}
            if self.bound and self.driver != "attached" and not is_loading:
                failures.add("driver_unusable")
        return failures

    def incidents(self, group, now):
        """Those of the group's GPUs that show at once. XID 63 is a warning on memory, and 13 a job's own."""
        back = (gpu for gpu in self.attached if (group, gpu.uuid) in self.removed)
        found = {(gpu.id, f"left_group:{group}", "warning") for gpu in back}
        if any(of == group and uuid not in self.remembered.values() for of, uuid in self.removed):
            found.add((None, f"left_group:{group}", "warning"))
        for gpu in self.members(group):
            if gpu.state != "ok":
                found.add((gpu.id, "no_answer", "failure"))
            found |= {(gpu.id, f"xid_{code}", "failure") for code in FATAL_XIDS if (gpu.stay, code) in self.xids}
            if "memory" in self.health[group] and now - self.xids.get((gpu.stay, 63), -3600) <= 3600:
                found.add((gpu.id, "xid_63", "warning"))
        return found

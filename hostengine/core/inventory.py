"""The GPUs that the engine has seen, and their ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hostengine.core.boot import Ids, KnownGpu
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.host import Binding, Host
from hostengine.core.messages import Identity
from hostengine.core.notices import Detail, Notice
from hostengine.core.sessions import CardStatus


@dataclass(eq=False)
class Gpu:
    id: int
    binding: Binding  # The latest one, if it is detached.
    identity: Identity | None = None  # None until NVML has opened it.
    state: State = State.DETACHED
    reason: str | None = None
    is_displaced: bool = False  # Another card has had its slot since.

    @property
    def entity(self) -> Entity:
        """The slot's key belongs to the card that is in it, or was there last."""
        return Entity(GPU, f"{self.binding.bus_id}/{self.id}") if self.is_displaced else self.binding.entity

    @property
    def uuid(self) -> str | None:
        return self.identity.uuid if self.identity else None

    @property
    def title(self) -> str:
        return f"GPU {self.id} ({self.binding.bus_id})"

    @property
    def label(self) -> str:
        return f"gpu:{self.id}"

    @property
    def is_attached(self) -> bool:
        return self.state is not State.DETACHED

    def notice(self, kind: str, text: str, **data: Detail) -> Notice:
        return Notice(kind, f"{self.title} {text}", self.id, self.uuid, data, self.entity)


class Inventory:
    def __init__(self, notices: list[Notice], stored: Ids) -> None:
        known = [Gpu(g.id, Binding(g.bus_id, g.inode), g.identity, reason=g.reason) for g in stored.gpus]
        self.gpus = {gpu.id: gpu for gpu in known if gpu.reason}  # In id order.
        self.attached: list[Gpu] = []  # Likewise.
        self.awaited = [gpu for gpu in known if not gpu.reason]  # Attached before the restart, and not tried since.
        self._sick = {gpu.id for gpu in stored.gpus if gpu.is_sick}  # Before the restart.
        self._reserved = dict(stored.reserved)
        self._given = stored.given
        # The UUID last seen in each slot.
        self._occupants = {gpu.binding.bus_id: gpu.uuid for gpu in known if gpu.reason != "replaced"}
        self._notices = notices
        self._mark_displaced()

    @property
    def stored(self) -> Ids:
        def known(gpu: Gpu) -> KnownGpu:
            reason = None if gpu.is_attached else gpu.reason
            is_sick = gpu.state in (State.LOST, State.HUNG) or (gpu in self.awaited and gpu.id in self._sick)
            return KnownGpu(gpu.id, gpu.binding.bus_id, gpu.binding.inode, gpu.identity, reason, is_sick)

        gpus = sorted([*self.gpus.values(), *self.awaited], key=lambda gpu: gpu.id)
        return Ids(tuple(map(known, gpus)), dict(self._reserved), self._given)

    def in_slot(self, bus_id: str) -> Gpu | None:
        """The GPU that is in a slot, or was there last. A slot may have had several."""
        found = [gpu for gpu in self.gpus.values() if gpu.binding.bus_id == bus_id]
        if len(found) == 1:
            return found[0]
        return max(found, key=lambda gpu: (gpu.is_attached, gpu.reason != "replaced", gpu.id), default=None)

    def with_uuid(self, uuid: str) -> Gpu | None:
        found = (gpu for gpu in self.gpus.values() if gpu.uuid == uuid)
        return max(found, key=lambda gpu: (gpu.is_attached, gpu.id), default=None)

    def update(
        self, statuses: Mapping[Binding, CardStatus], host: Host, latched: bool, remembered: Iterable[str]
    ) -> list[Gpu]:
        """Bring the list in line with what NVML has shown. Returns the GPUs that have just detached.

        The `remembered` slots keep their numbers at a boot, also those that have no GPU now.
        """
        tried = {binding: status for binding, status in statuses.items() if status.state}
        opened = {binding.bus_id: status.identity.uuid for binding, status in tried.items() if status.identity}
        self._occupants |= opened
        untried = set() if latched else {binding.bus_id for binding in statuses.keys() - tried.keys()}
        decided = [gpu for gpu in self.awaited if gpu.binding.bus_id not in untried or gpu.uuid in opened.values()]
        self.awaited = [gpu for gpu in self.awaited if gpu not in decided]
        self._list(decided)

        departed = [gpu for gpu in self.attached if not _is_same(gpu, tried.get(gpu.binding), opened)]
        for gpu in departed:
            gpu.state = State.DETACHED
            gpu.reason = "requested" if latched else None
        for gpu in self.gpus.values():
            if not gpu.is_attached:
                gpu.reason = self._why_detached(gpu, host, latched, statuses)
        self._tell_detached(departed)

        # New ids wait for the last card, or they would follow the order in which threads happen to finish.
        is_complete = len(tried) == len(statuses)
        if tried and is_complete and not self._given:
            slots = _in_nvml_order(tried, remembered)
            self._reserved = {bus_id: number for number, bus_id in enumerate(slots)}
            self._given = len(slots)
        bindings = {binding.bus_id: binding for binding in tried}
        for binding in (bindings[bus_id] for bus_id in _in_nvml_order(tried)):
            known = self._recognise(binding, tried[binding], opened)
            if known or is_complete:
                self._apply(known or self._enrol(binding), binding, tried[binding])
        self._tell_detached([gpu for gpu in decided if not gpu.is_attached and gpu.id in self.gpus])
        self._mark_displaced()
        self.attached = [gpu for gpu in self.gpus.values() if gpu.is_attached]
        return departed

    def _mark_displaced(self) -> None:
        awaited_slots = {gpu.binding.bus_id for gpu in self.awaited}
        for gpu in self.gpus.values():
            bus_id = gpu.binding.bus_id
            gpu.is_displaced = not gpu.is_attached and (bus_id in awaited_slots or self.in_slot(bus_id) is not gpu)

    def _tell_detached(self, gpus: list[Gpu]) -> None:
        self._notices += [gpu.notice("gpu_detached", f"detached: {gpu.reason}", reason=gpu.reason) for gpu in gpus]

    def _list(self, gpus: list[Gpu]) -> None:
        if gpus:
            self.gpus = dict(sorted((self.gpus | {gpu.id: gpu for gpu in gpus}).items()))

    def _recognise(self, binding: Binding, status: CardStatus, opened: Mapping[str, str]) -> Gpu | None:
        gpus = self.gpus.values()
        in_slot = [gpu for gpu in gpus if gpu.binding.bus_id == binding.bus_id]
        stand_in = next((gpu for gpu in in_slot if not gpu.uuid), None)
        if not status.identity:  # It is taken for the card that the slot held, unless that one is elsewhere.
            held = self._occupants.get(binding.bus_id)
            return stand_in or next((gpu for gpu in in_slot if gpu.uuid == held and held not in opened.values()), None)
        twins = (gpu for gpu in gpus if gpu.uuid == status.identity.uuid)
        known = next((gpu for gpu in twins if gpu.binding == binding or not gpu.is_attached), None)
        if known and stand_in:
            del self.gpus[stand_in.id]
            self._notices.append(stand_in.notice("gpu_identified", f"turns out to be GPU {known.id}", id=known.id))
        return known or stand_in

    def _enrol(self, binding: Binding) -> Gpu:
        gpu = Gpu(self._reserved.pop(binding.bus_id, self._given), binding)
        self._given = max(self._given, gpu.id + 1)
        self._list([gpu])
        return gpu

    def _apply(self, gpu: Gpu, binding: Binding, status: CardStatus) -> None:
        before = gpu.state
        if gpu.identity and gpu.binding != binding:  # Its numbers went with the old binding.
            gpu.identity = gpu.identity._replace(nvml_index=None, minor=None)
        gpu.binding = binding
        gpu.identity = status.identity or gpu.identity
        gpu.state = status.state or before
        gpu.reason = status.reason
        gpu.is_displaced = False
        if gpu.state is State.DETACHED:  # It is out of reach.
            return
        if before is State.DETACHED:
            self._notices.append(gpu.notice("gpu_attached", "attached"))
        if gpu.state is not before and gpu.state is not State.OK:
            self._notices.append(gpu.notice(f"gpu_{gpu.state}", f"is {gpu.state}: {gpu.reason}", reason=gpu.reason))
        elif gpu.state is not before and before is not State.DETACHED:
            self._notices.append(gpu.notice("gpu_recovered", "answers again"))

    def _why_detached(self, gpu: Gpu, host: Host, latched: bool, statuses: Mapping[Binding, CardStatus]) -> str:
        bus_id = gpu.binding.bus_id
        if gpu.uuid and self._occupants.get(bus_id) != gpu.uuid:
            return "replaced"
        if bus_id not in host.cards:
            return "vanished"
        if host.cards[bus_id] == "vfio-pci":
            return "vfio-pci"
        status = next((status for binding, status in statuses.items() if binding.bus_id == bus_id), None)
        was_requested = gpu.reason == "requested"
        if latched:
            return "requested" if was_requested or status else "unbound"
        return "requested" if was_requested and status and not status.state else "unbound"


def _is_same(gpu: Gpu, status: CardStatus | None, opened: Mapping[str, str]) -> bool:
    if not status or status.state is State.DETACHED:
        return False
    if not status.identity:
        return gpu.uuid not in opened.values()
    return gpu.uuid in (None, status.identity.uuid)


def _in_nvml_order(statuses: Mapping[Binding, CardStatus], others: Iterable[str] = ()) -> list[str]:
    """Their bus ids, sorted by NVML's index. A slot whose index is unknown keeps its place on the bus."""
    indexes = {b.bus_id: f.identity.nvml_index for b, f in statuses.items() if f.identity}
    known = {bus_id: index for bus_id, index in indexes.items() if index is not None}
    by_index = iter(sorted(known, key=known.__getitem__))
    slots = sorted({*others, *(binding.bus_id for binding in statuses)})
    return [next(by_index) if bus_id in known else bus_id for bus_id in slots]

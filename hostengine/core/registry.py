"""Every known entity, whichever collector has found it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hostengine.core.description import Description
from hostengine.core.entity import Entity, State
from hostengine.core.host import Binding
from hostengine.core.instances import Instance, Instances
from hostengine.core.inventory import Gpu, Inventory


class Found(NamedTuple):
    """An entity that a collector has found."""

    entity: Entity
    state: State = State.OK
    reason: str | None = None
    must_stay: bool = False  # From now on it is remembered, and its absence is a failure.
    model: str | None = None
    keeps_best: bool = False  # Its best values are remembered, even if it may go.
    below: frozenset[str] = frozenset()  # The addresses that are reached through it. They are remembered with it.
    is_steady: bool = True  # If not, this scan's values do not raise its best ones.


class Registry:
    def __init__(self, boot_id: str, inventory: Inventory, instances: Instances) -> None:
        self.found: Mapping[str, list[Found]] = {}  # By collector. NVML's entities are in the inventory.
        self.known: list[Description] = []  # Each GPU is followed by its instances.
        self.present: list[Entity] = []
        self.sound: set[Entity] = set()  # Those that answer, without MIG instances.
        self.gpus: dict[Entity, Gpu] = {}
        self.instances: dict[Entity, Instance] = {}
        self._boot_id = boot_id
        self.inventory = inventory
        self.layouts = instances
        self._descriptions: dict[Entity, Description] = {}
        self._collectors: dict[Entity | None, str] = {}
        self._indexed: object = None
        self.update()

    def update(self) -> None:
        inventory = self.inventory
        self.gpus = {gpu.entity: gpu for gpu in (*inventory.gpus.values(), *inventory.awaited)}
        self.instances = {instance.entity: instance for instance in self.layouts}
        self.known = []
        for gpu in inventory.gpus.values():
            self.known.append(self._of_gpu(gpu))
            self.known += map(self._of_instance, self.layouts.of.get(gpu, ()))
        for _, found in sorted(self.found.items()):  # Not in the order in which the collectors happened to finish.
            self.known += map(self._of_found, found)
        self.present = [known.entity for known in self.known if known.is_attached]
        awaited = map(self._of_gpu, inventory.awaited)
        self._descriptions = {each.entity: each for each in (*self.known, *awaited)}
        self.sound = {entity for entity, each in self._descriptions.items() if each.state is State.OK}
        self.sound -= self.instances.keys()

    def describe(self, entity: Entity) -> Description:
        """One that is not known counts as detached."""
        return self._descriptions.get(entity) or self._of_found(Found(entity, State.DETACHED, "vanished"))

    def collector_of(self, entity: Entity | None) -> str | None:
        """The one whose latest scan lists it, even as detached or missing."""
        if self._indexed is not self.found:  # It is replaced, and never changed.
            self._indexed = self.found
            self._collectors = {each.entity: name for name, found in self.found.items() for each in found}
        return self._collectors.get(entity)

    def with_members(self, members: Iterable[str]) -> list[Entity]:
        wanted = set(members)
        return [known.entity for known in self.known if known.is_attached and known.member in wanted]

    def binding_id(self, binding: Binding) -> str:
        """It stays the same across a restart of the engine, and changes with a rebind or a reboot."""
        return f"{self._boot_id}/{binding.bus_id}/{binding.inode}"

    def _of_gpu(self, gpu: Gpu) -> Description:
        binding_id = self.binding_id(gpu.binding)
        return Description(
            gpu.entity, gpu.label, gpu.title, gpu.uuid, gpu.state, gpu.reason, binding_id, gpu.id, gpu.uuid
        )

    def _of_instance(self, instance: Instance) -> Description:
        whole = self._of_gpu(instance.gpu)
        return whole._replace(entity=instance.entity, name=instance.label, title=instance.label, member=instance.member)

    def _of_found(self, found: Found) -> Description:
        path = found.entity.path
        return Description(found.entity, path, path, path, found.state, found.reason, self._boot_id)

"""The node, the driver, the entities and the slots."""

from functools import partial
from typing import Annotated

from pydantic import Field

from dcgmi_py import types
from dcgmi_py.version import __version__
from hostengine.core import changes, limits
from hostengine.core.definitions import Definitions
from hostengine.core.inventory import Gpu
from hostengine.core.names import dcgm_numbers
from hostengine.core.node import Node
from hostengine.core.problems import missing_gpus
from hostengine.services.callers import Caller
from hostengine.services.inputs import require_valid
from hostengine.services.service import Service

LeaseWait = Annotated[float, Field(ge=0, le=limits.WAIT_S)]


class NodeService(Service):
    async def get_node(self, caller: Caller) -> types.Node:
        engine = self._engine
        node = self._node
        problems = [
            types.Problem(
                kind=problem.kind,
                message=problem.text,
                pci_bus_id=problem.bus_id,
                acknowledged=self._modules.health.is_acknowledged(problem),
            )
            for problem in node.problems
        ]
        return types.Node(
            hostname=engine.about.hostname,
            engine_version=__version__,
            engine_started=engine.about.started,
            socket=engine.about.socket,
            simulated=engine.about.simulated,
            expected_gpus=node.expected_gpus,
            missing_gpus=missing_gpus(node.problems),
            problems=problems,
            storage_error=engine.state_writer.trouble,
            damaged_files=engine.state_writer.database.set_aside,
            kernel_log_error=engine.kernel_log.error,
        )

    async def get_driver(self, caller: Caller) -> types.Driver:
        return _driver_view(self._node)

    async def detach_driver(self, caller: Caller, wait_s: float, restore: bool = False) -> types.Driver:
        """`wait_s` is how long a multi-node diagnostic may delay it. If the client leaves meanwhile, it is dropped."""
        require_valid("wait_s", wait_s, LeaseWait)
        await self._modules.latch.detach(wait_s, partial(has_hung_up, caller), restore)
        self._modules.maintenances.note_plain_detach()
        return _driver_view(self._node)

    async def attach_driver(self, caller: Caller, wait_s: float) -> types.Driver:
        require_valid("wait_s", wait_s, LeaseWait)
        await self._modules.latch.attach(wait_s, partial(has_hung_up, caller))
        self._modules.maintenances.wake()
        return _driver_view(self._node)

    async def list_entities(self, caller: Caller) -> list[types.EntityEntry]:
        entries = []
        numbers = dcgm_numbers(self._node.registry)
        for known in self._node.known:
            parent = known.entity.parent
            entry = types.EntityEntry(
                name=known.name,
                kind=known.entity.kind,
                parent=self._node.describe(parent).name if parent else None,
                state=known.state.value,
                reason=known.reason,
                dcgm_number=numbers.get(known.entity),
            )
            entries.append(entry)
        return entries

    async def forget_entity(self, caller: Caller, entity: str) -> None:
        await self._engine.change(lambda node: changes.forget_entity(node, entity))

    async def list_gpus(self, caller: Caller) -> list[types.Gpu]:
        return [_gpu_view(gpu) for gpu in self._node.inventory.gpus.values()]

    async def get_gpu(self, caller: Caller, gpu: str) -> types.Gpu:
        return _gpu_view(self._find_gpu(gpu))

    async def list_instances(self, caller: Caller) -> list[types.Instance]:
        return [
            types.Instance(
                entity=instance.label,
                parent=(instance.parent or instance.gpu).label,
                gpu=instance.gpu.id,
                nvml_gpu_instance=instance.nvml_ids[0],
                nvml_compute_instance=instance.nvml_ids[1] if instance.parent else None,
                profile=instance.profile,
                uuid=instance.uuid,
            )
            for instance in self._node.instances
        ]

    async def list_slots(self, caller: Caller) -> list[types.Slot]:
        return [slot_view(self._node, bus_id) for bus_id in sorted(self._node.definitions.slots)]

    async def forget_slot(self, caller: Caller, bus_id: str) -> None:
        def forget(node: Node) -> Definitions:
            return self._modules.health.forget_baseline(bus_id) or changes.forget_slot(node, bus_id)

        await self._engine.change(forget)


def slot_view(node: Node, bus_id: str) -> types.Slot:
    gpu = node.inventory.in_slot(bus_id)
    return types.Slot(
        pci_bus_id=bus_id,
        present=bus_id in node.host.cards,
        driver=node.host.cards.get(bus_id),
        id=gpu.id if gpu else None,
        uuid=node.definitions.slots.get(bus_id),
    )


async def has_hung_up(caller: Caller) -> bool:
    return caller.connection.has_hung_up


def _driver_view(node: Node) -> types.Driver:
    status = node.supervisor.status
    driver = types.Driver(state=status.state.value, version=status.version, reason=status.reason)
    if status.cause:
        driver["cause"] = status.cause.value
    return driver


def _gpu_view(gpu: Gpu) -> types.Gpu:
    current = gpu.identity if gpu.is_attached else None  # A detached GPU's numbers may be another's by now.
    return types.Gpu(
        id=gpu.id,
        uuid=gpu.uuid,
        pci_bus_id=gpu.binding.bus_id,
        index=current.nvml_index if current else None,
        minor=current.minor if current else None,
        name=gpu.identity.name if gpu.identity else None,
        state=gpu.state.value,
        reason=gpu.reason,
    )

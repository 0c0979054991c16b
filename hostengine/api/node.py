"""Routes for the node, the driver, the entities and the slots."""

from typing import Annotated

from dcgmi_py import types
from dcgmi_py.defaults import LEASE_WAIT_S
from hostengine.api.routing import Query, Router
from hostengine.services import Caller, Services
from hostengine.services.node import LeaseWait

router = Router("/v1", tag="node")

_WAIT = "How long to wait for a multi-node diagnostic. After that the request goes ahead."
Wait = Annotated[LeaseWait, Query(_WAIT)]
Restore = Annotated[bool, Query("Each GPU gets its configuration target and groups back when it returns")]


@router.get("/node")
async def get_node(services: Services, caller: Caller) -> types.Node:
    """The engine, and the failures that belong to no single GPU."""
    return await services.node.get_node(caller)


@router.get("/expectation")
async def get_expectation(services: Services, caller: Caller) -> types.Expectation:
    """What the node has now, good or bad, in the form of the configuration file's `expect`."""
    return await services.expectations.get_expectation(caller)


@router.get("/driver")
async def get_driver(services: Services, caller: Caller) -> types.Driver:
    return await services.node.get_driver(caller)


@router.post("/driver/detach", needs_token=True)
async def detach_driver(
    services: Services, caller: Caller, wait_s: Wait = LEASE_WAIT_S, restore: Restore = False
) -> types.Driver:
    """Answers once nothing of the engine holds the driver. It stays detached until an attach or a reboot."""
    return await services.node.detach_driver(caller, wait_s, restore)


@router.post("/driver/attach", needs_token=True)
async def attach_driver(services: Services, caller: Caller, wait_s: Wait = LEASE_WAIT_S) -> types.Driver:
    """Answers once every GPU has been tried. A failure leaves a detached driver detached."""
    return await services.node.attach_driver(caller, wait_s)


@router.get("/entities")
async def list_entities(services: Services, caller: Caller) -> list[types.EntityEntry]:
    """All that has fields, detached or not: each GPU with its MIG instances, and then the other kinds."""
    return await services.node.list_entities(caller)


@router.delete("/remembered/{entity:path}", status_code=204, needs_token=True)
async def forget_entity(services: Services, caller: Caller, entity: str) -> None:
    """Forgets that an entity must be there, and the best values that it has had. One that is there is learnt anew."""
    await services.node.forget_entity(caller, entity)


@router.get("/gpus")
async def list_gpus(services: Services, caller: Caller) -> list[types.Gpu]:
    return await services.node.list_gpus(caller)


@router.get("/gpus/{gpu}")
async def get_gpu(services: Services, caller: Caller, gpu: str) -> types.Gpu:
    """A GPU goes by id, UUID, bus id, `index:N` or `minor:N`."""
    return await services.node.get_gpu(caller, gpu)


@router.get("/instances")
async def list_instances(services: Services, caller: Caller) -> list[types.Instance]:
    """The MIG instances: each GPU instance, followed by its compute instances."""
    return await services.node.list_instances(caller)


@router.get("/slots")
async def list_slots(services: Services, caller: Caller) -> list[types.Slot]:
    return await services.node.list_slots(caller)


@router.delete("/slots/{pci_bus_id}", status_code=204, needs_token=True)
async def forget_slot(services: Services, caller: Caller, pci_bus_id: str) -> None:
    """Acknowledges that a slot is empty on purpose, or on purpose has fewer NVLinks or PCIe lanes than it had."""
    await services.node.forget_slot(caller, pci_bus_id)

"""Which entities there are, and their states."""

import re

from dcgmi_py import types
from hostengine.core.fields import named
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import STATUS_OF_STATE, EntityGroup, EntityStatus, ids_of, pairs_by_name
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import fill, require_version, write_text
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status

ONLY_SUPPORTED = 0x1
NONE = 0xFFFFFFFF  # For a number that does not apply, or is not known.
CAPABILITY = named("CUDA_COMPUTE_CAPABILITY")

# DCGM's number for each architecture, from Kepler to Blackwell, by the compute capability's major part.
ARCHITECTURES = {3: 2, 5: 3, 6: 4, 7: 5, 8: 7, 9: 9, 10: 10, 11: 10, 12: 10}
TURING_AND_ADA = {(7, 5): 6, (8, 9): 8}


@command(DcgmModule.CORE, 34, {"dcgm_core_msg_get_all_devices_v1": 1}, result="dev.cmdRet")
async def list_gpus(session: Session, request: Request) -> None:
    reply = request.message.dev
    reply.count = fill(reply.devices, await ids_of(session, EntityGroup.GPU, only_ok=bool(reply.supported)))


@command(
    DcgmModule.CORE,
    14,
    {"dcgm_core_msg_get_entity_group_entities_v1": 1, "dcgm_core_msg_get_entity_group_entities_v2": 2},
    result="entities.cmdRet",
)
async def list_entities(session: Session, request: Request) -> None:
    reply = request.message.entities
    if reply.entityGroup in (EntityGroup.CPU, EntityGroup.CPU_CORE):
        # With any other failure `dcgmi discovery` fails too, and after a success it asks the module for Grace CPUs.
        raise Failure(Status.MODULE_NOT_LOADED)
    if reply.entityGroup in (EntityGroup.NONE, EntityGroup.VGPU) or reply.entityGroup > max(EntityGroup):
        raise Failure(Status.NOT_SUPPORTED)
    ids = await ids_of(session, reply.entityGroup, only_ok=bool(reply.flags & ONLY_SUPPORTED))
    reply.numEntities = fill(reply.entities, ids)


@command(DcgmModule.CORE, 9, {"dcgm_core_msg_get_gpu_status_v1": 1})
async def get_gpu_status(session: Session, request: Request) -> None:
    gpus = await session.services.node.list_gpus(session.caller)
    statuses = {gpu["id"]: STATUS_OF_STATE[gpu["state"]] for gpu in gpus}
    request.message.status = statuses.get(request.message.gpuId, EntityStatus.UNKNOWN)


@command(DcgmModule.CORE, 70, {"dcgm_core_msg_get_gpu_chip_architecture_v1": 1}, result="info.cmdRet")
async def get_architecture(session: Session, request: Request) -> None:
    reply = request.message.info
    reply.data = NONE
    gpu = await session.services.node.get_gpu(session.caller, str(reply.gpuId))
    if gpu["state"] == "detached":
        return
    row = await session.services.samples.get_readings(session.caller, str(reply.gpuId), [CAPABILITY])
    capability = row["readings"][0]["value"]
    if isinstance(capability, int):
        major, minor = divmod(capability, 2**16)
        reply.data = TURING_AND_ADA.get((major, minor)) or ARCHITECTURES.get(major, NONE)


@command(DcgmModule.CORE, 50, {"dcgm_core_msg_get_gpu_instance_hierarchy_v1": 1}, result="info.cmdRet")
async def get_mig_hierarchy(session: Session, request: Request) -> None:
    reply = request.message.info.data
    require_version(reply, 2)
    instances = await session.services.node.list_instances(session.caller)
    if len(instances) > len(reply.entityList):
        raise Failure(Status.INSUFFICIENT_SIZE)
    gpus = {gpu["id"]: gpu for gpu in await session.services.node.list_gpus(session.caller)}
    pairs = await pairs_by_name(session)
    for entry, instance in zip(reply.entityList, instances, strict=False):
        entry.entity = pairs[instance["entity"]]
        entry.parent = pairs[instance["parent"]]
        _describe(entry.info, instance, gpus[instance["gpu"]])
    reply.count = len(instances)


def _describe(info: Struct, instance: types.Instance, gpu: types.Gpu) -> None:
    compute_instance = instance["nvml_compute_instance"]
    slices = re.match(r"[0-9]+", instance["profile"])  # 3g.40gb has 3, and its part 1c.3g.40gb has 1.
    write_text(info, "gpuUuid", gpu["uuid"] or "")
    info.nvmlGpuIndex = NONE if gpu["index"] is None else gpu["index"]
    info.nvmlInstanceId = instance["nvml_gpu_instance"]
    info.nvmlComputeInstanceId = NONE if compute_instance is None else compute_instance
    info.nvmlMigProfileId = NONE
    info.nvmlProfileSlices = int(slices[0]) if slices else NONE

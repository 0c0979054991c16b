"""The paths between the GPUs, their CPUs, and the choice of GPUs."""

from collections.abc import Iterable
from itertools import combinations

from dcgmi_py import types
from hostengine.core.records import PATHS
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import our_group
from hostengine.dcgm.layouts import version_word
from hostengine.dcgm.members import fill
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.services.topology import Selectors

ONE_NVLINK = 0x100  # In a path, each further link moves this bit up by one. The bits below it are PCIe's.
MOST_NVLINKS = {1: 18, 2: 36}  # By the message's version.
CPU_WORDS = 8
IGNORE_HEALTH = 0x1


@command(
    DcgmModule.CORE,
    31,
    {"dcgm_core_msg_get_topology_v1": 1, "dcgm_core_msg_get_topology_v2": 2},
    result="topo.cmdRet",
)
async def get_paths(session: Session, request: Request) -> None:
    gpus = await _topologies(session, request.message.topo.groupId)
    peers = {(gpu["gpu"], peer["gpu"]): peer for gpu in gpus for peer in gpu["peers"]}
    elements = []
    for a, b in combinations((gpu["gpu"] for gpu in gpus), 2):
        there, back = peers[a, b], peers[b, a]
        path = _path(there, MOST_NVLINKS[request.version])
        elements.append((a, b, _mask(there["nvlinks"] or ()), _mask(back["nvlinks"] or ()), path))
    reply = request.message.topo.topology
    reply.version = version_word(type(reply).__name__, request.version)
    reply.numElements = fill(reply.element, elements)


@command(DcgmModule.CORE, 32, {"dcgm_core_msg_get_topology_affinity_v1": 1}, result="affinity.cmdRet")
async def get_affinity(session: Session, request: Request) -> None:
    gpus = await _topologies(session, request.message.affinity.groupId)
    reply = request.message.affinity.affinity
    reply.numGpus = fill(reply.affinityMasks, [(gpu["gpu"], _words(gpu["cpus"] or [])) for gpu in gpus])


@command(DcgmModule.CORE, 33, {"dcgm_core_msg_select_topology_gpus_v1": 1}, result="sgt.cmdRet")
async def select(session: Session, request: Request) -> None:
    wish = request.message.sgt
    wish.outputGpus = 0
    if not wish.numGpus:
        return
    gpus = await session.services.node.list_gpus(session.caller)
    offered = wish.inputGpus or _mask(range(64))
    outside = [gpu["uuid"] for gpu in gpus if gpu["uuid"] and not offered >> gpu["id"] & 1]
    selectors = Selectors.of(count=wish.numGpus, outside=outside)
    any_health = bool(wish.flags & IGNORE_HEALTH)
    selection = await session.services.topology.get_selection(session.caller, selectors, any_health)
    wish.outputGpus = _mask(selection["gpus"])


async def _topologies(session: Session, group_id: int) -> list[types.Topology]:
    gpus = await session.services.topology.list_topologies(session.caller, our_group(group_id))
    if not gpus:
        raise Failure(Status.NO_DATA)
    return gpus


def _path(peer: types.Peer, most_nvlinks: int) -> int:
    by_pcie = 1 << PATHS.index(peer["path"]) if peer["path"] else 0
    nvlinks = min(len(peer["nvlinks"] or ()), most_nvlinks)
    return by_pcie | ONE_NVLINK << (nvlinks - 1) if nvlinks else by_pcie


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _words(cpus: list[int]) -> tuple[int, ...]:
    return tuple(_mask(cpu % 64 for cpu in cpus if cpu // 64 == word) for word in range(CPU_WORDS))

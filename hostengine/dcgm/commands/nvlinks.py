"""The states of the NVLinks, and which GPUs reach each other over them."""

import asyncio

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import EntityGroup, ids_of
from hostengine.dcgm.members import counted, fill, require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status

NO_LINK = 0  # DCGM also gives this for a link that it cannot read.
LINK_STATES = {"unknown": NO_LINK, "disabled": 1, "down": 2, "up": 3}
PEER_NOT_SUPPORTED = 5
PEER_UNKNOWN = 6


@command(
    DcgmModule.CORE,
    43,
    {
        "dcgm_core_msg_get_nvlink_status_v2@3.3": 2,
        "dcgm_core_msg_get_nvlink_status_v3": 3,
        "dcgm_core_msg_get_nvlink_status_v4": 4,
    },
    result="info.cmdRet",
)
async def get_link_states(session: Session, request: Request) -> None:
    reply = request.message.info.ls
    require_version(reply, request.version + 1)
    gpus = [gpu["id"] for gpu in await session.services.node.list_gpus(session.caller) if gpu["state"] != "detached"]
    links = await asyncio.gather(*(_links_of(session, gpu) for gpu in gpus))
    room = len(reply.gpus[0].linkState)
    reply.numGpus = fill(reply.gpus, [(gpu, _states(own, room)) for gpu, own in zip(gpus, links, strict=True)])
    # A switch's own ports are not read.
    reply.numNvSwitches = fill(reply.nvSwitches, [(each, ()) for each in await ids_of(session, EntityGroup.SWITCH)])


@command(DcgmModule.CORE, 71, {"dcgm_core_msg_get_nvlink_p2p_status_v1": 1}, result="info.cmdRet")
async def get_peer_access(session: Session, request: Request) -> None:
    reply = request.message.info.ls
    require_version(reply, 1)
    states = {gpu["id"]: gpu["state"] for gpu in await session.services.node.list_gpus(session.caller)}
    asked = [entry.entityId for entry in counted(reply.gpus, reply.numGpus)] or list(states)
    if not states.keys() >= set(asked):
        raise Failure(Status.BADPARAM)
    access = await session.services.topology.get_peer_access(session.caller)

    def status(gpu: int, peer: int) -> int:
        if gpu == peer or "detached" in (states[gpu], states.get(peer, "detached")):
            return PEER_NOT_SUPPORTED
        return access.get(gpu, {}).get(peer, PEER_UNKNOWN)

    peers = range(len(reply.gpus[0].linkStatus))
    reply.numGpus = fill(reply.gpus, [(gpu, tuple(status(gpu, peer) for peer in peers)) for gpu in asked])


async def _links_of(session: Session, gpu: int) -> list[types.NvLink]:
    """A GPU that does not answer must not cost the others' links."""
    try:
        return (await session.services.topology.get_nvlinks(session.caller, str(gpu)))["links"]
    except Refusal as refusal:
        if refusal.code is Code.LIMIT:
            raise
        return []


def _states(links: list[types.NvLink], room: int) -> tuple[int, ...]:
    if any(link["link"] >= room and link["state"] == "down" for link in links):
        raise Failure(Status.INSUFFICIENT_SIZE)
    states = {link["link"]: LINK_STATES[link["state"]] for link in links}
    return tuple(states.get(number, NO_LINK) for number in range(room))

"""The paths between the GPUs, and their CPUs."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.records import LINKS, PATHS, PLACE, Link, Place
from hostengine.engine.requests import ReadFields

Values = Mapping[int, Value]


async def of_gpu(node: Node, gpu: Gpu, read: ReadFields) -> types.Topology:
    if not gpu.is_attached:
        return types.Topology(gpu=gpu.id, cpus=None, peers=[])
    survey = await take_survey(read, node.inventory.attached)
    if gpu not in survey:  # It did not answer. To ask it alone gives the caller the reason.
        survey = {gpu: await read(gpu, [PLACE.id, LINKS.id])}
    return topology_of(gpu, survey)


async def of_group(node: Node, group: int, read: ReadFields) -> types.GroupTopology:
    found = await of_members(node, group, read)
    cpus = [each["cpus"] for each in found]
    paths = [peer["path"] for each in found for peer in each["peers"]]
    is_whole = bool(found) and len(found) == len(node.gpus_under(group))
    knows_cpus = is_whole and None not in cpus
    return types.GroupTopology(
        gpus=[each["gpu"] for each in found],
        cpus=sorted({cpu for each in cpus for cpu in each or ()}) if knows_cpus else None,
        numa_optimal=all(each == cpus[0] for each in cpus) if knows_cpus else None,
        worst_path=max(paths, key=PATHS.index, default=None) if is_whole and None not in paths else None,
    )


async def of_members(node: Node, group: int, read: ReadFields) -> list[types.Topology]:
    """Those that answer, each with the others as its peers."""
    survey = await take_survey(read, node.gpus_under(group))
    return [topology_of(gpu, survey) for gpu in survey]


async def peer_access(node: Node, read: ReadFields) -> dict[int, dict[int, int]]:
    """NVML's word on reaching each peer over NVLink, by the GPUs' ids. What it has not told is left out."""
    survey = await take_survey(read, node.inventory.attached)
    ids = {gpu.binding.bus_id: gpu.id for gpu in survey}
    return {
        gpu.id: {ids[bus_id]: status for bus_id, status in _place_in(values).nvlink_status.items() if bus_id in ids}
        for gpu, values in survey.items()
    }


async def take_survey(read: ReadFields, gpus: Sequence[Gpu], more: Iterable[int] = ()) -> dict[Gpu, Values]:
    """Fresh values of the GPUs that answer: their places, their links, and `more`."""

    async def read_one(gpu: Gpu) -> Values | None:
        try:
            return await read(gpu, {PLACE.id, LINKS.id, *more})
        except Refusal as refusal:
            if refusal.code is Code.LIMIT:
                raise
            return None

    answers = await asyncio.gather(*map(read_one, gpus))
    return {gpu: values for gpu, values in zip(gpus, answers, strict=True) if values and gpu.is_attached}


def links_in(values: Values) -> tuple[Link, ...] | None:
    """None if they could not be read."""
    links = values[LINKS.id]
    if isinstance(links, Missing):
        return () if links is Missing.NOT_SUPPORTED else None
    return cast(tuple[Link, ...], links)


def topology_of(gpu: Gpu, survey: Mapping[Gpu, Values]) -> types.Topology:
    place = _place_in(survey[gpu])
    peers = [
        types.Peer(
            gpu=peer.id,
            path=place.paths.get(peer.binding.bus_id),
            nvlinks=_links_between(links_in(survey[gpu]), links_in(values), peer),
        )
        for peer, values in survey.items()
        if peer is not gpu
    ]
    return types.Topology(gpu=gpu.id, cpus=list(place.cpus) if place.cpus else None, peers=peers)


def _place_in(values: Values) -> Place:
    place = cast(Place | Missing, values[PLACE.id])
    return Place(cpus=None, paths={}) if isinstance(place, Missing) else place


def _links_between(own: Sequence[Link] | None, theirs: Sequence[Link] | None, peer: Gpu) -> list[int] | None:
    if own is None or theirs is None:
        return None
    # Through the switches, two GPUs have as many links as the one with fewer.
    own_switched = [link.number for link in own if link.is_switched]
    their_switched = sum(link.is_switched for link in theirs)
    direct = [link.number for link in own if link.remote == peer.binding.bus_id]
    return sorted(own_switched[:their_switched] + direct)

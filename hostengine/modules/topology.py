"""How the GPUs are joined, and which to choose. It is read afresh for each request, so it holds no state."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple, cast

from dcgmi_py import types
from hostengine.core.entities import require_attached
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing, Value, named
from hostengine.core.inventory import Gpu
from hostengine.core.records import LINKS, PATHS, PLACE, PROCESSES, Link, Place
from hostengine.core.states import GpuState
from hostengine.engine import Engine
from hostengine.engine.readings import reading

MIG, UTILISATION, FREE = named("MIG_MODE"), named("GPU_UTIL"), named("FB_FREE")
COUNTED_LINKS = 18  # Those that have fields of their own.
LINK_ERRORS = {"crc_flit": "CRC_FLIT", "crc_data": "CRC_DATA", "replay": "REPLAY", "recovery": "RECOVERY"}
GPU_ERRORS = (1204, 1205, 1206, 1207, 1208, 1209, 1214, 1216, 1218, 1219, 1210)  # From Blackwell on.
EXHAUSTIVE_SETS = 20_000

Values = Mapping[int, Value]
Pair = tuple[int, int]  # Of ids, the lower first.
CAPABILITY = named("CUDA_COMPUTE_CAPABILITY")


class Fitness(NamedTuple):
    """What health needs to be read, and what it then holds against a GPU."""

    fields: tuple[int, ...]
    faults: Callable[[Gpu, Values], list[str]]


class Wish(NamedTuple):
    size: int | None
    by: str
    group: int
    entities: Sequence[str] = ()  # Exactly these, in place of a count.
    capability: str | None = None  # The lowest, as in 8.0.
    reserved: Sequence[str] = ()  # UUIDs.


async def of_gpu(engine: Engine, gpu: Gpu) -> types.Topology:
    if not gpu.is_attached:
        return types.Topology(gpu=gpu.id, cpus=None, peers=[])
    survey = await _survey(engine, engine.node.inventory.attached)
    return _topology(gpu, survey if gpu in survey else {gpu: await engine.requests.read(gpu, [PLACE.id, LINKS.id])})


async def of_group(engine: Engine, group: int) -> types.GroupTopology:
    survey = await _survey(engine, engine.node.gpus_under(group))
    found = [_topology(gpu, survey) for gpu in survey]
    cpus, paths = [each["cpus"] for each in found], [peer["path"] for each in found for peer in each["peers"]]
    is_whole = bool(found) and len(found) == len(engine.node.gpus_under(group))
    knows_cpus = is_whole and None not in cpus
    return types.GroupTopology(
        gpus=[gpu.id for gpu in survey],
        cpus=sorted({cpu for each in cpus for cpu in each or ()}) if knows_cpus else None,
        numa_optimal=all(each == cpus[0] for each in cpus) if knows_cpus else None,
        worst_path=max(paths, key=PATHS.index, default=None) if is_whole and None not in paths else None,
    )


async def nvlinks(engine: Engine, gpu: Gpu) -> types.NvLinks:
    require_attached([gpu])
    counters = [
        {name: named(f"NVLINK_{kind}_ERROR_L{number}_TOTAL") for name, kind in LINK_ERRORS.items()}
        for number in range(COUNTED_LINKS)
    ]
    wanted = [LINKS.id, MIG, *GPU_ERRORS, *(field for fields in counters for field in fields.values())]
    values = await engine.requests.read(gpu, wanted)
    ids = {peer.binding.bus_id: peer.id for peer in engine.node.inventory.attached}

    def view(link: Link) -> types.NvLink:
        found = (
            {name: values[field] for name, field in counters[link.number].items()}
            if link.number < COUNTED_LINKS
            else {}
        )
        return types.NvLink(
            link=link.number,
            state="up"
            if link.is_up
            else "unknown"
            if link.is_up is None
            else "disabled"
            if values[MIG] == 1
            else "down",
            switched=link.is_switched,
            peer=ids.get(link.remote or ""),
            errors={name: int(count) for name, count in found.items() if not isinstance(count, str)},
            missing={name: reason for name, reason in found.items() if isinstance(reason, Missing)},
        )

    links = values[LINKS.id]
    return types.NvLinks(
        gpu=gpu.id,
        links=[view(link) for link in _links(values) or ()],
        reason=links if isinstance(links, Missing) else None,
        errors=[reading(field, values[field]) for field in GPU_ERRORS],
    )


async def select(engine: Engine, wish: Wish, fitness: Fitness) -> types.Selection:
    node, by = engine.node, wish.by
    if (wish.size is None) != bool(wish.entities) or (wish.entities and wish.group):
        raise Refusal(Code.INVALID, "give either a count, with a group if need be, or entities")
    pool = node.find(wish.entities) or (node.members(wish.group) if wish.group else [*node.inventory.gpus.values()])
    if len(candidates := [gpu for gpu in pool if isinstance(gpu, Gpu)]) < len(pool):
        raise Refusal(Code.NOT_SUPPORTED, "only whole GPUs can be chosen")
    fields = [MIG, UTILISATION, FREE, CAPABILITY, PROCESSES.id, *fitness.fields]
    survey = await _survey(engine, [gpu for gpu in candidates if gpu.is_attached], fields)
    excluded = {gpu: why for gpu in candidates if (why := _objection(gpu, survey.get(gpu), wish, fitness))}
    fit, count = {gpu: survey[gpu] for gpu in candidates if gpu not in excluded}, wish.size or len(candidates) or 1
    if len(fit) < count:
        reasons = "".join(f". GPU {gpu.id}: {reason}" for gpu, reason in excluded.items())
        reasons += (
            f". The driver is {status.state}: {status.reason}" if (status := node.supervisor.status).reason else ""
        )
        raise Refusal(Code.TOO_FEW_GPUS, f"{count} GPUs are wanted, and {len(fit)} can be chosen{reasons}")
    if wish.entities:
        return types.Selection(gpus=[gpu.id for gpu in fit])
    if by == "load":
        return types.Selection(gpus=[gpu.id for gpu in sorted(fit, key=lambda gpu: _load(fit[gpu]))[:count]])
    ids, busy = [gpu.id for gpu in fit], {gpu.id for gpu in fit if _load(fit[gpu])[0]}
    return types.Selection(gpus=await asyncio.to_thread(closest, ids, count, closeness_of(fit), busy))


def _objection(gpu: Gpu, values: Values | None, wish: Wish, fitness: Fitness) -> str | None:
    if gpu.state is not GpuState.OK or not values:
        return "it does not answer" if gpu.state is GpuState.OK else f"it is {gpu.state}"
    if wish.capability:
        major, _, minor = wish.capability.partition(".")
        if isinstance(own := values[CAPABILITY], str):
            return f"its compute capability is unknown ({own})"
        if (has := divmod(int(own), 2**16)) < (int(major), int(minor or 0)):
            return f"its compute capability is {has[0]}.{has[1]}"
    others = ["it is divided by MIG"] * (values[MIG] == 1) + ["it is reserved"] * (gpu.uuid in wish.reserved)
    return next(iter(fitness.faults(gpu, values) + others), None)


def closeness_of(survey: Mapping[Gpu, Values]) -> dict[Pair, int]:
    return {(gpu.id, peer["gpu"]): _closeness(peer) for gpu in survey for peer in _topology(gpu, survey)["peers"]}


def closest(ids: Sequence[int], count: int, closeness: Mapping[Pair, int], busy: Container[int] = ()) -> list[int]:
    """The set whose worst pair is best, as that one paces a collective. Then the best in sum, and the least busy."""

    def score(chosen: Sequence[int]) -> tuple[int, int, int]:
        pairs = [closeness[pair] for pair in combinations(chosen, 2)]
        return min(pairs, default=0), sum(pairs), -sum(gpu in busy for gpu in chosen)

    def grow(chosen: list[int]) -> list[int]:
        while len(chosen) < count:
            chosen = max((sorted([*chosen, other]) for other in ids if other not in chosen), key=score)
        return chosen

    is_small = comb(len(ids), count) <= EXHAUSTIVE_SETS
    sets: Iterable[Sequence[int]] = combinations(ids, count) if is_small else (grow([first]) for first in ids)
    return list(max(sets, key=score))


async def _survey(engine: Engine, gpus: Sequence[Gpu], more: Iterable[int] = ()) -> dict[Gpu, Values]:
    """Of those that answer."""

    async def read(gpu: Gpu) -> Values | None:
        try:
            return await engine.requests.read(gpu, {PLACE.id, LINKS.id, *more})
        except Refusal as refusal:
            if refusal.code is Code.LIMIT:
                raise
            return None

    answers = await asyncio.gather(*map(read, gpus))
    return {gpu: values for gpu, values in zip(gpus, answers, strict=True) if values and gpu.is_attached}


def _links(values: Values) -> tuple[Link, ...] | None:
    links = values[LINKS.id]
    return (
        () if links is Missing.NOT_SUPPORTED else None if isinstance(links, Missing) else cast(tuple[Link, ...], links)
    )


def _topology(gpu: Gpu, survey: Mapping[Gpu, Values]) -> types.Topology:
    place = cast(Place | Missing, survey[gpu][PLACE.id])
    cpus, paths = (None, {}) if isinstance(place, Missing) else (place.cpus, place.paths)
    peers = [
        types.Peer(
            gpu=peer.id,
            path=paths.get(peer.binding.bus_id),
            nvlinks=_links_between(_links(survey[gpu]), _links(values), peer),
        )
        for peer, values in survey.items()
        if peer is not gpu
    ]
    return types.Topology(gpu=gpu.id, cpus=list(cpus) if cpus else None, peers=peers)


def _links_between(own: Sequence[Link] | None, theirs: Sequence[Link] | None, peer: Gpu) -> list[int] | None:
    if own is None or theirs is None:
        return None
    # Through the switches, two GPUs have as many links as the one with fewer.
    switched = [link.number for link in own if link.is_switched][: sum(link.is_switched for link in theirs)]
    return sorted([*switched, *(link.number for link in own if link.remote == peer.binding.bus_id)])


def _closeness(peer: types.Peer) -> int:
    """One NVLink outweighs any PCIe path. A path that is not known counts as the worst."""
    return 100 * len(peer["nvlinks"] or ()) + (len(PATHS) - PATHS.index(peer["path"]) if peer["path"] else 0)


def _load(values: Values) -> tuple[bool, float, float]:
    """No process, then idle, then the most free memory. What is not known counts as busy."""
    utilisation, free = values[UTILISATION], values[FREE]
    is_busy = isinstance(utilisation, str) or utilisation > 5
    return bool(values[PROCESSES.id]), is_busy, 0 if isinstance(free, str) else -free

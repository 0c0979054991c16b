"""Chooses GPUs: healthy ones that can take work, and of those the closest or the least busy."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import comb
from typing import NamedTuple, Self

from dcgmi_py import types
from hostengine.core import occupancy
from hostengine.core.entity import GPU, State
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import named
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.records import PATHS, PROCESSES
from hostengine.core.selection import Claims, Objection, Obstacle, Verdict, Wish
from hostengine.engine.requests import ReadFields
from hostengine.modules.topology import availability
from hostengine.modules.topology.paths import Values, take_survey, topology_of

UTILISATION = named("GPU_UTIL")
CAPABILITY = named("CUDA_COMPUTE_CAPABILITY")
EXHAUSTIVE_SETS = 20_000

Pair = tuple[int, int]  # Of ids, the lower first.


class Fitness(NamedTuple):
    """What health needs to be read, and what it then holds against a GPU."""

    fields: tuple[int, ...]
    faults: Callable[[Gpu, Values], list[str]]


def candidates(node: Node, wish: Wish) -> list[Gpu]:
    if (wish.size is None) != bool(wish.entities) or (wish.entities and wish.group):
        raise Refusal(Code.INVALID, "give either a count, with a group if need be, or entities")
    named = node.find(wish.entities)
    if any(entity.kind != GPU for entity in named):
        raise Refusal(Code.NOT_SUPPORTED, "only whole GPUs can be chosen")
    pool = node.members(wish.group) if wish.group else [*node.inventory.gpus.values()]
    return [node.registry.gpus[entity] for entity in named] or pool


class Survey:
    """Fresh values of the GPUs, and the choices that follow from them."""

    def __init__(self, node: Node, fitness: Fitness, values: Mapping[Gpu, Values]) -> None:
        self._node = node
        self._values = values
        self._faults = cache(lambda gpu: fitness.faults(gpu, values[gpu]))

    @classmethod
    async def take(cls, node: Node, fitness: Fitness, read: ReadFields, gpus: Iterable[Gpu]) -> Self:
        fields = [UTILISATION, CAPABILITY, *availability.FIELDS, *fitness.fields]
        return cls(node, fitness, await take_survey(read, [gpu for gpu in gpus if gpu.is_attached], fields))

    def judge(self, wish: Wish, claims: Claims) -> Verdict:
        gpus = candidates(self._node, wish)
        verdict = Verdict(wish.size or max(1, len(gpus)), [], {})
        for gpu in gpus:
            objection = self._objection(gpu, wish, claims)
            if objection:
                verdict.excluded[gpu] = objection
            else:
                verdict.fit.append(gpu)
        return verdict

    def too_few(self, verdict: Verdict) -> Refusal:
        wanted = "1 GPU is" if verdict.wanted == 1 else f"{verdict.wanted} GPUs are"
        sentences = [f"{wanted} wanted, and {len(verdict.fit)} can be chosen"]
        sentences += [f"GPU {gpu.id}: {objection.reason}" for gpu, objection in verdict.excluded.items()]
        driver = self._node.supervisor.status
        if driver.reason:
            sentences.append(f"The driver is {driver.state}: {driver.reason}")
        return Refusal(Code.TOO_FEW_GPUS, ". ".join(sentences))

    async def pick(self, wish: Wish, claims: Claims, verdict: Verdict) -> list[Gpu]:
        if not verdict.is_met:
            raise self.too_few(verdict)
        if wish.entities:
            return verdict.fit
        fit = {gpu: self._values[gpu] for gpu in verdict.fit}
        if wish.by == "load":
            return sorted(fit, key=lambda gpu: _load(fit[gpu], gpu.uuid in claims.shared))[: verdict.wanted]
        by_id = {gpu.id: gpu for gpu in fit}
        busy = {gpu.id for gpu in fit if gpu.uuid in claims.shared or occupancy.is_occupied(fit[gpu])}
        ids = await asyncio.to_thread(closest, [*by_id], verdict.wanted, closeness_of(fit), busy)
        return [by_id[number] for number in ids]

    def _objection(self, gpu: Gpu, wish: Wish, claims: Claims) -> Objection | None:
        if gpu.uuid in wish.outside:
            return Objection(Obstacle.UNSUITED, "it is outside your CUDA_VISIBLE_DEVICES, job or container")
        if gpu.reason == "replaced":
            return Objection(Obstacle.UNSUITED, "it was replaced by another card")
        if gpu.state is not State.OK:
            return Objection(Obstacle.OUT_OF_SERVICE, f"it is {gpu.state}")
        values = self._values.get(gpu)
        if not values:
            return Objection(Obstacle.OUT_OF_SERVICE, "it does not answer")
        shortfall = (
            _capability_shortfall(values, wish.capability)
            or availability.why_too_small(values, wish.min_free_mib)
            or availability.why_closed(values)
        )
        if shortfall:
            return Objection(Obstacle.UNSUITED, shortfall)
        faults = self._faults(gpu)
        outage = faults[0] if faults else availability.why_unknown(values)
        if outage:
            return Objection(Obstacle.OUT_OF_SERVICE, outage)
        use = _why_taken(str(gpu.uuid), values, wish, claims)
        return Objection(Obstacle.TAKEN, use) if use else None


def _why_taken(uuid: str, values: Values, wish: Wish, claims: Claims) -> str | None:
    if uuid in claims.reserved:
        return "it is reserved"
    is_claimed = uuid in claims.shared
    obstacle = availability.why_full(values, is_claimed)
    if obstacle:
        return obstacle
    use = availability.why_busy(values, is_claimed)
    if use and wish.idle:
        return f"it is busy, as {use}"
    lack = availability.why_short_of_memory(values, wish.min_free_mib, claims.promised_mib.get(uuid, 0))
    if lack:
        return lack
    return "it is kept for a command that is ahead in the queue" if uuid in claims.awaited else None


def _capability_shortfall(values: Values, lowest: str | None) -> str | None:
    if not lowest:
        return None
    capability = values[CAPABILITY]
    if isinstance(capability, str):
        return f"its compute capability is unknown ({capability})"
    major, minor = divmod(int(capability), 2**16)
    lowest_major, _, lowest_minor = lowest.partition(".")
    if (major, minor) < (int(lowest_major), int(lowest_minor or 0)):
        return f"its compute capability is {major}.{minor}"
    return None


def closeness_of(survey: Mapping[Gpu, Values]) -> dict[Pair, int]:
    return {(gpu.id, peer["gpu"]): _closeness(peer) for gpu in survey for peer in topology_of(gpu, survey)["peers"]}


def closest(ids: Sequence[int], count: int, closeness: Mapping[Pair, int], busy: Container[int] = ()) -> list[int]:
    """The set whose worst pair is best, as that one limits a collective. Then the best in sum, and the least busy."""

    def score(chosen: Sequence[int]) -> tuple[int, int, int]:
        pairs = [closeness[pair] for pair in combinations(chosen, 2)]
        return min(pairs, default=0), sum(pairs), -sum(gpu in busy for gpu in chosen)

    def grow(chosen: list[int]) -> list[int]:
        while len(chosen) < count:
            chosen = max((sorted([*chosen, other]) for other in ids if other not in chosen), key=score)
        return chosen

    is_small = comb(len(ids), count) <= EXHAUSTIVE_SETS
    if is_small:
        return list(max(combinations(ids, count), key=score))
    return max((grow([first]) for first in ids), key=score)


def _closeness(peer: types.Peer) -> int:
    """One NVLink outweighs any PCIe path. A path that is not known counts as the worst."""
    by_pcie = len(PATHS) - PATHS.index(peer["path"]) if peer["path"] else 0
    return 100 * len(peer["nvlinks"] or ()) + by_pcie


def _load(values: Values, is_claimed: bool) -> tuple[bool, bool, bool, float]:
    """Sorts first the GPUs with no process, then with no load, no used memory, and the most free memory.

    What is not known counts as busy.
    """
    utilisation = values[UTILISATION]
    free = values[availability.FREE]
    has_process = is_claimed or bool(values[PROCESSES.id])
    has_load = isinstance(utilisation, str) or utilisation > 5
    return has_process, has_load, occupancy.is_occupied(values), 0 if isinstance(free, str) else -free

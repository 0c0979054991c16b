"""A GPU's surroundings, from its slot's stored baseline and from the other GPUs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import cast

from hostengine.core.entity import Entity, State
from hostengine.core.fields import Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.records import LINKS, Layout, Link
from hostengine.modules.health.documents import BASELINES, Baseline
from hostengine.rules.gpu import CURRENT_GENERATION, WIDTH
from hostengine.rules.nvlink import MIG
from hostengine.rules.surroundings import Surroundings

SWITCH = "switch"  # As a link's far end.
PLUG_IN_CARD = re.compile("PCIe|NVL|RTX", re.IGNORECASE)  # Such a model is never on a board with switches.


def surroundings_of(node: Node, entity: Entity, values: Mapping[int, Value], now: float) -> Surroundings | None:
    """None unless it is a GPU. Its slot's baseline is first raised to what the values show."""
    gpu = node.gpu_of(entity)
    if not gpu or gpu.entity != entity:
        return None
    surroundings = GpuSurroundings(node, gpu, now)
    surroundings.raise_baseline(values)
    return surroundings


class GpuSurroundings:
    """`Surroundings` says what each property means."""

    def __init__(self, node: Node, gpu: Gpu, now: float) -> None:
        self._node = node
        self._gpu = gpu
        self._now = now
        self._model = _model_of(gpu)

    @property
    def is_booting(self) -> bool:
        return self._node.is_booting(self._now)

    @property
    def is_driver_new(self) -> bool:
        return self._node.is_driver_new(self._now)

    @property
    def best_pcie_width(self) -> int:
        return self._baseline.pcie_width

    @property
    def best_pcie_generation(self) -> int:
        return self._baseline.pcie_generation

    @property
    def remembered_links(self) -> Mapping[int, str]:
        return self._baseline.links

    @property
    def is_on_switches(self) -> bool:
        # A link that is down tells nothing of its far end, and all of a board's links may be down.
        if self._node.host.has_nvswitch and not PLUG_IN_CARD.search(self._model or ""):
            return True
        if SWITCH in self.remembered_links.values():
            return True
        return any(link.is_switched for links in self.links_of_model for link in links)

    @cached_property
    def links_of_model(self) -> list[tuple[Link, ...]]:
        same_model = (gpu for gpu in self._node.inventory.attached if _model_of(gpu) == self._model)
        found = (self._node.record(gpu.entity, LINKS, self._now) for gpu in same_model)
        return [() if isinstance(links, Missing) else links for links in found]

    @property
    def has_absent_peers(self) -> bool:
        return bool(self._absent_peers)

    def is_peer_absent(self, far_end: str) -> bool:
        if far_end in self._node.definitions.slots:
            return far_end in self._absent_peers
        # A virtual machine may not know the far end by its own bus id, and then it can be any GPU.
        return far_end != SWITCH and self.has_absent_peers

    def raise_baseline(self, values: Mapping[int, Value]) -> None:
        old = self._baseline
        best = old
        width = values.get(WIDTH)
        if isinstance(width, int) and width > best.pcie_width:
            best = replace(best, pcie_width=width)
        generation = values.get(CURRENT_GENERATION)
        if isinstance(generation, int) and generation > best.pcie_generation:
            best = replace(best, pcie_generation=generation)
        links = cast(tuple[Link, ...] | Missing | None, values.get(LINKS.id))
        if isinstance(links, tuple):
            up = {link.number: _far_end(link) for link in links if link.is_up}
            if not up.items() <= best.links.items():
                best = replace(best, links={**best.links, **up})
        if best is not old and best.model:
            bus_id = self._gpu.binding.bus_id
            self._node.amend(lambda definitions: definitions.with_row(BASELINES, bus_id, best))

    @property
    def _baseline(self) -> Baseline:
        stored = self._node.definitions.rows(BASELINES).get(self._gpu.binding.bus_id)
        return stored if stored and stored.model == self._model else Baseline(self._model)

    @cached_property
    def _absent_peers(self) -> set[str]:
        node = self._node
        present = (gpu for gpu in node.inventory.attached if gpu.state is State.OK and not self._has_mig(gpu))
        return node.definitions.slots.keys() - {gpu.binding.bus_id for gpu in present}

    def _has_mig(self, gpu: Gpu) -> bool:
        """The layout and the mode are read at different times, so either may be the first to show it."""
        is_divided = bool(self._node.instances.layouts.get(gpu, Layout()).capacity)
        return is_divided or self._node.latest(gpu.entity, MIG, self._now) == 1


def _model_of(gpu: Gpu) -> str | None:
    return gpu.identity.name if gpu.identity else None


def _far_end(link: Link) -> str:
    if link.is_switched:
        return SWITCH
    return link.remote or ""

"""How the GPUs are joined, and which to choose. It is read afresh for each request, so it holds no state."""

from hostengine.modules.topology.links import nvlinks
from hostengine.modules.topology.paths import of_gpu, of_group
from hostengine.modules.topology.selection import Fitness, Wish, select

__all__ = ["Fitness", "Wish", "nvlinks", "of_gpu", "of_group", "select"]

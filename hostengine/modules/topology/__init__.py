"""How the GPUs are joined, and which to choose. It is read afresh for each request, so it holds no state."""

from hostengine.modules.topology.links import count_nvlinks, nvlinks
from hostengine.modules.topology.paths import of_gpu, of_group, of_members, peer_access
from hostengine.modules.topology.selection import Fitness, Survey, candidates

__all__ = [
    "Fitness",
    "Survey",
    "candidates",
    "count_nvlinks",
    "nvlinks",
    "of_gpu",
    "of_group",
    "of_members",
    "peer_access",
]

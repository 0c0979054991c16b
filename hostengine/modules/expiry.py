"""Removes what users have left behind: an epilog may never run."""

from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.owners import without_expired

SWEEP_S = 60


class Expiry(Module):
    def __init__(self, node: Node) -> None:
        self._node, self._sweep_at = node, 0.0

    def review(self, now: float) -> None:
        if now >= self._sweep_at:
            node, time, self._sweep_at = self._node, now + self._node.clock_offset, now + SWEEP_S
            if without_expired(node.definitions, time) is not node.definitions:
                node.amend(lambda old: without_expired(old, time))

"""Logs what the configuration file asks for in vain on this node. That shows only once its entities are found."""

import logging
from collections.abc import Callable, Iterator

from hostengine.core import limits
from hostengine.core.declared import DECLARED
from hostengine.core.module import Module
from hostengine.core.names import find_present
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.plan import history_bytes, plan_histories
from hostengine.core.scans import FIRST_SCAN_S
from hostengine.core.states import STARTING

log = logging.getLogger(__name__)


class ConfigWarnings(Module):
    def __init__(self, node: Node, started: float, unmatched_settings: Callable[[], list[str]]) -> None:
        self._unmatched_settings = unmatched_settings
        self._node = node
        self._started = started
        self._found_from: object = None
        self._logged: list[str] = []
        self._reloads = 0

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind in ("reloaded", "reload_partial"):
            self._reloads += 1

    def evaluate(self, now: float) -> None:
        node = self._node
        if now - self._started < FIRST_SCAN_S or node.supervisor.status == STARTING or node.is_detach_requested:
            return
        declared = node.definitions.value(DECLARED)
        facts = (declared, node.ignored, node.known, node.definitions.groups, self._reloads)
        if facts == self._found_from:
            return
        self._found_from = facts
        warnings = [*self._of_names(), *self._of_history()]
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s: %s", declared.file, warning)
        self._logged = warnings

    def _of_names(self) -> Iterator[str]:
        node = self._node
        groups = node.definitions.value(DECLARED).groups
        lists = [(f"the group {node.definitions.group(group).name}", names) for group, names in groups.items()]
        lists += [(f"the ignored rule {entry.rule}", entry.entities or ()) for entry in node.ignored]
        for owner, names in lists:
            unmatched = [name for name in names if not find_present(node.registry, [name])]
            if unmatched:
                yield f"these names in {owner} match nothing now: {', '.join(unmatched)}"
        if unmatched := self._unmatched_settings():
            yield f"these names and models in `settings` match no GPU now: {', '.join(unmatched)}"

    def _of_history(self) -> Iterator[str]:
        node = self._node
        if not node.definitions.value(DECLARED).watches:
            return
        wanted = history_bytes(plan_histories(node.definitions, node.sources))
        if wanted > limits.HISTORY_BYTES:
            yield (
                f"history would take {wanted / 2**20:.0f} MiB, over the budget of {limits.HISTORY_BYTES // 2**20} MiB, "
                "so every watch keeps less than its max_age_s"
            )

"""Derives the GPUs, the slots and the node's problems from the host, the driver's reports and the definitions."""

from functools import partial
from typing import TYPE_CHECKING

from hostengine.core.entity import is_path
from hostengine.core.fields import Missing, Value
from hostengine.core.host import Binding, Host
from hostengine.core.instances import uuid_in
from hostengine.core.inventory import Gpu
from hostengine.core.problems import Problem, find_problems, problem_notices
from hostengine.core.records import Layout
from hostengine.core.sessions import CardStatus
from hostengine.core.slots import numbered_slots, with_cards
from hostengine.core.states import STARTING

if TYPE_CHECKING:
    from hostengine.core.node import Node


class Reconciler:
    def __init__(self, node: "Node") -> None:
        self.layouts: dict[Binding, Layout] = {}  # It is replaced whenever one changes.
        self._node = node
        self._derived_from: object = None
        self._host_before = Host()
        self._had_driver: bool | None = None
        self._earlier_problems = node.definitions.boot.problems  # The last engine has journalled these.

    @property
    def is_outdated(self) -> bool:
        return self._derived_from is None

    def outdate(self) -> None:
        self._derived_from = None

    def note_layout(self, binding: Binding, value: Value) -> None:
        layout = Layout() if value is Missing.NOT_SUPPORTED else value
        if isinstance(layout, Layout) and layout != self.layouts.get(binding):
            kept = {other: old for other, old in self.layouts.items() if other in self._node.host.bound}
            self.layouts = kept | {binding: layout}

    def update(self, now: float) -> bool:
        """Returns whether anything that it goes by has changed."""
        node = self._node
        supervisor = node.supervisor
        statuses = supervisor.card_statuses
        driver = (node.is_detach_requested, supervisor.status, supervisor.starts, supervisor.library_error)
        facts = (node.host, node.definitions, driver, statuses, self.layouts, node.registry.found, [*node.live])
        if facts == self._derived_from:
            return False
        self._derived_from = facts
        self._note_new_driver(now)
        self._update_gpus(statuses)
        self._update_slots()
        node.planner.update(node.live)
        self._update_problems()
        return True

    def _note_new_driver(self, now: float) -> None:
        """A restart of the engine does not count. After a load while no engine ran, all bindings are new."""
        node = self._node
        host = node.host
        if not host.cards:
            return
        has_driver = host.module_state == "live" and not node.is_detach_requested
        if self._had_driver is None:
            known = {Binding(gpu.bus_id, gpu.inode) for gpu in node.definitions.boot.ids.gpus}
            self._had_driver = not (known and host.bound and known.isdisjoint(host.bound))
        if has_driver and not self._had_driver:
            node.amend(lambda definitions: definitions.with_boot(driver_new_at=now))
        self._had_driver = has_driver

    def _update_gpus(self, statuses: dict[Binding, CardStatus]) -> None:
        node = self._node
        latched = node.definitions.is_driver_detached
        node.kernel_errors.update(node.host, statuses)
        explained = {b: node.kernel_errors.explain(b, status, node.faults_on(b)) for b, status in statuses.items()}
        slots = {gpu: gpu.entity for gpu in node.inventory.attached}
        answers = node.dispatcher.ask(lambda module: set(module.abandoned_slots()), if_failed=set[str]())
        numbered = numbered_slots(node.definitions, node.host, abandoned=set[str]().union(*answers))
        departed = node.inventory.update(explained, node.host, latched, numbered)
        ids = node.inventory.stored
        if ids != node.definitions.boot.ids:
            node.amend(lambda definitions: definitions.with_boot(ids=ids))
        node.xids.set_bound(node.host.bound)
        for gpu in departed:
            node.cache.forget(slots[gpu])
            node.lags.pop(gpu.binding, None)
            node.injections.pop(slots[gpu], None)
            node.xids.latest.pop(gpu, None)
        if node.is_detach_requested and self.layouts:
            self.layouts = {}
        attached = node.inventory.attached
        node.xids.resume({node.binding_id(gpu.binding): gpu for gpu in attached})
        node.instances.update({gpu: self.layouts[gpu.binding] for gpu in attached if gpu.binding in self.layouts})
        node.registry.update()
        gone = set() if latched else self._gone_members(departed)
        if gone:
            node.amend(lambda definitions: definitions.without_members(gone))

    def _gone_members(self, departed: list[Gpu]) -> set[str | None]:
        node = self._node
        members = {member for member in node.definitions.members if not is_path(member)}
        gone = {gpu.uuid for gpu in departed}
        if node.supervisor.is_settled:
            gone |= set(map(uuid_in, members)) - node.bound_uuids
        surveyed = {gpu.uuid for gpu in node.instances.layouts}
        present = node.present_members
        destroyed = {member for member in members if uuid_in(member) in surveyed and member not in present}
        return gone | destroyed | {member for member in members if uuid_in(member) in gone}

    def _update_slots(self) -> None:
        node = self._node
        found = {gpu.binding.bus_id: gpu.uuid for gpu in node.inventory.attached if gpu.uuid}
        amendment = partial(with_cards, before=self._host_before, host=node.host, found=found)
        self._host_before = node.host
        if amendment(node.definitions) is not node.definitions:
            node.amend(amendment)

    def _update_problems(self) -> None:
        node = self._node
        status = node.supervisor.status
        library_error = node.supervisor.library_error
        problems = find_problems(
            node.host, node.definitions, status, library_error, node.expected_gpus, node.kernel_errors.probe_failures
        )
        for of_module in node.dispatcher.ask(lambda module: list(module.problems()), if_failed=list[Problem]()):
            problems += of_module
        node.notices += problem_notices(node.problems, problems, self._earlier_problems)
        node.problems = problems
        keys = frozenset(problem.key for problem in problems)
        # Some problems only show again once the first attach has been tried.
        self._earlier_problems = self._earlier_problems - keys if status == STARTING else frozenset()
        journalled = keys | self._earlier_problems
        if journalled != node.definitions.boot.problems:
            node.amend(lambda definitions: definitions.with_boot(problems=journalled))

"""Starts a repair when the node's health calls for one, and takes a person's word on it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hostengine.core.errors import Code, Refusal
from hostengine.core.module import Module
from hostengine.core.notices import WARNING_KINDS, Notice
from hostengine.engine import Engine
from hostengine.modules.repair import (
    context,
    decisions,
    draining,
    history,
    leftovers,
    remedies,
    report,
    returning,
    waiting,
)
from hostengine.modules.repair.context import Context, RepairRun
from hostengine.modules.repair.dry_run import rehearse
from hostengine.modules.repair.faults import causes, is_covered
from hostengine.modules.repair.observer import Observer
from hostengine.modules.repair.peers import Peers
from hostengine.modules.repair.publisher import Publisher
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.modules.repair.stored import DISMISSED, REPAIRS, Dismissal, Fault, Hindrance, Repair, Stage
from hostengine.schedulers.scheduler import DrainedBy
from hostengine.workflows.drains import Drains
from hostengine.workflows.runner import Action, End, Next, Runner, Wait
from hostengine.workflows.stored import Progress, Workflow

KEPT_REPAIRS = 100
CANCEL_S = 5  # How long an answer waits for the scheduler. The cancellation is retried after that.
KEPT_FAULTS = 32  # Of one repair.
UNINTERRUPTIBLE = (Stage.RESET, Stage.RESTART_SERVICE)

StepFunction = Callable[[Context, RepairRun], Awaitable[Next | End]]

# With whether the step must be on disk before it acts. Whatever only keeps work away need not be.
STEPS: dict[Stage, tuple[StepFunction, bool]] = {
    Stage.ISOLATE: (draining.isolate, False),
    Stage.DRAIN: (draining.drain, False),
    Stage.BACK_OUT: (draining.back_out, False),
    Stage.WAIT: (waiting.wait, False),
    Stage.RESTART_SERVICE: (remedies.restart_or_reset, True),
    Stage.RESET: (remedies.restart_or_reset, True),
    Stage.REBOOT: (remedies.reboot, True),
    Stage.DIAGNOSE: (returning.diagnose, True),
    Stage.RESUME: (returning.resume, True),
    Stage.STOP: (draining.stop, False),
}


class Repairs(Module):
    def __init__(self, engine: Engine, drains: Drains, peers: Peers) -> None:
        self._engine = engine
        self._node = engine.node
        self._drains = drains
        self._observer = Observer(engine.node, peers)
        self._context = Context(engine, drains, peers, self._observer)
        self._publisher = Publisher(engine, drains)
        actions = {str(stage): Action(partial(self._act, act), disk) for stage, (act, disk) in STEPS.items()}
        self._runner = Runner(engine, REPAIRS, actions, KEPT_REPAIRS, self._on_change)
        self._journalled_wait: object = None
        self._decision: object = None
        self._is_watching = False
        self._has_begun = False
        self._has_looked = False  # For a drain that an earlier engine has left.

    def configure(self, level: Level, settings: RepairSettings) -> None:
        """Nothing is done before the first call."""
        self._context.level = level
        self._context.settings = settings
        if not self._has_begun:
            self._has_begun = True
            self._take_up()
        self._runner.wake()
        self._engine.step_soon()

    @property
    def level(self) -> Level:
        return self._context.level

    @property
    def current(self) -> Workflow[Repair] | None:
        return history.current(self._node.definitions)

    @property
    def holds_node(self) -> bool:
        return history.holds_node(self._node.definitions)

    # What clients ask.

    def approve(self, number: int) -> int:
        """Returns the id of the repair that goes on. One that has ended is followed by a new one."""
        workflow = self._require_current(number)
        repair = workflow.data
        if not self.level.includes(Level.DRAIN):
            raise Refusal(Code.CONFLICT, f"--repair is {self.level}, so no repair goes on")
        if workflow.is_open and not (repair.hindrance and repair.hindrance.can_be_approved):
            why = workflow.step.note or f"it is at its step {workflow.step.name}"
            raise Refusal(Code.CONFLICT, f"repair {number} waits for nothing that an approval gives: {why}")
        self._announce(report.notice("repair_approved", workflow, "is approved"))
        if not workflow.is_open:
            return self._start(self._faults(), workflow, frozenset({Hindrance.LIMIT, Hindrance.BREAKER}))
        approved = repair.approved | {each for each in Hindrance if each is repair.hindrance}
        self._runner.update(number, replace(repair, approved=approved, hindrance=None))
        self._runner.wake()
        return number

    async def cancel(self, number: int, resumes: bool) -> None:
        workflow = self._require_current(number)
        step = workflow.step
        if not workflow.is_open:
            if not resumes:
                raise Refusal(Code.CONFLICT, f"repair {number} is over. With `resume`, this returns the node")
            try:
                await self._let_go(workflow, "has returned the node, on request")
            except Wait as wait:
                raise Refusal(Code.NO_ANSWER, str(wait)) from None
            return
        if step.name in UNINTERRUPTIBLE and step.state is Progress.RUNNING:
            raise Refusal(Code.IN_USE, f"repair {number} is in the middle of its step {step.name}: try again after it")
        self._stop(workflow, "a person has asked for that", resumes)
        await self._engine.until(lambda: not self._runner.all[number].is_open, CANCEL_S)

    def _require_current(self, number: int) -> Workflow[Repair]:
        current = self.current
        if not current or current.id != number:
            raise Refusal(Code.CONFLICT, f"repair {number} is over, and keeps nothing out")
        return current

    # What the node asks.

    def evaluate(self, now: float) -> None:
        if not self._has_begun:
            return
        if self.level is not Level.DRY_RUN:
            self._publisher.show(self._observer.findings(), is_complete=not self._observer.doubt_of_node())
        current = self.current
        if current and current.is_open:
            self._follow(current)
        elif self.level is not Level.OFF:
            self._start_if_due(current)
        self._end_dismissals(now)
        if self._needs_watching() and not self._is_watching:
            self._is_watching = True
            self._engine.spawn(self._watch(), self.part)

    # Starting.

    def _take_up(self) -> None:
        for workflow in self._runner.open:
            repair = workflow.data
            if repair.gpu_settings and repair.reboot and repair.reboot.boot_id != self._node.boot_id:
                self._context.peers.config.put_back(repair.gpu_settings)
                self._runner.update(workflow.id, replace(repair, gpu_settings={}))
            if not repair.is_dry_run and not self.level.includes(Level.DRAIN) and workflow.step.name != Stage.STOP:
                self._stop(self._runner.all[workflow.id], f"--repair is now {self.level}", resumes=False)
        self._runner.go_on()

    def _faults(self) -> list[Fault]:
        return self._observer.faults(self._context.settings.repair_warnings)

    def _start_if_due(self, ended: Workflow[Repair] | None) -> None:
        """A node that an ended repair keeps out is a person's. One of which it keeps only cards out still works."""
        is_dry_run = self.level is Level.DRY_RUN
        faults = self._faults()
        dismissed = [
            each.signature for each in self._node.definitions.value(DISMISSED) if each.is_dry_run == is_dry_run
        ]
        is_new = not all(is_covered(fault, dismissed) for fault in causes(faults))
        if not is_new or self._node.definitions.is_driver_detached:
            return
        if is_dry_run:
            self._start(faults)
            self._dismiss(faults, is_dry_run=True)
        elif not self.holds_node or not ended:
            self._start(faults, ended)

    def _start(
        self,
        faults: Sequence[Fault],
        ended: Workflow[Repair] | None = None,
        approved: frozenset[Hindrance] = frozenset(),
        is_leftover: bool = False,
    ) -> int:
        """It takes over what the one that has `ended` keeps out, and so must test that too."""
        settings = self._context.settings
        is_dry_run = self.level is Level.DRY_RUN
        cards = ended.data.cards if ended else ()
        # A dry run shows all that the highest level would do.
        level = Level.REBOOT if is_dry_run else self.level
        slots = [card.bus_id for card in cards]
        is_isolated = decisions.can_isolate(faults, slots, len(self._node.host.cards), level, settings)
        repair = Repair(
            is_dry_run,
            _merged(ended.data.faults if ended else (), faults),
            is_retry=ended is not None or is_leftover,
            is_over_limit=decisions.is_over_limit(self._runner.all.values(), is_dry_run, settings, time.time()),
            approved=approved,
            cards=cards,
            is_of_node=not is_isolated or self.holds_node,
        )
        if ended:
            self._runner.update(ended.id, draining.released(ended.data))
        return self._runner.start(repair, Stage.DRAIN if repair.is_of_node else Stage.ISOLATE).id

    async def _act(self, act: StepFunction, run: RepairRun) -> Next | End:
        return await (rehearse if run.data.is_dry_run else act)(self._context, run)

    # While one is open.

    def _follow(self, workflow: Workflow[Repair]) -> None:
        """New faults join it. It is woken when there is news, so that it can ask the scheduler seldom."""
        repair = workflow.data
        seen = self._context.observe(repair)
        if seen.faults and not seen.pause:
            repair = replace(repair, faults=_merged(repair.faults, seen.faults), is_tested=False)
            self._runner.update(workflow.id, repair)
        is_applying = workflow.step.name in UNINTERRUPTIBLE and repair.attempts and not repair.attempts[-1].is_over
        if is_applying:  # Its own attempt is no news. One that is refused would else be tried again without a pause.
            return
        decision = decisions.decide(repair, seen, self.level, self._context.settings)
        gist = (type(decision), [fault.signature for fault in seen.faults], seen.doubt is None, seen.pause)
        if gist != self._decision:
            self._decision = gist
            self._runner.wake()

    def _stop(self, workflow: Workflow[Repair], reason: str, resumes: bool) -> None:
        ending = (Progress.CANCELLED, reason)
        self._runner.update(workflow.id, replace(workflow.data, ending=ending, returns_at_stop=resumes, hindrance=None))
        self._runner.interrupt(workflow.id, Next(Stage.STOP, reason, Progress.CANCELLED))

    def _on_change(self, before: Workflow[Repair] | None, after: Workflow[Repair]) -> None:
        self._node.revision += 1
        for notice in report.notices(before, after):
            self._announce(notice, after.data.is_dry_run)
        if before and before.is_open and not after.is_open and after.data.ending:
            self._dismiss([*after.data.faults, *self._faults()], is_dry_run=False)
        hindrance = after.data.hindrance
        wait = (after.id, after.step.started, hindrance or after.step.note)
        is_shown = before is not None and after.step.note != before.step.note
        if after.state is Progress.WAITING and is_shown and wait != self._journalled_wait:
            self._journalled_wait = wait
            kind = "repair_needs_person" if hindrance else "repair_waiting"
            self._announce(report.notice(kind, after, f"waits: {after.step.note}", step=str(after.step.name)))

    def _announce(self, notice: Notice, is_dry_run: bool = False) -> None:
        self._node.notices.append(notice)
        if not is_dry_run and self.level is not Level.DRY_RUN:
            self._publisher.announce(notice.kind, notice.message, notice.kind in WARNING_KINDS)

    # After one has failed, or was cancelled.

    def _dismiss(self, faults: Iterable[Fault], is_dry_run: bool) -> None:
        added = {Dismissal(fault.signature, is_dry_run) for fault in faults}
        self._node.amend(lambda stored: stored.with_value(DISMISSED, stored.value(DISMISSED) | added))

    def _end_dismissals(self, now: float) -> None:
        dismissed = self._node.definitions.value(DISMISSED)
        if not dismissed or self._observer.doubt_of_node():
            return
        gone = {each for each in dismissed if self._observer.is_gone(each.signature.entity, each.signature.rule, now)}
        if gone:
            self._node.amend(lambda stored: stored.with_value(DISMISSED, stored.value(DISMISSED) - gone))

    def _needs_watching(self) -> bool:
        current = self.current
        if current and current.is_open:
            return False
        if current:
            return self.level is not Level.DRY_RUN
        return (bool(self._drains.error) or not self._has_looked) and self.level is not Level.OFF

    async def _watch(self) -> None:
        """Notices a drain that was left behind, an operator who resumes the node, and a scheduler that is back."""
        try:
            while self._needs_watching():
                with suppress(Wait):
                    await self._look(self.current)
                await asyncio.sleep(context.LAST_POLL_S)
        finally:
            self._is_watching = False

    async def _look(self, ended: Workflow[Repair] | None) -> None:
        was_held = bool(self._drains.reasons)
        state = await self._drains.state()
        is_first = not self._has_looked
        self._has_looked = True
        if ended is not self.current or self.level is Level.DRY_RUN:  # A dry run only shows that it can ask.
            return
        if not ended:
            if is_first and not (was_held or self._drains.reasons) and (fault := leftovers.fault_of(state)):
                self._start([fault, *self._faults()], is_leftover=True)
        elif self.holds_node:
            if state.drained_by is DrainedBy.NOBODY:
                await self._let_go(ended, "no longer keeps the node out, as someone else has resumed it")
        else:  # A boot may have undone it.
            with self._drains.asking():
                await self._drains.scheduler.exclude(ended.data.cards, f"repair {ended.id}: {ended.reason}")

    async def _let_go(self, ended: Workflow[Repair], text: str) -> None:
        await draining.release(self._context, RepairRun(self._runner, ended.id))
        self._announce(report.notice("repair_released", ended, text))
        self._engine.step_soon()


def _merged(known: tuple[Fault, ...], found: Sequence[Fault]) -> tuple[Fault, ...]:
    signatures = {fault.signature for fault in known}
    new = sorted((fault for fault in found if fault.signature not in signatures), key=lambda fault: fault.is_effect)
    return (*known, *new)[:KEPT_FAULTS]

"""Runs a policy's actions beside the sampling, and journals what becomes of each."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.core.module import Module
from hostengine.core.notices import Detail, Notice
from hostengine.core.remedy import Remedy
from hostengine.engine import Engine
from hostengine.engine.journal import tenant_view
from hostengine.modules.policy import destinations, messages, notify, program, reset, webhook
from hostengine.modules.policy.action_queue import ActionOutcome, ActionQueue, QueuedAction
from hostengine.modules.policy.conditions import REPAIR
from hostengine.modules.policy.episodes import ActionRequest, mark_if_drill
from hostengine.modules.policy.failure import ActionFailed, PermanentFailure
from hostengine.modules.policy.stored import POLICIES, Action, ActionType, Message, PendingAction, Policy, Timestamp
from hostengine.modules.policy.subjects import find_attached

log = logging.getLogger(__name__)

VALIDATION_S = 5
PARTS: dict[ActionType, str] = {action_type: f"action/{action_type}" for action_type in get_args(ActionType)}


def require_well_formed_actions(policy: Policy) -> None:
    """As much of `Actions.validate` as needs neither the node nor the network."""
    for action in policy.actions:
        if action.type == "program" and not program.is_file_name(action.target):
            raise Refusal(Code.INVALID, "a program goes by the name of its file: give no path and no arguments")
        if action.type == "webhook":
            try:
                webhook.require_well_formed(action.target)
            except ActionFailed as failure:
                raise Refusal(Code.INVALID, f"the webhook cannot work: {failure}") from None
        if action.type == "notify":
            try:
                with suppress(notify.SenderFailed):  # That must not keep an engine from starting.
                    notify.check(action.target)
            except ActionFailed as failure:
                raise Refusal(Code.INVALID, f"the notification cannot work: {failure}") from None


def _noun(action: Action) -> str:
    return "notification" if action.type == "notify" else action.type


class Actions(Module):
    def __init__(self, engine: Engine, folder: Path, resetter: reset.Resetter) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()  # By type and outcome.
        self._engine = engine
        self._node = engine.node
        self._folder = folder
        self._resetter = resetter
        self._queue = ActionQueue(engine.node, self._now())

    @property
    def failing(self) -> Counter[str]:
        """The pending actions whose last try has failed, by type."""
        return self._queue.failing

    async def validate(self, policy: Policy) -> None:
        """Refuse an action that cannot work."""
        for action in policy.actions:
            try:
                async with asyncio.timeout(None if action.type == "notify" else VALIDATION_S):  # It has its own.
                    await self._validate_action(action)
            except ActionFailed as failure:
                raise Refusal(Code.INVALID, f"the {_noun(action)} cannot work: {failure}") from None
            except TimeoutError:
                message = f"the {action.type} cannot work: it could not be checked in {VALIDATION_S} s"
                raise Refusal(Code.INVALID, message) from None

    async def send_test_messages(self, group: int) -> list[types.Delivery]:
        """One try for each notify action of the group's policy, which is neither stored nor journalled."""
        self._node.definitions.group(group)  # Refuses one that does not exist.
        policy = self._node.definitions.rows(POLICIES).get(group)
        urls = [action.target for action in policy.actions if action.type == "notify"] if policy else []
        message = messages.of_test(self._origin(), group)
        return await asyncio.gather(*(_deliver(url, message) for url in urls))

    def enqueue(self, request: ActionRequest, notice: Notice) -> None:
        attached = find_attached(self._node, request.episode.subject)
        now = self._now()
        seq = self._latest_seq()
        tenants = self._node.affected_by(notice, now.monotonic)
        new = []
        for action in request.actions:
            pending = PendingAction(
                action=action,
                episode=request.episode,
                binding_id=attached.binding_id if attached else None,
                since=now,
                seq=seq,
                kind=notice.kind,
                message=notice.message,
                gpu=notice.gpu,
                uuid=notice.uuid,
                data=notice.data,
                tenants=tenants,
            )
            if not pending.is_violation and not action.only_informs:
                continue
            if request.episode.is_drill and not action.only_informs and not action.rehearse:
                self._report(pending, ActionOutcome.SKIPPED, "it would have run, but this is a drill")
                continue
            if action.type == "reset" and request.episode.condition.name == REPAIR:
                self._report(pending, ActionOutcome.SKIPPED, "the repair needs a person, not a reset")
                continue
            if action.type == "reset" and notice.data.get("remedy", Remedy.RESET) != Remedy.RESET:
                self._report(pending, ActionOutcome.SKIPPED, f"the incident's remedy is {notice.data['remedy']}")
                continue
            if request.is_added:
                self._report(pending, ActionOutcome.WAITS, "it was added during the violation, and is run next")
                pending = replace(pending, seq=self._latest_seq())
            if action.type == "notify":
                pending = replace(pending, for_people=messages.of_event(self._origin(), pending, request.violation))
            new.append(pending)
        self._queue.add(new)

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind in ("gpu_reset", "gpu_reset_failed"):
            reset.remember(self._node, str(notice.data["pci_bus_id"]), self._now())

    def evaluate(self, now: float) -> None:
        if self._engine.is_stopping:
            return
        timestamp = self._now()
        for bus_id in self._resetter.slots_in_reset():  # Also one whose engine ended before it could report it.
            reset.remember(self._node, bus_id, timestamp)
        if self._queue.is_empty and not self._node.parts.failures:
            return
        for pending, reason in self._queue.drop_outdated(timestamp):
            self._report(pending, ActionOutcome.DROPPED, reason)
        # A part works again once the action that raised has been tried without raising, or is given up.
        for action_type in PARTS.keys() - self._queue.types_that_raise:
            self._node.parts.succeed(PARTS[action_type])
        for item in self._queue.start_due(timestamp):
            self._engine.spawn(self._try(item), self.part)

    async def _validate_action(self, action: Action) -> None:
        if action.type == "program":
            await asyncio.to_thread(program.find, self._folder, action.target)
        elif action.type == "webhook":
            await webhook.validate(action.target)
        elif action.type == "notify":
            await asyncio.to_thread(notify.check, action.target)
        elif obstacle := await asyncio.to_thread(self._resetter.obstacle):
            raise ActionFailed(obstacle)

    async def _try(self, item: QueuedAction) -> None:
        pending = item.pending
        parts = self._node.parts
        part = PARTS[pending.action.type]
        started = parts.timer()
        try:
            if item.tries == 1:
                await self._engine.stored()  # Briefly: a disk that fails must not keep a node from being drained.
            detail = await self._perform(item)
        except PermanentFailure as failure:
            self._queue.finish(item)
            self._report(pending, ActionOutcome.FAILED, str(failure))
        except ActionFailed as failure:
            item.has_raised = False
            self._postpone(item, failure)
        except asyncio.CancelledError:
            self._report(pending, ActionOutcome.WAITS, "it is cut off, and left to the next engine")
            raise
        except Exception as error:
            item.has_raised = True
            parts.fail_with(part, error)
            self._postpone(item, ActionFailed(f"an error in the engine ({type(error).__name__})"))
        else:
            self._queue.finish(item)
            self._report(pending, ActionOutcome.SUCCEEDED, detail)
        parts.add_time(part, parts.timer() - started)
        self.evaluate(time.monotonic())

    async def _perform(self, item: QueuedAction) -> str:
        pending = item.pending
        if pending.action.type == "reset":
            entity = reset.find_target(self._node, pending.episode.subject)
            return await reset.run(self._node, self._resetter, entity, self._now())
        if pending.for_people:
            return f"{await notify.send(pending.action.target, pending.for_people)}, at try {item.tries}"
        event = {
            "seq": pending.seq,
            "kind": pending.kind,
            "time": pending.since.unix,
            "hostname": self._engine.about.hostname,
            "simulated": self._engine.about.simulated,
            "gpu": pending.gpu,
            "uuid": pending.uuid,
            "message": pending.message,
            "data": pending.data,
            "tenants": [tenant_view(tenant) for tenant in pending.tenants],
        }
        if pending.action.type == "program":
            return await program.run(self._folder, pending.action.target, event)
        answer = await webhook.post(pending.action.target, event)
        return f"{answer}, at try {item.tries}"

    def _postpone(self, item: QueuedAction, failure: ActionFailed) -> None:
        """Only the first wait and the first failure are journalled, or retries would flood the journal and the log."""
        before = item.pending
        outcome = self._queue.postpone(item, failure, self._now())
        if outcome is ActionOutcome.WAITS and item.tries > 1:
            return
        if before.has_failed:
            self.outcomes[before.action.type, outcome.value] += 1
            return
        self._report(before, outcome, str(failure))
        if failure.output:
            log.info("the program %s wrote %r", before.action.target, failure.output)

    def _report(self, pending: PendingAction, outcome: ActionOutcome, detail: str) -> None:
        action = pending.action
        episode = pending.episode
        self.outcomes[action.type, outcome.value] += 1
        name = action.target if action.type == "program" else None  # A URL is a secret.
        data: dict[str, Detail] = {
            "group": episode.group,
            "condition": episode.condition.label,
            "injected": episode.is_drill,
            "type": action.type,
            "program": name,
            "event": pending.kind,
            "outcome": outcome.value,
            "detail": detail,
        }
        if "entity" in pending.data:
            data["entity"] = pending.data["entity"]
        what = f"program {name}" if name else _noun(action)
        verb = f"is {outcome}" if outcome in (ActionOutcome.DROPPED, ActionOutcome.SKIPPED) else outcome
        message = mark_if_drill(f"the {what} for a {pending.kind} of group {episode.group} {verb}: {detail}", episode)
        self._node.notices.append(Notice("policy_action", message, pending.gpu, pending.uuid, data))

    def _latest_seq(self) -> int:
        """The number that the journal will give to the newest notice."""
        return self._engine.journal.last_seq + len(self._node.notices)

    def _origin(self) -> messages.Origin:
        return messages.Origin(self._engine.about.hostname, self._engine.about.simulated, time.time())

    def _now(self) -> Timestamp:
        return Timestamp(self._node.boot_id, time.monotonic(), time.time())


async def _deliver(url: str, message: Message) -> types.Delivery:
    service = destinations.require_well_formed(url).name
    try:
        return types.Delivery(service=service, sent=True, detail=await notify.send(url, message))
    except ActionFailed as failure:
        return types.Delivery(service=service, sent=False, detail=str(failure))

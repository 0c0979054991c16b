"""Each GPU's target: stored before it is applied, watched for drift, and applied again if the driver drops it."""

import asyncio
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from dcgmi_py import types
from hostengine.core import changes
from hostengine.core.definitions import ALL_GPUS, Definitions, without
from hostengine.core.entity import State
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.messages import SettingValue
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.restoring import RESTORE_S, Restorer
from hostengine.core.sessions import Session
from hostengine.engine import Engine
from hostengine.engine.requests import ReadFields
from hostengine.modules.config.apply import Values, announce, apply_all, apply_setting, read_and_check
from hostengine.modules.config.declared import DeclaredSettings
from hostengine.modules.config.settings import (
    DEFAULT_CLOCKS,
    DRIFT_INTERVAL_S,
    ECC,
    PERSISTENCE,
    SETTINGS,
    SHOWN,
    Settings,
    agrees,
    as_text,
    current,
)
from hostengine.modules.config.stored import TARGETS, Target, with_suspended, with_target

UNKNOWN = "unknown"  # As the value of a setting that could be neither applied nor read.


class Config(Module, Restorer):
    def __init__(
        self, engine: Engine, declared: DeclaredSettings, is_resetting: Callable[[Definitions, str], bool]
    ) -> None:
        self._declared = declared
        self._engine = engine
        self._node = engine.node
        self._lock = asyncio.Lock()
        self._is_changing = False  # Meanwhile a difference is no drift.
        self._restoring: set[Gpu] = set()
        self._sessions: dict[Gpu, Session | None] = {}  # The driver process under which each was last restored.
        self._is_resetting = is_resetting

    @property
    def targets(self) -> dict[Gpu, Target]:
        """Of the attached GPUs that have one."""
        found = {gpu: self._target(gpu) for gpu in self._node.inventory.attached}
        return {gpu: target for gpu, target in found.items() if target}

    def awaits_target(self, gpu: Gpu) -> bool:
        """A reset or a maintenance has yet to put it back."""
        target = self._target(gpu)
        return target is not None and target.is_suspended

    def may_lack_target(self, gpu: Gpu, values: Values) -> bool:
        """Without persistence mode, a new driver process may have found its settings dropped."""
        target = self._target(gpu)
        if not target or values.get(PERSISTENCE) == 1:
            return False
        if self._sessions.get(gpu) is not self._node.supervisor.main or gpu in self._restoring:
            return True
        # The values may have been read just before it was put back. Only this setting bars work.
        wanted = target.settings.get("compute_mode")
        if wanted is None or "compute_mode" in target.drift:
            return False
        found = current("compute_mode", values)
        return not isinstance(found, Missing) and not agrees(found, wanted)

    # What clients ask.

    async def view(self, gpu: Gpu, read: ReadFields) -> types.Config:
        return self._view(gpu, await read(gpu, SHOWN))

    async def views(self, group: int, read: ReadFields) -> list[types.Config]:
        """A GPU that does not answer has that as the reason for each value."""

        async def view(gpu: Gpu) -> types.Config:
            try:
                return await self.view(gpu, read)
            except Refusal as refusal:
                if refusal.code is not Code.NO_ANSWER:
                    raise
                reason = Missing(gpu.state) if gpu.state in (State.LOST, State.HUNG) else Missing.TIMED_OUT
                return self._view(gpu, dict.fromkeys(SHOWN, reason))

        return await asyncio.gather(*map(view, changes.attached_gpus(self._node, group, whole=True)))

    async def set(self, group: int, settings: Settings) -> list[types.Config]:
        if not settings:
            raise Refusal(Code.INVALID, f"give at least one of {', '.join(SETTINGS)}")
        async with self._lock:
            gpus = changes.attached_gpus(self._node, group, whole=True)
            for gpu in gpus:
                self._declared.refuse_change(gpu, settings)
            return await self._apply(dict.fromkeys(gpus, settings), "config_set")

    async def enforce(self, group: int) -> list[types.Config]:
        async with self._lock:
            gpus = changes.attached_gpus(self._node, group, whole=True)
            wanted = {gpu: dict(target.settings) for gpu, target in self.targets.items() if gpu in gpus}
            declared = [gpu for gpu in gpus if self._declared.of(gpu)]
            if not wanted and not declared:
                names = ", ".join(f"GPU {gpu.id}" for gpu in gpus)
                raise Refusal(Code.NOT_CONFIGURED, f"no GPU of group {group} has a target ({names}): set one first")
            try:
                views = await self._apply(wanted, "config_enforced") if wanted else []
            finally:  # A target that fails does not keep the file's settings from being made.
                await self._declared.enforce(declared, RESTORE_S)
            by_id = {view["gpu"]: view for view in views}
            for gpu in declared:
                by_id[gpu.id] = self._view(gpu, (await self._engine.requests.send(gpu, SHOWN)).values)
            return [by_id[gpu.id] for gpu in gpus if gpu.id in by_id]

    async def forget(self, group: int) -> None:
        """Also those that a reset or a maintenance would put back."""

        def change(node: Node) -> Definitions:
            old = node.definitions
            uuids = old.rows(TARGETS) if group == ALL_GPUS else old.group(group).members
            return old.without_rows(TARGETS, *uuids)

        async with self._lock:
            gpus = [gpu for gpu in self._node.members(group) if self._target(gpu)]
            await self._engine.change(change)
            self._node.notices += [
                gpu.notice("config_forgotten", "keeps its settings, but has no target") for gpu in gpus
            ]
            self._engine.refresh()
            await self._engine.stored()

    # What a reset or a maintenance asks.

    def before_maintenance(self, definitions: Definitions) -> Definitions:
        return with_suspended(definitions, {self._node.binding_id(binding) for binding in self._node.host.bound})

    def before_detach(self, definitions: Definitions) -> Definitions:
        """A plain detach forgets every target."""
        return definitions.with_rows(TARGETS, {})

    def before_reset(self, definitions: Definitions, bus_id: str) -> Definitions:
        bindings = [binding for binding in self._node.host.bound if binding.bus_id == bus_id]
        return with_suspended(definitions, {self._node.binding_id(binding) for binding in bindings})

    def before_unbind(self, definitions: Definitions, bus_id: str) -> Definitions:
        """A target that is not suspended ends with its binding anyway."""
        uuid = self._node.occupant(bus_id) or ""
        target = definitions.rows(TARGETS).get(uuid)
        return definitions.without_rows(TARGETS, uuid) if target and target.is_suspended else definitions

    def saved(self) -> dict[str, Settings]:
        """By UUID. Targets end with the boot, so a repair keeps them over its reboot."""
        return {uuid: dict(target.settings) for uuid, target in self._node.definitions.rows(TARGETS).items()}

    def put_back(self, saved: Mapping[str, Mapping[str, SettingValue]]) -> None:
        """Each is applied when its GPU answers."""
        targets = {uuid: Target(None, settings) for uuid, settings in saved.items()}
        self._node.amend(lambda old: old.with_rows(TARGETS, {**targets, **old.rows(TARGETS)}))

    def lacking(self, bus_ids: Container[str]) -> str | None:
        """Names a GPU in these slots that does not have its settings, or any whose declared ones are not yet tried."""
        for gpu in self._declared.awaited():
            return f"the declared settings of GPU {gpu.id} are not yet made"
        for gpu, target in self.targets.items():
            if gpu.binding.bus_id in bus_ids and (target.is_suspended or target.drift):
                return f"GPU {gpu.id} lacks its settings ({', '.join(target.drift or target.settings)})"
        return None

    def has_restored(self) -> bool:
        answering = [gpu for gpu in self._node.inventory.attached if gpu.state is State.OK]
        is_awaited = any(map(self.awaits_target, answering)) or bool(self._declared.awaited())
        return self._node.definitions.is_driver_detached or not is_awaited

    # What the node asks.

    def required_watches(self) -> Iterator[LiveWatch]:
        for gpu, target in self.targets.items():
            fields = tuple(field for name in target.settings for field in SETTINGS[name])
            yield LiveWatch(fields, DRIFT_INTERVAL_S, entities=(gpu.entity,))

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind == "gpu_detached" and notice.uuid:
            self._amend(notice.uuid, _after_detach)

    def evaluate(self, now: float) -> None:
        node = self._node
        if not node.definitions.rows(TARGETS):
            return
        main = node.supervisor.main
        self._drop_declared()
        for gpu, target in self.targets.items():
            if gpu in self._restoring or self._is_changing or self._is_in_operation(node.definitions, gpu):
                continue
            if not target.is_suspended and self._sessions.get(gpu) is main:
                self._compare(gpu, target, {field: node.latest(gpu.entity, field, now) for field in SHOWN})
            elif main and main.settled_at is not None and gpu.state is State.OK:
                self._sessions[gpu] = main
                self._restoring.add(gpu)
                self._engine.spawn(self._restore(gpu), self.part)

    def _drop_declared(self) -> None:
        """A setting of the file takes the place of one that a client has made."""
        for gpu, target in self.targets.items():
            if names := target.settings.keys() & self._declared.of(gpu).keys():
                self._amend(_uuid(gpu), partial(_without_settings, tuple(names)))

    def _compare(self, gpu: Gpu, target: Target, values: Values) -> None:
        drift = dict(target.drift)
        for name, wanted in target.settings.items():
            found = current(name, values)
            if isinstance(found, Missing):
                continue
            if agrees(found, wanted):
                drift.pop(name, None)
            else:
                drift[name] = as_text(found)
            if (name in drift) != (name in target.drift):
                kind = "config_drift" if name in drift else "config_drift_cleared"
                text = f"has {name} {as_text(found)}, and its target is {as_text(wanted)}"
                notice = gpu.notice(kind, text, setting=name, current=as_text(found), target=as_text(wanted))
                self._node.notices.append(notice)
        if drift != target.drift:
            self._amend(_uuid(gpu), lambda target: replace(target, drift=drift))

    # Applying a target again.

    async def _restore(self, gpu: Gpu) -> None:
        try:
            async with self._lock:
                if target := self._target(gpu):
                    await self._reapply(gpu, target)
        except Exception as error:
            self._sessions.pop(gpu, None)  # Nothing is known of its settings, so the next `evaluate` tries again.
            if not isinstance(error, Refusal):
                raise
            if gpu.is_attached:
                self._node.notices.append(gpu.notice("config_failed", f"could not get its settings back: {error}"))
        finally:
            self._restoring.remove(gpu)

    async def _reapply(self, gpu: Gpu, target: Target) -> None:
        """Without persistence mode, the driver forgets the settings whenever our process is its last client to go."""
        binding_id = self._node.binding_id(gpu.binding)
        values = (await self._engine.requests.send(gpu, SHOWN)).values
        if values[PERSISTENCE] == 1 and not target.is_suspended:
            return
        applied: Settings = {}
        failed: dict[str, str] = {}
        for name in SETTINGS:
            if name not in target.settings:
                continue
            wanted = target.settings[name]
            found = current(name, values)
            if not isinstance(found, Missing):
                has_drifted_before = not target.is_suspended and target.drift.get(name) == as_text(found)
                if has_drifted_before or agrees(found, wanted):
                    continue
            if await self._try_to_apply(gpu, name, wanted):
                applied[name] = wanted
            elif isinstance(found, Missing):
                failed[name] = UNKNOWN

        def resume(old: Definitions) -> Definitions:
            target = old.rows(TARGETS).get(_uuid(gpu))
            if not target or self._is_in_operation(old, gpu):
                return old
            resumed = Target(binding_id, target.settings, {**_after_applying(applied, target).drift, **failed})
            return with_target(old, _uuid(gpu), resumed)

        if gpu.state is State.OK:
            self._node.amend(resume)
        if applied:
            announce(self._node, gpu, "config_restored", applied)

    async def _try_to_apply(self, gpu: Gpu, name: str, value: SettingValue) -> bool:
        """One that a new driver refuses must not cost the others."""
        try:
            await apply_setting(self._engine, gpu, name, value)
        except Refusal as refusal:
            if not gpu.is_attached:
                raise
            self._node.notices.append(
                gpu.notice("config_failed", f"could not get {name} back: {refusal}", setting=name)
            )
            return False
        return True

    # Applying a change.

    async def _apply(self, wanted: Mapping[Gpu, Settings], kind: str) -> list[types.Config]:
        before = await read_and_check(self._engine, wanted)
        earlier = {gpu: self._target(gpu) or Target(self._node.binding_id(gpu.binding)) for gpu in wanted}
        self._is_changing = True
        try:
            await self._engine.change(partial(self._with_targets, wanted))
            try:
                after = await apply_all(self._engine, wanted, before, earlier)
            except Refusal:
                await self._revert_targets(earlier)
                raise
        finally:
            self._is_changing = False
        for gpu, settings in wanted.items():
            if not earlier[gpu].settings:
                self._sessions[gpu] = self._node.supervisor.main
            self._amend(_uuid(gpu), partial(_after_applying, settings))
            announce(self._node, gpu, kind, settings)
        self._engine.refresh()
        await self._engine.stored()
        return [self._view(gpu, values) for gpu, values in after.items()]

    def _with_targets(self, wanted: Mapping[Gpu, Settings], node: Node) -> Definitions:
        new = node.definitions
        for gpu, settings in wanted.items():
            if not gpu.is_attached or self._is_in_operation(node.definitions, gpu):
                raise Refusal(Code.DETACHED, f"GPU {gpu.id} is being detached or reset. Nothing was changed")
            old = self._target(gpu) or Target(node.binding_id(gpu.binding))
            merged = {name: value for name, value in {**old.settings, **settings}.items() if value != DEFAULT_CLOCKS}
            new = with_target(new, _uuid(gpu), replace(old, settings=merged))
        return new

    async def _revert_targets(self, earlier: Mapping[Gpu, Target]) -> None:
        attached = [gpu for gpu in earlier if gpu.is_attached]

        def revert(old: Definitions) -> Definitions:
            new = old
            for gpu, target in earlier.items():
                if stored := old.rows(TARGETS).get(_uuid(gpu)):  # A reset may have suspended it meanwhile.
                    new = with_target(new, _uuid(gpu), replace(target, binding_id=stored.binding_id))
                elif gpu in attached:
                    new = with_target(new, _uuid(gpu), target)
            return new

        self._node.amend(revert)
        with suppress(Refusal):  # Then it is stored when the disk takes writes again.
            await self._engine.change(lambda node: replace(node.definitions))  # A new object forces a write.

    def _amend(self, uuid: str, amendment: Callable[[Target], Target]) -> None:
        def amend(old: Definitions) -> Definitions:
            target = old.rows(TARGETS).get(uuid)
            return with_target(old, uuid, amendment(target)) if target else old

        if uuid in self._node.definitions.rows(TARGETS):
            self._node.amend(amend)

    def _target(self, gpu: Gpu) -> Target | None:
        """None also if the card was bound anew while no engine ran."""
        target = self._node.definitions.rows(TARGETS).get(gpu.uuid or "")
        return target if target and target.binding_id in (None, self._node.binding_id(gpu.binding)) else None

    def _is_in_operation(self, definitions: Definitions, gpu: Gpu) -> bool:
        return definitions.is_driver_detached or self._is_resetting(definitions, gpu.binding.bus_id)

    def _view(self, gpu: Gpu, values: Values) -> types.Config:
        target = self._target(gpu) or Target(None)
        declared = self._declared.of(gpu)
        wanted = {**target.settings, **declared}
        found = {name: current(name, values) for name in SETTINGS}
        known = {name: value for name, value in found.items() if not isinstance(value, Missing)}
        is_pending = "ecc_mode" in known and not isinstance(values[ECC], str) and values[ECC] != known["ecc_mode"]
        shown = dict(known)
        if is_pending:  # The setting is the mode after the next reset, and the view has the mode in force.
            shown["ecc_mode"] = bool(values[ECC])

        def differs(name: str) -> bool:
            if name in known and wanted[name] != DEFAULT_CLOCKS:
                return not agrees(known[name], wanted[name])
            return name in target.drift or name in self._declared.differing(gpu)

        return types.Config(
            gpu=gpu.id,
            target=cast(types.Settings, {name: wanted.get(name) for name in SETTINGS}),
            current=cast(types.Settings, {name: shown.get(name) for name in SETTINGS}),
            missing={name: value for name, value in found.items() if isinstance(value, Missing)},
            drift=list(filter(differs, wanted)),
            declared=list(declared),
            reset_required=is_pending,
        )


def _uuid(gpu: Gpu) -> str:
    """A GPU that has answered has one."""
    return cast(str, gpu.uuid)


def _after_detach(target: Target) -> Target:
    """It ends, unless a reset or a maintenance will put it back."""
    return target if target.is_suspended else replace(target, settings={})


def _without_settings(names: tuple[str, ...], target: Target) -> Target:
    return replace(target, settings=without(target.settings, *names), drift=without(target.drift, *names))


def _after_applying(applied: Settings, target: Target) -> Target:
    """Drift that can be read ends at the next comparison, which journals that."""
    ended = [name for name, value in target.drift.items() if name in applied and value == UNKNOWN]
    dropped = target.drift.keys() - target.settings.keys()
    return replace(target, drift=without(target.drift, *ended, *dropped))

"""Each GPU's target. A request is checked against every GPU, and then made on all of them or on none."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from dcgmi_py import types
from hostengine.core import changes
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.messages import SettingValue
from hostengine.core.module import Module
from hostengine.core.plan import LiveWatch
from hostengine.core.sessions import Session
from hostengine.core.states import GpuState, Notice
from hostengine.engine import Engine
from hostengine.modules.config.settings import (
    CODES,
    DEFAULT_CLOCKS,
    ECC,
    PERSISTENCE,
    SETTINGS,
    SHOWN,
    Settings,
    agrees,
    as_text,
    check,
    current,
    fields_to_check,
)

DRIFT_INTERVAL_S = 2


class NotMade(Refusal):
    """The driver turned a setting down."""


@dataclass
class Target:
    session: Session | None  # The driver process under which it was last seen to.
    settings: Settings = field(default_factory=dict)
    drift: set[str] = field(default_factory=set)

    @property
    def comparable(self) -> list[str]:
        return [name for name in self.settings if SETTINGS[name]]


class Config(Module):
    def __init__(self, engine: Engine) -> None:
        self.targets: dict[Gpu, Target] = {}
        self._engine, self._node = engine, engine.node
        self._turn = asyncio.Lock()
        self._busy = 0  # Changes that are under way, in which a difference is no drift.

    # What clients ask.

    async def view(self, gpu: Gpu) -> types.Config:
        return self._view(gpu, await self._engine.requests.read(gpu, SHOWN))

    async def views(self, group: int) -> list[types.Config]:
        """A GPU that does not answer has that as the reason for each value."""

        async def view(gpu: Gpu) -> types.Config:
            try:
                return await self.view(gpu)
            except Refusal as refusal:
                if refusal.code is not Code.NO_ANSWER:
                    raise
                reason = Missing(gpu.state) if gpu.state in (GpuState.LOST, GpuState.HUNG) else Missing.TIMED_OUT
                return self._view(gpu, dict.fromkeys(SHOWN, reason))

        return await asyncio.gather(*map(view, changes.attached_gpus(self._node, group, whole=True)))

    async def set(self, group: int, settings: Settings) -> list[types.Config]:
        if not settings:
            raise Refusal(Code.INVALID, f"give at least one of {', '.join(SETTINGS)}")
        async with self._turn:
            gpus = changes.attached_gpus(self._node, group, whole=True)
            return await self._apply(dict.fromkeys(gpus, settings), "config_set")

    async def enforce(self, group: int) -> list[types.Config]:
        async with self._turn:
            gpus = [gpu for gpu in changes.attached_gpus(self._node, group, whole=True) if gpu in self.targets]
            if not gpus:
                raise Refusal(Code.NOT_CONFIGURED, f"no GPU of group {group} has a target: set one first")
            return await self._apply({gpu: dict(self.targets[gpu].settings) for gpu in gpus}, "config_enforced")

    async def forget(self, group: int) -> None:
        async with self._turn:
            for gpu in self._node.members(group):
                if self.targets.pop(gpu, None):
                    self._node.notices.append(gpu.notice("config_forgotten", "keeps its settings, but has no target"))
            self._engine.refresh()

    # What the node asks.

    def follow(self) -> Iterator[LiveWatch]:
        for gpu, target in self.targets.items():
            fields = tuple(field for name in target.settings for field in SETTINGS[name])
            yield LiveWatch(fields, DRIFT_INTERVAL_S, gpus=(gpu.id,))

    def hear(self, notice: Notice, now: float) -> None:
        if notice.kind == "gpu_detached":
            self.targets = {gpu: target for gpu, target in self.targets.items() if gpu.id != notice.gpu}

    def review(self, now: float) -> None:
        main = self._node.supervisor.main
        for gpu, target in self.targets.items():
            if target.session is not main:
                if main and main.settled_at is not None and gpu.state is GpuState.OK:
                    target.session, self._busy = main, self._busy + 1
                    self._engine.spawn(self._restore(gpu, target))
            elif not self._busy:
                self._compare(gpu, target, {field: self._node.latest(gpu, field, now) for field in SHOWN})

    def _compare(self, gpu: Gpu, target: Target, values: Mapping[int, Value]) -> None:
        for name, wanted in target.settings.items():
            found = current(name, values)
            if isinstance(found, Missing) or agrees(found, wanted) == (name not in target.drift):
                continue
            target.drift ^= {name}
            kind = "config_drift" if name in target.drift else "config_drift_cleared"
            text = f"has {name} {as_text(found)}, and its target is {as_text(wanted)}"
            notice = gpu.notice(kind, text, setting=name, current=as_text(found), target=as_text(wanted))
            self._node.notices.append(notice)

    async def _restore(self, gpu: Gpu, target: Target) -> None:
        """Without persistence mode, the driver forgets the settings whenever our process is its last client to go."""
        try:
            async with self._turn:
                values = (await self._engine.requests.send(gpu, [PERSISTENCE])).values
                if values[PERSISTENCE] != 1 and self.targets.get(gpu) is target:
                    await self._apply({gpu: dict(target.settings)}, "config_restored")
        except Refusal as refusal:
            if gpu.is_attached:
                self._node.notices.append(gpu.notice("config_failed", f"could not get its settings back: {refusal}"))
        finally:
            self._busy -= 1

    # Making a change.

    async def _apply(self, wanted: Mapping[Gpu, Settings], kind: str) -> list[types.Config]:
        bindings, before = {gpu: gpu.binding for gpu in wanted}, dict[Gpu, dict[int, Value]]()
        for gpu, settings in wanted.items():
            before[gpu] = dict((await self._engine.requests.send(gpu, fields_to_check(settings))).values)
            for name, value in settings.items():
                check(gpu, name, value, before[gpu])
        self._busy += 1
        try:
            after = await self._make_all(wanted, before)
        finally:
            self._busy -= 1
        for gpu, settings in wanted.items():
            if gpu.is_attached and gpu.binding == bindings[gpu]:
                self._remember(gpu, settings, kind)
        self._engine.refresh()
        return [self._view(gpu, values) for gpu, values in after.items()]

    async def _make_all(
        self, wanted: Mapping[Gpu, Settings], before: Mapping[Gpu, dict[int, Value]]
    ) -> dict[Gpu, dict[int, Value]]:
        after, undo = dict(before), list[tuple[Gpu, str, SettingValue]]()
        try:
            for name in SETTINGS:
                for gpu in (gpu for gpu, settings in wanted.items() if name in settings):
                    old = current(name, before[gpu])
                    if isinstance(old, Missing):  # Then the best guess is what this engine set last.
                        old = self._wanted(gpu).get(name, DEFAULT_CLOCKS)
                    elif agrees(old, wanted[gpu][name]):
                        continue
                    undo.append((gpu, name, old))
                    try:
                        after[gpu] = await self._make(gpu, name, wanted[gpu][name])
                    except NotMade:  # After any other failure it may have been made, or something like it.
                        undo.pop()
                        raise
        except Refusal as refusal:
            raise Refusal(refusal.code, f"{refusal}. {await self._roll_back(undo)}") from None
        return after

    async def _make(self, gpu: Gpu, name: str, value: SettingValue) -> dict[int, Value]:
        reply, what = await self._engine.requests.send(gpu, SHOWN, (name, value)), f"{name} {as_text(value)}"
        if reply.refusal:
            reason, text = reply.refusal
            text = "no permission: the engine must run as root" if reason is Missing.NO_PERMISSION else text
            raise NotMade(CODES.get(reason, Code.CONFIG_FAILED), f"cannot set {what} on GPU {gpu.id}: {text}")
        found = current(name, reply.values)
        if not (isinstance(found, Missing) or value == DEFAULT_CLOCKS or agrees(found, value)):
            raise Refusal(Code.CONFIG_FAILED, f"GPU {gpu.id} took {what}, but shows {as_text(found)}")
        return dict(reply.values)

    async def _roll_back(self, undo: list[tuple[Gpu, str, SettingValue]]) -> str:
        left = []
        for gpu, name, old in reversed(undo):
            try:
                await self._make(gpu, name, old)
            except Refusal as refusal:
                left.append(f"{name} on GPU {gpu.id}, which was {as_text(old)}")
                self._node.notices.append(gpu.notice("config_failed", f"could not be rolled back: {refusal}"))
        if left:
            return f"These could not be rolled back, and may have changed: {'; '.join(left)}"
        return "What had been set was rolled back" if undo else "Nothing was changed"

    def _remember(self, gpu: Gpu, settings: Settings, kind: str) -> None:
        target = self.targets.setdefault(gpu, Target(self._node.supervisor.main))
        merged = target.settings | settings
        target.settings = {name: value for name, value in merged.items() if value != DEFAULT_CLOCKS}
        target.drift &= target.settings.keys()
        if not target.settings:
            del self.targets[gpu]
        texts = {name: as_text(value) for name, value in settings.items()}
        self._node.notices.append(gpu.notice(kind, f"has {', '.join(map(' '.join, texts.items()))}", **texts))

    def _wanted(self, gpu: Gpu) -> Settings:
        return self.targets[gpu].settings if gpu in self.targets else {}

    def _view(self, gpu: Gpu, values: Mapping[int, Value]) -> types.Config:
        wanted = self._wanted(gpu)
        found = {name: current(name, values) for name in SETTINGS}
        known = {name: value for name, value in found.items() if not isinstance(value, Missing)}
        is_pending = "ecc_mode" in known and not isinstance(values[ECC], str) and values[ECC] != known["ecc_mode"]
        shown = known | ({"ecc_mode": bool(values[ECC])} if is_pending else {})
        return types.Config(
            gpu=gpu.id,
            target=cast(types.Settings, {name: wanted.get(name) for name in SETTINGS}),
            current=cast(types.Settings, {name: shown.get(name) for name in SETTINGS}),
            missing={name: value for name, value in found.items() if isinstance(value, Missing)},
            drift=[name for name, value in wanted.items() if name in known and not agrees(known[name], value)],
            reset_required=is_pending,
        )

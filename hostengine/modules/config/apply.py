"""Applies settings to all of the GPUs, or to none."""

from collections.abc import Mapping

from hostengine.core.errors import Code, Refusal, SettingRefusal
from hostengine.core.fields import Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.messages import SettingValue
from hostengine.core.node import Node
from hostengine.engine import Engine
from hostengine.modules.config.settings import (
    CODES,
    DEFAULT_CLOCKS,
    SETTINGS,
    SHOWN,
    Settings,
    agrees,
    as_text,
    check,
    current,
    fields_to_check,
)
from hostengine.modules.config.stored import Target

Values = Mapping[int, Value]


class SettingRejected(Refusal):
    """The driver turned a setting down."""


async def read_and_check(engine: Engine, wanted: Mapping[Gpu, Settings]) -> dict[Gpu, Values]:
    before = {}
    for gpu, settings in wanted.items():
        before[gpu] = (await engine.requests.send(gpu, fields_to_check(settings))).values
        for name, value in settings.items():
            try:
                check(gpu, name, value, before[gpu])
            except Refusal as refusal:
                raise SettingRefusal(refusal.code, f"{refusal}. Nothing was changed", gpu.id, name) from None
    return before


async def apply_all(
    engine: Engine, wanted: Mapping[Gpu, Settings], before: Mapping[Gpu, Values], earlier: Mapping[Gpu, Target]
) -> dict[Gpu, Values]:
    """A setting that cannot be read is rolled back to the `earlier` target, which is the best guess."""
    after = dict(before)
    undo: list[tuple[Gpu, str, SettingValue]] = []
    try:
        for name in SETTINGS:
            for gpu, settings in wanted.items():
                if name not in settings:
                    continue
                old = current(name, before[gpu])
                if isinstance(old, Missing):
                    old = earlier[gpu].settings.get(name, DEFAULT_CLOCKS)
                elif agrees(old, settings[name]):
                    continue
                undo.append((gpu, name, old))
                try:
                    after[gpu] = await apply_setting(engine, gpu, name, settings[name])
                except SettingRejected:  # After any other failure the setting may have changed.
                    undo.pop()
                    raise
    except Refusal as refusal:
        outcome = await _roll_back(engine, undo)
        raise SettingRefusal(refusal.code, f"{refusal}. {outcome}", gpu.id, name) from None
    return after


async def apply_setting(engine: Engine, gpu: Gpu, name: str, value: SettingValue) -> Values:
    reply = await engine.requests.send(gpu, SHOWN, (name, value))
    what = f"{name} {as_text(value)}"
    if reply.refusal:
        reason, text = reply.refusal
        if reason is Missing.NO_PERMISSION:
            text = "no permission: the engine must run as root"
        raise SettingRejected(CODES.get(reason, Code.CONFIG_FAILED), f"cannot set {what} on GPU {gpu.id}: {text}")
    found = current(name, reply.values)
    if not (isinstance(found, Missing) or value == DEFAULT_CLOCKS or agrees(found, value)):
        raise Refusal(Code.CONFIG_FAILED, f"GPU {gpu.id} took {what}, but shows {as_text(found)}")
    return reply.values


def announce(node: Node, gpu: Gpu, kind: str, settings: Settings) -> None:
    texts = {name: as_text(value) for name, value in settings.items()}
    listed = ", ".join(f"{name} {text}" for name, text in texts.items())
    node.notices.append(gpu.notice(kind, f"has {listed}", **texts))


async def _roll_back(engine: Engine, undo: list[tuple[Gpu, str, SettingValue]]) -> str:
    """Returns a sentence on how that went."""
    left = []
    for gpu, name, old in reversed(undo):
        try:
            await apply_setting(engine, gpu, name, old)
        except Refusal as refusal:
            left.append(f"{name} on GPU {gpu.id}, which was {as_text(old)}")
            engine.node.notices.append(
                gpu.notice("config_failed", f"could not be rolled back: {refusal}", setting=name)
            )
    if left:
        return f"These could not be rolled back, and may have changed: {'; '.join(left)}"
    return "What had been set was rolled back" if undo else "Nothing was changed"

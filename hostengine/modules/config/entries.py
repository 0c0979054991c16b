"""The entries under `settings` in the configuration file, and what they come to for one GPU."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from hostengine.core.inventory import Gpu
from hostengine.core.messages import SettingValue
from hostengine.modules.config.settings import SETTINGS

OnDrift = Literal["report", "undo"]


class Entry(NamedTuple):
    settings: Mapping[str, SettingValue]
    gpus: tuple[str, ...] = ()  # Bus ids and UUIDs, as NVML spells them. Without any, it is for all.
    model: str | None = None
    # With None, a more general entry for the same setting decides.
    on_drift: OnDrift | None = None
    is_required: bool | None = None


class Wanted(NamedTuple):
    value: SettingValue
    on_drift: OnDrift = "report"
    is_required: bool = False


def wanted_of(entries: Sequence[Entry], gpu: Gpu) -> dict[str, Wanted]:
    """For each setting the most specific entry wins, and of equals the last. In the order of applying."""
    found: dict[str, Wanted] = {}
    matching = [entry for entry in entries if _matches(entry, gpu)]
    for entry in sorted(matching, key=lambda entry: _specificity(entry, gpu)):
        for name, value in entry.settings.items():
            general = found.get(name, Wanted(value))
            is_required = general.is_required if entry.is_required is None else entry.is_required
            found[name] = Wanted(value, entry.on_drift or general.on_drift, is_required)
    return {name: found[name] for name in SETTINGS if name in found}


def unmatched(entries: Sequence[Entry], gpus: Sequence[Gpu]) -> Iterator[str]:
    """The names and models that stand for none of these GPUs."""
    names = {name for gpu in gpus for name in (gpu.uuid, gpu.binding.bus_id)}
    for entry in entries:
        yield from (name for name in entry.gpus if name not in names)
        if entry.model and not any(_is_model(gpu, entry.model) for gpu in gpus):
            yield entry.model


def words_of(model: str) -> list[str]:
    return re.findall(r"[^\W_]+", model.casefold())


def _matches(entry: Entry, gpu: Gpu) -> bool:
    is_named = not entry.gpus or gpu.uuid in entry.gpus or gpu.binding.bus_id in entry.gpus
    return is_named and (not entry.model or _is_model(gpu, entry.model))


def _specificity(entry: Entry, gpu: Gpu) -> tuple[bool, bool, bool]:
    return gpu.uuid in entry.gpus, gpu.binding.bus_id in entry.gpus, entry.model is not None


def _is_model(gpu: Gpu, model: str) -> bool:
    """By whole words, so that A10 does not stand for an A100."""
    name = gpu.identity.name if gpu.identity else None
    return set(words_of(model)) <= set(words_of(name or ""))

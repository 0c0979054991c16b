"""The flight recorder's recordings, and the cards' lifetime records."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import cast

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.modules.recorder import Line
from hostengine.services.budgets import Budgets
from hostengine.services.callers import Caller
from hostengine.services.gate import Gate
from hostengine.services.rights import may_see_names
from hostengine.services.service import Service

HIDDEN = "(hidden)"
NO_PROCESS = ", pid='<unknown>', "  # Before `name=`, where no program can put it.
REST = 2  # A read keeps its place this many times as long as it took.


class RecordingService(Service):
    def __init__(self, engine: Engine, modules: Modules, budgets: Budgets) -> None:
        super().__init__(engine, modules, budgets)
        self._reads = Gate(2, limits.QUEUE_S, "reads of recordings")

    async def list_recordings(self, caller: Caller) -> list[types.RecordingEntry]:
        recorder = self._modules.recorder
        await recorder.stored()
        return [recorder.archive.entry(number) for number in sorted(recorder.archive.headings)]

    async def get_recording(self, caller: Caller, number: int) -> types.Recording:
        async with self._reads.place(caller.share, REST):
            entry, contents = await self._modules.recorder.read(number)
        processes = [each for each in contents["processes"] if self._may_see(caller, each["tenant"]["uid"])]
        shown = {
            "fields": contents["fields"],
            "kernel_lines": list(self._lines_for(caller, contents["kernel_lines"])),
            "processes": processes,
            "hidden_processes": len(contents["processes"]) - len(processes),
        }
        return cast(types.Recording, {**entry, **shown})

    async def list_cards(self, caller: Caller) -> list[types.CardRecord]:
        await self._modules.recorder.stored()
        return [self._view(record) for record in self._modules.recorder.archive.cards.records.values()]

    async def get_card(self, caller: Caller, name: str) -> types.CardRecord:
        await self._modules.recorder.stored()
        records = self._modules.recorder.archive.cards.records
        wanted = name.lower()
        by_uuid = [each for each in records.values() if each["uuid"].lower() == wanted]
        # A card without a serial may report 0, which is also a GPU's id.
        by_serial = [each for each in records.values() if len(name) > 4 and (each["serial"] or "").lower() == wanted]
        if len(by_serial) > 1:
            uuids = ", ".join(each["uuid"] for each in by_serial)
            raise Refusal(Code.INVALID, f"several GPUs have the serial {quoted(name)}: give one of {uuids}")
        record = next(iter(by_uuid or by_serial), None) or records.get(self._find_gpu(name).uuid or "")
        if not record:
            raise Refusal(Code.UNKNOWN_GPU, f"GPU {quoted(name)} has never told its UUID, so it has no record")
        return self._view(record)

    def _view(self, record: types.CardRecord) -> types.CardRecord:
        kept = self._modules.recorder.archive.headings
        view = record.copy()
        view["counts"] = deepcopy(record["counts"])
        view["history"] = [
            each if each["recording"] in kept else each | {"recording": None} for each in record["history"]
        ]
        return view

    def _may_see(self, caller: Caller, uid: int | None) -> bool:
        return may_see_names(caller, uid, self._modules.tenants.settings)

    def _lines_for(self, caller: Caller, lines: Iterable[Line]) -> Iterator[types.KernelLine]:
        for each in lines:
            text = each["line"] if self._may_see(caller, each["uid"]) else _without_names(each)
            yield types.KernelLine(time=each["time"], line=text)


def _without_names(line: Line) -> str:
    """A program chooses its own name, so nothing tells where that ends, and the rest of the line goes with it."""
    if not line["is_known"]:
        return HIDDEN
    before, mark, after = line["line"].partition("name=")
    if not mark or (before.endswith(NO_PROCESS) and after.startswith("<unknown>") and mark not in after):
        return line["line"]
    return f"{before}{mark}{HIDDEN}"

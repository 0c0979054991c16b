"""Reads the fields whose source is an NVML_FI_* name, in as few calls as the driver allows."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import pynvml

from hostengine.core.field_table import Field, Missing, Value
from hostengine.driver import nvlink
from hostengine.driver.batch import ALL_LINKS, UNTOUCHED, Batch, Entry, read_together
from hostengine.driver.device import Device
from hostengine.driver.fallbacks import read_fallback
from hostengine.driver.versions import field_id

_SOURCE = re.compile(r"(NVML_FI_\w+)(?:\[(\w+)\])?")
_OVER_LINKS = {"sum": nvlink.total, "worst": nvlink.worst_ratio, "worst_packed": nvlink.worst_packed}
_REFUSALS = (Missing.NOT_SUPPORTED, Missing.NO_PERMISSION, UNTOUCHED)
_FIRST_CALL = 0
_LINK_COUNTERS_CALL = 1


class Source(NamedTuple):
    name: str
    scope: str


class Wanted(NamedTuple):
    field: Field
    source: Source
    entries: list[Entry]


class Step(NamedTuple):
    """How one field comes from the answers of all calls, put end to end."""

    field: int
    nvml_field: int
    positions: list[int]
    over_links: Callable[[Any, Sequence[Value]], Value] | None


class BatchReader:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._waiting: dict[Field, Source] = {}  # Their entries are not known yet.
        self._wanted: list[Wanted] = []
        self._links: range | None = None  # Those that its entries are for.
        self._calls: list[Batch] = []
        self._steps: list[Step] = []
        self._call_of: dict[Entry, int] = {}
        self._new_calls = count(_LINK_COUNTERS_CALL + 1)
        self._refused: dict[Entry, Value] = {}  # The entries that are refused even when read alone.

    def select(self, fields: list[Field]) -> None:
        self._waiting = {}
        for field in fields:
            if match := _SOURCE.fullmatch(field.source):
                self._waiting[field] = Source(match[1], match[2] or "0")
        self._wanted = []
        self._links = None
        self._calls = []
        self._steps = []

    def read(self, handle: Any) -> dict[int, Value]:
        values = self._find_entries(handle) if self._waiting else {}
        steps = self._steps  # A call that fails arranges others for the next read.
        answers: list[Value] = []
        for call in self._calls:
            answers += self._read_call(handle, call)
        for field, nvml_field, positions, over_links in steps:
            if over_links:
                value = self._device.ask(over_links, handle, [answers[position] for position in positions])
            else:
                value = answers[positions[0]]
            if type(value) is Missing:
                value = self._device.ask(read_fallback, handle, nvml_field, value)
            values[field] = value
        return values

    def has_other_links(self) -> bool:
        """Whether the driver now lists other NVLinks than those that are read."""
        return self._links is not None and self._links != self._device.ask(nvlink.numbers, self._device.handle)

    def _find_entries(self, handle: Any) -> dict[int, Value]:
        """Entries depend on the driver's version and the GPU's links. Returns the fields that have none, and why."""
        reasons: dict[int, Value] = {}
        links = None
        for field, (name, scope) in list(self._waiting.items()):
            if scope in _OVER_LINKS:
                links = links or self._device.ask(nvlink.numbers, handle)
                scopes = links
                if isinstance(links, range):
                    self._links = links
            else:
                scopes = [ALL_LINKS if scope == "all" else int(scope)]
            number = self._device.ask(field_id, getattr(pynvml, name))
            if isinstance(number, Missing):
                reasons[field.id] = number
            elif isinstance(scopes, Missing):
                reasons[field.id] = scopes
            else:
                entries = [(number, each) for each in scopes]
                self._wanted.append(Wanted(field, self._waiting.pop(field), entries))
                # On GB200 these counters and the ECC fields fail when they share a call.
                call = _LINK_COUNTERS_CALL if "NVLINK_COUNT_" in name else _FIRST_CALL
                for entry in entries:
                    self._call_of.setdefault(entry, call)
        self._arrange_calls()
        return reasons

    def _arrange_calls(self) -> None:
        calls = defaultdict(list)
        for entry in dict.fromkeys(entry for wanted in self._wanted for entry in wanted.entries):
            calls[self._call_of[entry]].append(entry)
        self._calls = list(map(Batch, calls.values()))
        position_of = dict(zip(chain.from_iterable(calls.values()), count()))
        self._steps = [
            Step(field.id, getattr(pynvml, name), [position_of[entry] for entry in entries], _OVER_LINKS.get(scope))
            for field, (name, scope), entries in self._wanted
        ]

    def _read_call(self, handle: Any, call: Batch) -> list[Value]:
        found: list[Value] | Missing = self._device.ask(call.read, handle)
        if type(found) is list and Missing not in map(type, found):
            return found
        return list(self._check_failures(handle, call.entries, found).values())

    def _check_failures(
        self, handle: Any, entries: Sequence[Entry], found: list[Value] | Missing
    ) -> dict[Entry, Value]:
        """One entry can fail the others, so a failure counts only once the entry has failed alone."""
        if isinstance(found, Missing):
            answers: dict[Entry, Value] = dict.fromkeys(entries, found)
            doubted = entries
        else:
            answers = dict(zip(entries, found, strict=True))
            doubted = [
                entry
                for entry, answer in answers.items()
                if type(answer) is Missing and answer != self._refused.get(entry)
            ]
        if doubted and len(entries) > 1:
            answers.update({entry: self._read_alone(handle, entry) for entry in doubted})
            failed = [entry for entry in doubted if isinstance(answers[entry], Missing)]
            if len(failed) < len(doubted):
                # Some fail only in this call, so split it. Move out the entries that also fail alone, as one of them
                # may be the cause. If there are none, move out half: repeated halving finds the cause.
                moved = failed or entries[len(entries) // 2 :]
                self._call_of |= dict.fromkeys(moved, next(self._new_calls))
                self._arrange_calls()
        return answers

    def _read_alone(self, handle: Any, entry: Entry) -> Value:
        found = self._device.ask(read_together, handle, [entry])
        answer: Value = found if isinstance(found, Missing) else found[0]
        if answer in _REFUSALS:
            self._refused[entry] = answer
        else:
            self._refused.pop(entry, None)
        return answer

"""Each card's lifetime record."""

from collections.abc import Collection, Iterable
from typing import Literal

from dcgmi_py import types

Kind = Literal["fault", "reset", "repair", "diagnostic"]
KINDS: tuple[Kind, ...] = ("fault", "reset", "repair", "diagnostic")
EVENTS = 50  # Of each kind, so that a diagnostic before each job pushes out no fault.
NAMES = 200  # That are counted apart, of each kind.
SLOTS = 50
MAX_CARDS = 256
MESSAGE_LENGTH = 300


class Cards:
    def __init__(self, stored: Iterable[types.CardRecord]) -> None:
        self.records = {record["uuid"]: record for record in stored}
        self.has_news = False

    def seen(self, uuid: str, serial: str | None, name: str | None, slot: types.CardSlot) -> None:
        if uuid not in self.records:
            counts: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
            self.records[uuid] = types.CardRecord(
                uuid=uuid, serial=None, name=None, first_seen=slot["since"], slots=[], counts=counts, history=[]
            )
        record = self.records[uuid]
        if (serial and serial != record["serial"]) or (name and name != record["name"]):
            record["serial"], record["name"] = serial or record["serial"], name or record["name"]
            self.has_news = True
        last = record["slots"][-1] if record["slots"] else None
        if not last or (last["host"], last["pci_bus_id"]) != (slot["host"], slot["pci_bus_id"]):
            record["slots"] = [*record["slots"], slot][-SLOTS:]
            self.has_news = True

    def add(self, uuid: str | None, event: types.CardEvent) -> None:
        record = self.records.get(uuid or "")
        if not record:
            return
        counts = record["counts"][event["kind"]]
        name = event["name"] if event["name"] in counts or len(counts) < NAMES else "other"
        counts[name] = counts.get(name, 0) + 1
        event["message"] = event["message"][:MESSAGE_LENGTH]
        history = record["history"]
        history.append(event)
        alike = [each for each in history if each["kind"] == event["kind"]]
        if len(alike) > EVENTS:
            # A repeat goes before the only event of its name.
            names = [each["name"] for each in alike]
            history.remove(next((each for each in alike if names.count(each["name"]) > 1), alike[0]))
        self.has_news = True

    def drop_oldest(self, present: Collection[str | None]) -> None:
        gone = [uuid for uuid in self.records if uuid not in present]
        for uuid in gone[: max(0, len(self.records) - MAX_CARDS)]:
            del self.records[uuid]


def outcome_of(diagnostic: types.Diagnostic, gpu: int) -> str:
    """For this GPU alone."""
    statuses = {result["status"] for result in diagnostic["results"] if result["gpu"] == gpu} - {"skip"}
    if "fail" in statuses:
        return "failed"
    return "passed" if statuses and statuses <= {"pass", "warn"} else "incomplete"

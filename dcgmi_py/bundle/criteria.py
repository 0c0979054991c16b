"""NVIDIA's published criteria for a return, from its "GPU Memory Error Management" and "Dynamic Page Retirement"."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from dcgmi_py import types

CAVEAT = (
    "The vendor's field diagnostic decides whether a card is taken back. These criteria cover only memory, "
    "so a card that meets none of them can still be faulty."
)
REMAP_FAILED = "DCGM_FI_DEV_ROW_REMAP_FAILED"
SRAM_EXCEEDED = "DCGM_FI_DEV_SRAM_EXCEEDED"
RETIRED = ("DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL", "DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL")
PAGES = 60
PAGES_IF_RISING = 15
THRESHOLD = f"the threshold is taken to be {PAGES} (not checked against NVIDIA's document)"

Verdict = Literal["met", "not met", "unknown", "does not apply"]
Readings = Mapping[str, types.Reading]


class Criterion(TypedDict):
    name: str
    verdict: Verdict
    detail: str


class Card(TypedDict):
    """`gpu` is null for a card that only the lifetime records know."""

    gpu: int | None
    uuid: str | None
    serial: str | None
    name: str | None
    pci_bus_id: str | None
    state: str
    verdict: Verdict
    criteria: list[Criterion]


def judge_cards(files: Mapping[str, Any]) -> list[Card]:
    records = {record["uuid"]: record for record in files.get("cards.json", [])}
    gpus = list(files.get("gpus.json", []))
    present = {gpu["uuid"] for gpu in gpus}
    for uuid in sorted(records.keys() - present):
        gpus.append({"id": None, "uuid": uuid, "name": records[uuid]["name"], "pci_bus_id": None, "state": "absent"})
    cards = []
    for gpu in gpus:
        readings = files.get(f"gpus/{gpu['id']}/readings.json", {})
        incidents = [each for each in files.get("incidents.json", []) if gpu["uuid"] and each["uuid"] == gpu["uuid"]]
        earlier = records[gpu["uuid"]]["counts"]["fault"] if gpu["uuid"] in records else ()
        criteria = judge(readings, [*(each["rule"] for each in incidents if not each["injected"]), *earlier])
        serial = readings.get("DCGM_FI_DEV_BOARD_SERIAL", {}).get("value")
        cards.append(
            Card(
                gpu=gpu["id"],
                uuid=gpu["uuid"],
                serial=serial or records.get(gpu["uuid"], {}).get("serial"),
                name=gpu["name"],
                pci_bus_id=gpu["pci_bus_id"],
                state=gpu["state"],
                verdict=overall(criteria),
                criteria=criteria,
            )
        )
    return cards


def judge(readings: Readings, fired_rules: Sequence[str] = ()) -> list[Criterion]:
    """A flag never clears, so an incident, open or past, still shows it for a card that can no longer be read."""
    rows = _flag(readings, REMAP_FAILED, "the row-remapping failure flag", "row_remap_failed" in fired_rules)
    sram = _flag(readings, SRAM_EXCEEDED, "the SRAM threshold flag", "sram_errors" in fired_rules)
    pages = _pages(readings)
    # A card has row remapping or page retirement. The SRAM flag came with the first, and older drivers cannot read it.
    if _is_unsupported(readings, REMAP_FAILED) and _count(readings, RETIRED[0]) is not None:
        rows = ("does not apply", "this card retires pages instead")
        if _is_unsupported(readings, SRAM_EXCEEDED):
            sram = ("does not apply", "this card has no such flag")
    elif _is_unsupported(readings, RETIRED[0]) and _count(readings, REMAP_FAILED) is not None:
        pages = ("does not apply", "this card remaps rows instead")
    named = {"row remapping": rows, "SRAM errors": sram, "page retirement": pages}
    return [Criterion(name=name, verdict=verdict, detail=detail) for name, (verdict, detail) in named.items()]


def overall(criteria: Sequence[Criterion]) -> Verdict:
    verdicts = {criterion["verdict"] for criterion in criteria}
    if "met" in verdicts:
        return "met"
    return "unknown" if "unknown" in verdicts else "not met"


def _flag(readings: Readings, field: str, words: str, has_incident: bool) -> tuple[Verdict, str]:
    value = _count(readings, field)
    if value is not None:
        return ("met", f"{words} is set") if value else ("not met", f"{words} is not set")
    if has_incident:
        return "met", f"{words} was set when the card could still be read"
    return "unknown", f"{words} could not be read ({_why_unread(readings, field)})"


def _pages(readings: Readings) -> tuple[Verdict, str]:
    counts = {field: _count(readings, field) for field in RETIRED}
    total = sum(count or 0 for count in counts.values())
    if total >= PAGES:
        return "met", f"{total} pages are retired, and {THRESHOLD}"
    for field, count in counts.items():
        if count is None:
            return "unknown", f"the retired pages could not be read ({_why_unread(readings, field)})"
    if total >= PAGES_IF_RISING:
        return "unknown", f"{total} pages are retired: it can be evaluated if it goes on retiring one or more a week"
    return "not met", f"{total} pages are retired, and {THRESHOLD}"


def _count(readings: Readings, field: str) -> int | None:
    reading = readings.get(field)
    if not reading or reading["value"] is None or reading.get("injected"):
        return None
    return int(reading["value"])


def _is_unsupported(readings: Readings, field: str) -> bool:
    return field in readings and readings[field]["reason"] == "not_supported"


def _why_unread(readings: Readings, field: str) -> str:
    if field not in readings:
        return "no readings of this card"
    return (readings[field]["reason"] or "a drill's value stands in").replace("_", " ")

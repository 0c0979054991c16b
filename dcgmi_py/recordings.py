"""Recordings and cards' records, for a terminal."""

from __future__ import annotations

from dcgmi_py.output import print_columns, timestamp
from dcgmi_py.tenants import HIDDEN, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import CardRecord, RecordedSample, Recording, RecordingEntry

STEPS = 6  # Columns before the fault.
LABELS = {
    "DCGM_FI_DEV_GPU_TEMP": "Temperature (C)",
    "DCGM_FI_DEV_MEMORY_TEMP": "Memory temperature (C)",
    "DCGM_FI_DEV_POWER_USAGE": "Power (W)",
    "DCGM_FI_DEV_GPU_UTIL": "Utilization (%)",
    "DCGM_FI_DEV_MEM_COPY_UTIL": "Memory busy (%)",
    "DCGM_FI_DEV_SM_CLOCK": "SM clock (MHz)",
    "DCGM_FI_DEV_MEM_CLOCK": "Memory clock (MHz)",
    "DCGM_FI_DEV_FB_USED": "Memory used (MiB)",
}


def importance(entry: RecordingEntry) -> tuple[bool, bool, float]:
    """Failures, then warnings, then drills, and of each the latest."""
    return not entry["injected"], entry["severity"] == "failure", entry["time"]


def print_list(entries: list[RecordingEntry]) -> None:
    if not entries:
        print("There is no recording: no incident has been raised.")
        return
    rows = [
        (
            str(each["id"]),
            _time(each["time"]),
            each["entity"] or "node",
            _severity(each),
            _incidents(each),
            _state(each),
        )
        for each in entries
    ]
    print_columns([("ID", "Time", "Of", "Severity", "Incidents", "State"), *rows])
    for error in {each["error"] for each in entries if each["error"]}:
        print(f"Not stored: {error}")
    print("--show ID shows one, and --show alone the latest failure.")


def print_recording(recording: Recording, before_s: int) -> None:
    fault = recording["time"]
    print(
        f"Recording {recording['id']}: {_severity(recording)} of {recording['entity'] or 'the node'} at {_time(fault)}"
    )
    if recording["pci_bus_id"]:
        serial = recording["serial"] or "unknown"
        print(f"{recording['uuid'] or 'UUID unknown'}, serial {serial}, in {recording['pci_bus_id']}")
    if recording["error"]:
        print(f"Not stored: {recording['error']}")
    print("\nIncidents")
    for incident in recording["incidents"]:
        print(f"{_offset(incident['time'] - fault)}  {incident['id']}: {incident['message']}")
        print(f"{'':11}{incident['action']}")
    _print_fields(recording, before_s)
    print("\nKernel log")
    lines = [each for each in recording["kernel_lines"] if each["time"] >= fault - before_s]
    shown = [each for each in lines if each["line"] != "(hidden)"]
    for line in shown:
        print(f"{_offset(line['time'] - fault)}  {line['line']}")
    if len(shown) < len(lines):
        print(f"  {len(lines) - len(shown)} hidden: lines that may name a program need the token")
    elif not lines:
        print("  No line was recorded in this time.")
    _print_processes(recording, before_s)


def print_card(card: CardRecord) -> None:
    print(f"{card['name'] or 'GPU'}, {card['uuid']}, serial {card['serial'] or 'unknown'}")
    print(f"First seen {_time(card['first_seen'])}\n")
    for kind, counts in card["counts"].items():
        named = ", ".join(f"{count} {name}" for name, count in counts.items())
        print(f"{kind.capitalize() + 's:':13}{named or 'none'}")
    rows = [(each["since"], "slot", f"{each['pci_bus_id']} of {each['host']}", "") for each in card["slots"]]
    for event in card["history"]:
        rows.append(
            (event["time"], f"{event['kind']} {event['name']}", event["message"], str(event["recording"] or ""))
        )
    print()
    for time, what, message, recording in sorted(rows):
        print(f"{_time(time)}  {what}: {message}{f' (recording {recording})' if recording else ''}")


def _print_fields(recording: Recording, before_s: int) -> None:
    if not recording["fields"]:
        print("\nNo field was recorded: it is of no GPU, or that had not been read yet.")
        return
    fault = recording["time"]
    offsets = [before_s * (step - STEPS) / STEPS for step in range(STEPS + 1)]
    offsets += [after for after in (10, 60) if fault + after <= recording["end"]]
    rows = [["Seconds from the fault", *(f"{offset:+.0f}" if offset else "fault" for offset in offsets), "Min", "Max"]]
    for name, samples in recording["fields"].items():
        before = [each for each in samples if each["time"] <= fault]
        values = [each["value"] for each in before if each["value"] is not None and each["time"] >= fault - before_s]
        cells = [_value_at(samples, fault + offset) if offset else next(reversed(values), None) for offset in offsets]
        cells += [min(values, default=None), max(values, default=None)]
        label = LABELS.get(name) or name.removeprefix("DCGM_FI_DEV_").removeprefix("DCGM_FI_")
        rows.append([label, *(_number(name, cell) for cell in cells)])
    order = {label: place for place, label in enumerate(LABELS.values())}
    print()
    print_columns([rows[0], *sorted(rows[1:], key=lambda row: order.get(row[0], len(order)))])
    print(f"`fault` is the last value before it, Min and Max are of the {before_s} s before it, and - is no value.")


def _print_processes(recording: Recording, before_s: int) -> None:
    fault = recording["time"]
    print("\nProcesses and jobs")
    processes = [each for each in recording["processes"] if each["last_seen"] >= fault - before_s]
    for each in processes:
        who = describe(each["tenant"]) or "unknown"
        pid = f", pid {each['pid']}" if each["pid"] else ""
        print(f"  {who}{pid}, seen from {each['first_seen'] - fault:+.0f} s to {each['last_seen'] - fault:+.0f} s")
    if recording["hidden_processes"]:
        print(f"  {recording['hidden_processes']} hidden: {HIDDEN}")
    elif not processes:
        print("  None was seen in this time.")


def _value_at(samples: list[RecordedSample], time: float) -> float | None:
    return next((each["value"] for each in reversed(samples) if each["time"] <= time), None)


def _number(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name.endswith("_REASONS"):
        return hex(int(value))
    if value >= 10**6:
        return f"{value / 10**6:.0f}M"
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def _severity(entry: RecordingEntry) -> str:
    return f"{entry['severity']} (drill)" if entry["injected"] else entry["severity"]


def _incidents(entry: RecordingEntry) -> str:
    more = len(entry["incidents"]) - 1
    return f"{entry['incident']} and {more} more" if more else entry["incident"]


def _state(entry: RecordingEntry) -> str:
    return "not stored" if entry["error"] else entry["state"]


def _offset(seconds: float) -> str:
    return f"{seconds:+7.1f} s"


def _time(seconds: float) -> str:
    text = timestamp(seconds)
    return f"{text[:10]} {text[11:19]}{text[23:]}"

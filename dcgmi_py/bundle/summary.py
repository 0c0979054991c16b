"""The page that a person reads first. It has no script and loads nothing, and every value in it is escaped."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from typing import Any, NamedTuple

from dcgmi_py.tenants import named_in

LAST_EVENTS = 50
MEMORY = {
    "Corrected": "DCGM_FI_DEV_ECC_SBE_AGG_TOTAL",
    "Uncorrected": "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL",
    "Rows remapped, corrected": "DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL",
    "Rows remapped, uncorrected": "DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
    "Remap pending": "DCGM_FI_DEV_ROW_REMAP_PENDING",
    "VBIOS": "DCGM_FI_DEV_VBIOS_VERSION",
    "InfoROM": "DCGM_FI_DEV_INFOROM_IMAGE_VERSION",
}
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 80rem; margin: 1rem auto; padding: 0 1rem }
div { overflow-x: auto }
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #8886; padding: .3rem 1rem .3rem 0; text-align: left; vertical-align: top }
</style>"""

Files = Mapping[str, Any]
Rows = Iterable[Sequence[object]]


class Link(NamedTuple):
    path: str


def summary(files: Files) -> str:
    node, manifest, returns = files["node.json"], files["manifest.json"], files["return-criteria.json"]
    title = escape(f"GPU evidence from {node['hostname']}{' (simulated)' if node['simulated'] else ''}")
    cards = returns["cards"]
    parts = [
        HEAD,
        f"<title>{title}</title><h1>{title}</h1>",
        _table("Node", ["Health", "Driver", "Engine", "Made", "Names"], [_node(files)]),
        _table("Cards", ["GPU", "Model", "Serial", "UUID", "Slot", "State", "Return criteria"], map(_card, cards)),
        f"<p>{escape(returns['caveat'])}</p>",
        _table("Open incidents", ["Since", "On", "Severity", "What", "Action", "Used by", "Recording"], _open(files)),
        _table("Not in this bundle", ["What", "Why"], ([each["path"], each["reason"]] for each in manifest["missing"])),
        _table("NVIDIA's criteria for a return", ["Card", "Criterion", "Verdict", "Why"], _criteria(cards)),
        _table("Lifetime ECC errors, remapped rows and firmware", ["GPU", *MEMORY], _memory(files)),
        _table("Recordings", ["Time", "On", "Severity", "What", "File"], _recordings(files)),
        _table("Diagnostics", ["Started", "Tests", "State", "Verdict", "File"], _diagnostics(files)),
        _table(f"The last {LAST_EVENTS} events", ["Time", "Kind", "What"], _events(files)),
        _table("Files", ["Path"], ([Link(path)] for path in sorted(files))),
    ]
    return "\n".join(parts)


def _node(files: Files) -> list[object]:
    driver, manifest = files.get("driver.json"), files["manifest.json"]
    return [
        files.get("health.json", {}).get("overall", "unknown"),
        f"{driver['version'] or 'no version'}, {driver['state']}" if driver else "unknown",
        files["node.json"]["engine_version"],
        _time(manifest["made"]),
        "masked" if manifest["names_masked"] else "not masked",
    ]


def _card(card: Mapping[str, Any]) -> list[object]:
    return [card[key] for key in ("gpu", "name", "serial", "uuid", "pci_bus_id", "state", "verdict")]


def _criteria(cards: Iterable[Mapping[str, Any]]) -> Iterator[list[object]]:
    for card in cards:
        name = card["uuid"] if card["gpu"] is None else f"GPU {card['gpu']}"
        for criterion in card["criteria"]:
            yield [name, criterion["name"], criterion["verdict"], criterion["detail"]]


def _open(files: Files) -> Iterator[list[object]]:
    recording_of = {
        (incident["id"], entry["uuid"]): _link(files, f"recordings/{entry['id']}.json")
        for entry in files.get("recordings.json", [])
        for incident in entry["incidents"]
    }
    for each in files.get("incidents.json", []):
        recording = recording_of.get((each["id"], each["uuid"]))
        yield [_time(each["since"]), *_fault(each), each["action"], named_in(each), recording]


def _fault(each: Mapping[str, Any]) -> list[object]:
    return [each["entity"] or "node", each["severity"] + (" (a drill)" if each["injected"] else ""), each["message"]]


def _memory(files: Files) -> Iterator[list[object]]:
    for gpu in files.get("gpus.json", []):
        readings = files.get(f"gpus/{gpu['id']}/readings.json", {})
        yield [gpu["id"], *(_reading(readings.get(field)) for field in MEMORY.values())]


def _reading(reading: Mapping[str, Any] | None) -> str:
    if not reading:
        return "not read"
    if reading["value"] is None:
        return str(reading["reason"]).replace("_", " ")
    return f"{reading['value']}{' (a drill)' if reading.get('injected') else ''}"


def _recordings(files: Files) -> Iterator[list[object]]:
    for each in reversed(files.get("recordings.json", [])):
        yield [_time(each["time"]), *_fault(each), _link(files, f"recordings/{each['id']}.json")]


def _diagnostics(files: Files) -> Iterator[list[object]]:
    for each in reversed(files.get("diagnostics.json", [])):
        link = _link(files, f"diagnostics/{each['id']}.json")
        yield [_time(each["started"]), ", ".join(each["tests"]), each["state"], each["verdict"], link]


def _events(files: Files) -> Iterator[list[object]]:
    for each in reversed(files.get("journal.json", [])[-LAST_EVENTS:]):
        yield [_time(each["time"]), each["kind"], each["message"]]


def _link(files: Files, path: str) -> Link | None:
    return Link(path) if path in files else None


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _table(title: str, columns: Sequence[str], rows: Rows) -> str:
    heading = f"<h2>{escape(title)}</h2>"
    body = "\n".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    if not body:
        return f"{heading}<p>None listed.</p>"
    header = "".join(f"<th>{escape(column)}</th>" for column in columns)
    return f"{heading}<div><table><tr>{header}</tr>\n{body}</table></div>"


def _cell(value: object) -> str:
    if isinstance(value, Link):
        return f'<td><a href="{escape(value.path)}">{escape(value.path)}</a></td>'
    return f"<td>{'-' if value is None else escape(str(value))}</td>"

"""dcgm-exporter's counters file: a row for each metric, with its field, its type and its help."""

import csv
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from pathlib import Path
from typing import NamedTuple

from dcgmi_py.text import BAD_BYTE, NOT_UTF8, normalize, read_text
from hostengine.core.entity import GPU
from hostengine.core.errors import closest, quoted
from hostengine.core.fields import Field, all_fields
from hostengine.export import ExportError, apiserver

DEFAULT_FILE = Path(__file__).with_name("default-counters.csv")


class Computation(NamedTuple):
    help: str
    labels: tuple[str, ...]  # Beside those of the GPU.


COMPUTED = {
    "DCGM_EXP_XID_ERRORS_COUNT": Computation("XIDs within the window.", ("window_size_in_ms", "xid")),
    "DCGM_EXP_CLOCK_EVENTS_COUNT": Computation(
        "Samples within the window that had this clock event.", ("clock_event", "window_size_in_ms")
    ),
    "DCGM_EXP_GPU_HEALTH_STATUS": Computation(
        "Health: 0 pass, 10 warning, 20 failure.", ("health_error_code", "health_watch", "injected")
    ),
    "DCGM_EXP_P2P_STATUS": Computation(
        "Whether the peer can be reached over NVLink: 0 if so.", ("link_status", "peer_gpu")
    ),
}
# Each type as it is exported. A lone value is no histogram or summary.
TYPES = {"gauge": "gauge", "counter": "counter", "label": "label"}
TYPES |= dict.fromkeys(("histogram", "summary", "untyped"), "untyped")

_OTHER_DEVICES = re.compile(  # DCGM's fields of other devices and of single links.
    r"DCGM_FI_(IMEX_\w+|(?=\w*BIND_)\w*EVENT|(?=\w+_PER_LINK)\w+"
    r"|DEV_(GPU_NVLINK_ERRORS|NVLINK_ERROR|NVLINK_GET_STATE)"
    r"|DEV_(NVSWITCH|SXID|CPU|SYSIO|MODULE|VGPU|CONNECTX|DIAG|NVLINK_PPCNT|NVLINK_PPRM)_\w+)"
)
_NOT_SERVED = re.compile(  # dcgm-exporter's newer metrics, and DCGM's fields that hold a structure.
    r"DCGM_EXP_((XID_ERRORS|CLOCK_EVENTS)_TOTAL|SYSTEM_HEALTH_STATUS|FIELD_POLICY_\w+)"
    r"|DCGM_FI_(GPU_TOPOLOGY_\w+|SYNC_BOOST|SYSTEM_(GPU_AFFINITY|GPU_SYNC_BOOST|NVLINK_TOPOLOGY|PCI_TOPOLOGY))"
    r"|DCGM_FI_DEV_(ACCOUNTING_DATA|PROCESS_ACCOUNTING_STATS|ENC_STATS|FBC_STATS|FBC_SESSIONS_INFO"
    r"|MIG_(ATTRIBUTES|CI_INFO|GI_INFO)|SUPPORTED_TYPE_INFO|(CREATABLE|SUPPORTED)_VGPU_TYPE_IDS)"
)
_ROW_START = re.compile(r"\W*DCGM_\w+[\"\s]*[,;|\t]|\W*#", re.IGNORECASE)


class CounterRow(NamedTuple):
    place: str
    name: str
    type: str
    help: str
    surplus: str = ""  # What stands after the third column.


class Counter(NamedTuple):
    name: str
    type: str
    help: str
    field: Field | None  # None for those that the exporter computes.


class Counters(NamedTuple):
    metrics: tuple[Counter, ...]
    labels: tuple[Counter, ...]
    warnings: tuple[str, ...]


class FieldNames:
    """The names that a row may have. Made at each load, since collectors declare their fields as they are imported."""

    def __init__(self) -> None:
        self.fields: dict[str, Field | None] = dict.fromkeys(COMPUTED)
        self._spellings: dict[str, str] = {}  # By the name in capitals, or by the id.
        for field in all_fields():
            self.fields |= dict.fromkeys((field.name, *field.older_names), field)
            self._spellings[str(field.id)] = field.metric
        for name in sorted(self.fields):  # Of two that differ only in case, that in capitals comes first.
            self._spellings.setdefault(name.upper(), name)

    def metric_name(self, given: str) -> str | None:
        return given if given in self.fields else self._spellings.get(given.upper())

    def advice(self, row: CounterRow) -> str:
        """For a row whose field is not known."""
        unknown = row.name
        if BAD_BYTE in unknown:
            return NOT_UTF8
        if unknown.upper().partition(" ")[0] in self.fields:
            return "put commas between the columns"
        if row.type.upper() in self.fields or row.help.upper() in self.fields:
            return "the columns are the field, its type and its help, in that order"
        likely = closest(unknown.upper(), self._spellings, cutoff=0.75)
        return f"did you mean {self._spellings[likely]}?" if likely else "`dcgmi_py fields -l` lists the fields"


def load(path: Path) -> Counters:
    text = read_text(path, ExportError, errors="replace")  # A bad byte does no harm in a comment or a help.
    return from_rows(_rows(text, str(path)), str(path))


def load_config_map(namespace: str, name: str) -> Counters:
    origin = f"--configmap-data {namespace}:{name}"
    try:
        data = apiserver.read_config_map(namespace, name)
    except ExportError as error:
        raise ExportError(f"{origin}: {error}", error.retry_after_s) from None
    if "metrics" not in data:
        raise ExportError(f"{origin}: the ConfigMap has no key `metrics`")
    return from_rows(_rows(normalize(data["metrics"]), origin), origin)


def from_rows(rows: Iterable[CounterRow], origin: str) -> Counters:
    names = FieldNames()
    found: dict[str, Counter] = {}
    warnings = []
    for row in rows:
        name = names.metric_name(row.name)
        if name:
            counter = _counter(row, name, names.fields[name])
            first = found.setdefault(name, counter)
            if first.type != counter.type:
                warnings.append(f"{row.place}: {name} stays a {first.type}, as an earlier row has it")
            if row.surplus:
                advice = "if it is part of the help, put the help in double quotes"
                warnings.append(f"{row.place}: a row has three columns, so {quoted(row.surplus)} is left out: {advice}")
            if BAD_BYTE in row.help:
                warnings.append(f"{row.place}: the help loses a character, since {NOT_UTF8}")
        elif _OTHER_DEVICES.fullmatch(row.name.upper()):
            warnings.append(f"{row.place}: {row.name} is left out, as the engine does not read that field")
        elif _NOT_SERVED.fullmatch(row.name.upper()):
            warnings.append(f"{row.place}: {row.name} is left out, as the engine has no such metric")
        elif found or not _is_title(row):
            raise ExportError(f"{row.place}: unknown field {quoted(row.name)}: {names.advice(row)}")

    metrics = [counter for counter in found.values() if counter.type != "label"]
    if not metrics:
        raise ExportError(f"{origin} has no metric: give rows such as `DCGM_FI_DEV_GPU_TEMP, gauge, Heat.`")
    metrics.sort(key=lambda counter: (counter.field.id if counter.field else math.inf, counter.name))
    labels = sorted(counter for counter in found.values() if counter.type == "label")
    return Counters(tuple(metrics), tuple(labels), tuple(warnings))


def _is_title(row: CounterRow) -> bool:
    """Or the names of the columns."""
    if re.match(r"\W*DCGM_", row.name, re.IGNORECASE):
        return False
    cells = f"{row.type},{row.help},{row.surplus}".lower().split(",")
    return not any(cell.strip() in ("gauge", "counter", "label") for cell in cells)


def _rows(text: str, origin: str) -> Iterator[CounterRow]:
    lines = deque(text.split("\n"))
    total = len(lines)
    while lines:
        line = lines.popleft().strip()
        place = f"{origin}, line {total - len(lines)}"
        if line.startswith("#"):  # Before csv sees it, since a comment may have a lone quote.
            continue
        try:
            cells = _cells(line, _continuation(lines))
        except csv.Error as error:
            raise ExportError(f"{place}: this is not CSV: {error}") from None
        if cells and not cells[0].startswith("#"):
            name, kind, help, *surplus = [*cells, "", ""]
            yield CounterRow(place, name.strip("'"), kind.strip("'"), help, ", ".join(filter(None, surplus)))


def _cells(line: str, continuation: Iterator[str]) -> list[str]:
    """From the first that is not empty."""
    separator = _separator(line)
    padding = "\t" if separator == "\t" else " "
    line = re.sub(r"\t[\t ]*", padding, line)  # Several tabs only line the columns up.
    reader = csv.reader(chain([f"{line}\n"], continuation), delimiter=separator, skipinitialspace=True)
    cells = (cell.strip() for cell in next(reader))
    return list(dropwhile(lambda cell: not cell, cells))


def _separator(line: str) -> str:
    """The one that ends the first cell. Tabs before a comma or a semicolon are only padding."""
    match = re.match(r"[^,;|\t]*+[\t ]*+([,;|])", line)
    return match[1] if match else "\t"


def _continuation(lines: deque[str]) -> Iterator[str]:
    """The lines that csv may take while a quote is open. A stray quote must not swallow another counter's row."""
    while lines and not _ROW_START.match(lines[0]):
        yield f"{lines.popleft()}\n"


def _counter(row: CounterRow, name: str, field: Field | None) -> Counter:
    kind = TYPES.get(row.type.lower())
    help = " ".join(row.help.replace("\0", "").split())
    if not field:
        if kind is None or kind == "label":  # dcgm-exporter does not check the type of a computed metric.
            kind = "gauge"
        return Counter(name, kind, help or COMPUTED[name].help, None)
    if BAD_BYTE in row.type:
        raise ExportError(f"{row.place}: {NOT_UTF8}")
    if not kind:
        raise ExportError(f"{row.place}: the type of {name} must be gauge, counter or label, not {quoted(row.type)}")
    if not field.is_numeric and kind != "label":
        raise ExportError(f"{row.place}: {name} is text, so its type must be label")
    if kind == "label" and GPU not in field.kinds:
        raise ExportError(f"{row.place}: {name} is not a field of GPUs, so it cannot be a label of their series")
    return Counter(name, kind, help or f"{field.help}.", field)

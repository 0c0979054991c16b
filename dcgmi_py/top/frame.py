"""Lays out one frame, as lines. They are all `Text`, in which rich sees no markup."""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text

from dcgmi_py.incidents import effects_of, owner_of, roots_of
from dcgmi_py.reservations import describe
from dcgmi_py.tenants import describe_idle, named_in
from dcgmi_py.top.feeds import LOAD, POWER, POWER_LIMIT, ROUNDS, TEMPERATURE, TOTAL, USED, Feeds, Status, Values
from dcgmi_py.top.processes import process_lines
from dcgmi_py.types import Event, Gpu, GpuProcesses, Incident, Reading, Reservation

BARS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
IN_ASCII = dict(zip(f"{BARS}…", "_.-=+*#~", strict=True))
STYLES = {"ok": "green", "warning": "yellow", "detached": "yellow", "unknown": "yellow"}
ALARM = "bold red"
IN_THE_TABLE = ("gpu", "instance", "compute_instance")

Readings = dict[int, Reading]


class Gauge(NamedTuple):
    """Its bars are full at the value of the field `limit`, or at 100 if it has none."""

    title: str
    field: int
    limit: int | None
    unit: str
    width: int
    style: str
    number: Callable[[float], str] = "{:.0f}".format


def _gib(mib: float) -> str:
    decimals = 1 if mib < 10_000 else 0
    return f"{mib / 1024:.{decimals}f}"


GAUGES = (
    Gauge("Load", LOAD, None, "%", 4, "green"),
    Gauge("Memory", USED, TOTAL, "G", 8, "cyan", _gib),
    Gauge("Power", POWER, POWER_LIMIT, "W", 8, "yellow"),
    Gauge("Temp", TEMPERATURE, None, "C", 4, "magenta"),
)


class Panel(NamedTuple):
    title: str
    lines: list[Text]
    remark: str = ""


def draw(feeds: Feeds, width: int, height: int | None = None, is_ascii: bool = False) -> list[Text]:
    """With a height, it is a screen. Without, it has as many lines as it takes."""
    status = feeds.status.fresh
    known = status or feeds.status.last
    assert known  # `Feeds.wait` saw to that.
    head = [_title(known, is_live=bool(status), can_quit=height is not None), *_notices(feeds, status)]
    if status:
        listed = feeds.processes.fresh
        processes = {entry["uuid"]: entry for entry in listed or () if entry["uuid"]}
        table = _table(status, feeds.rounds.fresh or [{}], processes, width)
        held = _held(processes, feeds.reservations.fresh or [])
        panels = [_incidents(status), *held, _processes(status, processes), _events(status, "")]
    else:
        table = [_columns([]), *(_row(gpu, "unknown") for gpu in known.gpus)]
        panels = [_events(known, "before the engine went silent")]
    room = None if height is None else height - len(head)
    lines = head + _arrange(table, panels, room)
    return [_fitted(line, width, is_ascii) for line in lines[:height]]


def _arrange(table: list[Text], panels: list[Panel], room: int | None) -> list[Text]:
    """The GPUs come first. Then the events, which are last, and the longest panels are cut until all fit."""
    counts = [len(panel.lines) for panel in panels]
    if room is not None:
        room = max(room - len(panels), 2)
        if len(table) > room:
            table = [*table[: room - 1], Text(f"{len(table) - room + 1} more GPUs do not fit", "yellow")]
        while len(table) + sum(counts) > room:
            _, last_of_the_longest = max((count, number) for number, count in enumerate(counts))
            counts[-1 if counts[-1] > 1 else last_of_the_longest] -= 1
    lines = list(table)
    for (title, found, remark), count in zip(panels, counts, strict=True):
        remarks = [f"{len(found) - count} more not shown" if count < len(found) else "", remark]
        lines += [Text.assemble((title, "bold underline"), "  ", ("; ".join(filter(None, remarks)), "dim"))]
        lines += found[:count]
    return lines


def _fitted(line: Text, width: int, is_ascii: bool) -> Text:
    """Every line passes through here, so that no control character from the engine reaches the terminal."""
    line.plain = "".join(map(_printable, line.plain))
    line.rstrip()
    line.truncate(width, overflow="ellipsis")
    if is_ascii:
        line.plain = "".join(c if c.isascii() else IN_ASCII.get(c, "?") for c in line.plain)
    return line


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else "?"


def _title(status: Status, is_live: bool, can_quit: bool) -> Text:
    parts = [
        Text(" simulated ", "bold reverse yellow") if status.node["simulated"] else None,
        Text(status.node["hostname"], "bold"),
        Text(f"driver {status.driver['version']}") if is_live and status.driver["version"] else None,
        Text(time.strftime("%H:%M:%S")),
        Text("q quits", "dim") if can_quit else None,
    ]
    return Text("  ").join(filter(None, parts))


def _notices(feeds: Feeds, status: Status | None) -> list[Text]:
    if not status:
        silence = f"No answer for {feeds.status.age_s:.0f} s, still trying"
        return [Text(_with_reason(silence, feeds.status.error), ALARM)]
    models: dict[str, list[str]] = {}
    for gpu in status.gpus:
        model = (gpu["name"] or "unknown model").removeprefix("NVIDIA ")
        models.setdefault(model, []).append(str(gpu["id"]))
    lines = [Text("; ".join(f"{','.join(ids)}: {name}" for name, ids in models.items()) or "No GPUs", "dim")]
    lines += _other_kinds(status)
    state = status.driver["state"]
    if state != "attached":
        lines.append(Text(_with_reason(f"The driver is {state}", status.driver["reason"]), STYLES.get(state, ALARM)))
    if not feeds.rounds.fresh:
        lines.append(Text(_with_reason("No fresh values", feeds.rounds.error), ALARM))
    if error := status.node["storage_error"]:
        lines.append(Text(f"The engine cannot store: {error}", ALARM))
    return lines


def _other_kinds(status: Status) -> list[Text]:
    """One line that counts the entities of each kind, and those of them that have an incident."""
    verdicts: dict[str, Counter[str]] = {}
    for entity in status.entities:
        if entity["kind"] not in IN_THE_TABLE:
            verdict = _worst([incident for incident in status.incidents if incident["entity"] == entity["name"]])
            verdicts.setdefault(entity["kind"], Counter())[verdict] += 1
    parts = []
    for kind, counts in sorted(verdicts.items(), key=lambda item: item[1]["ok"] == item[1].total()):
        part = Text.assemble((f"{counts.total()} {kind}", "dim"))
        for verdict in ("failure", "warning"):
            if counts[verdict]:
                part.append(f" ({counts[verdict]} {verdict})", STYLES.get(verdict, ALARM))
        parts.append(part)
    return [Text("  ").join(parts)] if parts else []


def _with_reason(text: str, reason: object) -> str:
    return f"{text}: {reason}" if reason else text


def _table(status: Status, rounds: list[Values], processes: dict[str, GpuProcesses], width: int) -> list[Text]:
    histories = {gpu["id"]: _history_of(gpu, rounds) for gpu in status.gpus}
    newest = [history[-1] for history in histories.values()]
    gauges = [_widened(gauge, newest) for gauge in GAUGES]
    spare = width - len(_columns([f"{'':{gauge.width + 1}}" for gauge in gauges]))
    bars = min(max(spare // len(gauges), 0), ROUNDS)

    def row(gpu: Gpu) -> Text:
        if gpu["state"] != "ok":
            return _row(gpu, gpu["state"]).append(gpu["reason"] or "", "dim")
        line = _row(gpu, _health_of(gpu, status.incidents))
        for gauge in gauges:
            line.append(_cell(gauge, histories[gpu["id"]], bars)).append("  ")
        entry = processes.get(gpu["uuid"] or "")
        count = entry["count"] if entry else None
        return line.append(f"{'-' if count is None else count:>5}")

    titles = [f"{gauge.title:>{gauge.width}} {'':{bars}}" for gauge in gauges]
    return [_columns(titles), *map(row, status.gpus)]


def _history_of(gpu: Gpu, rounds: list[Values]) -> list[Readings]:
    return [values.get(gpu["uuid"] or "", {}) for values in rounds]


def _widened(gauge: Gauge, newest: list[Readings]) -> Gauge:
    """Wide enough for every GPU's figure."""
    widths = [len(_figure(gauge, readings)) for readings in newest]
    return gauge._replace(width=max([gauge.width, *widths]))


def _health_of(gpu: Gpu, incidents: list[Incident]) -> str:
    return _worst([incident for incident in incidents if incident["gpu"] == gpu["id"]])


def _worst(incidents: list[Incident]) -> str:
    severities = {each["severity"] for each in incidents if not each["acknowledged"] and not each["injected"]}
    if "failure" in severities:
        return "failure"
    return "warning" if severities else "ok"


def _columns(titles: list[str]) -> Text:
    return Text("GPU State    " + "  ".join([*titles, "Procs"] if titles else []), "bold")


def _row(gpu: Gpu, state: str) -> Text:
    return Text.assemble(f"{gpu['id']:>3} ", (f"{state:<9}", STYLES.get(state, ALARM)))


def _value(readings: Readings, field: int) -> float | None:
    value = readings[field]["value"] if field in readings else None
    return value if isinstance(value, int | float) else None


def _figure(gauge: Gauge, readings: Readings) -> str:
    value = _value(readings, gauge.field)
    if value is None:
        return "-"
    limit = _value(readings, gauge.limit) if gauge.limit else None
    is_injected = any(readings[field].get("injected") for field in readings if field in (gauge.field, gauge.limit))
    numbers = "/".join(gauge.number(number) for number in (value, limit) if number is not None)
    mark = "*" if is_injected else ""
    return f"{numbers}{gauge.unit}{mark}"


def _cell(gauge: Gauge, history: list[Readings], bars: int) -> Text:
    now = history[-1]
    width = gauge.width + 1 + bars
    reason = now[gauge.field]["reason"] if gauge.field in now else None
    if reason and len(reason) <= width:
        return Text(f"{reason.replace('_', ' '):>{gauge.width}}".ljust(width), "dim")
    values = [_value(readings, gauge.field) for readings in history[max(len(history) - bars, 0) :]]
    full: float = 100
    if gauge.limit:
        full = _value(now, gauge.limit) or max(filter(None, values), default=1)
    past = "".join(_bar(value, full) for value in values)
    return Text.assemble(f"{_figure(gauge, now):>{gauge.width}} ", (past.rjust(bars), gauge.style))


def _bar(value: float | None, full: float) -> str:
    if value is None:
        return " "
    level = int(value / full * len(BARS))
    return BARS[min(max(level, 0), len(BARS) - 1)]


def _incidents(status: Status) -> Panel:
    def line(incident: Incident) -> Text:
        label = "acked" if incident["acknowledged"] else incident["severity"]
        style = "dim" if incident["acknowledged"] else STYLES.get(label, ALARM)
        drill = "(injected) " if incident["injected"] else ""
        return Text.assemble((f"  {label:<9}", style), f"{owner_of(incident)}: ", drill, incident["message"])

    lines = []
    for root in roots_of(status.incidents):
        lines.append(line(root))
        if tenants := named_in(root):
            lines.append(Text(f"{'':11}affected: {tenants}", "dim"))
        effects = effects_of(root, status.incidents)
        if effects:
            rules = ", ".join(dict.fromkeys(effect["rule"] for effect in effects))
            owners = ", ".join(dict.fromkeys(map(owner_of, effects)))
            lines.append(Text(f"{'':11}causes {rules} on {owners}", "dim"))
    return Panel("Incidents", lines, "" if lines else "none known")


def _processes(status: Status, processes: dict[str, GpuProcesses]) -> Panel:
    entries = {gpu["id"]: processes.get(gpu["uuid"] or "") for gpu in status.gpus if gpu["state"] != "detached"}
    counted = {gpu: entry for gpu, entry in entries.items() if entry and entry["count"] is not None}
    lines = process_lines(counted)
    remarks = []
    if hidden := sum((entry["count"] or 0) - len(entry["processes"] or ()) for entry in counted.values()):
        remarks.append(f"{hidden} hidden: needs the token, or --names-for-local-users")
    if blind_spot := next(filter(None, (entry["blind_spot"] for entry in counted.values())), None):
        lines.insert(0, Text(f"  {blind_spot}", "yellow"))
    if unknown := [str(gpu) for gpu in entries if gpu not in counted]:
        remarks.append(f"not known on GPU {','.join(unknown)}")
    if not lines and not remarks:
        remarks.append("none" if entries else "not known")
    return Panel("Processes", lines, "; ".join(remarks))


def _held(processes: dict[str, GpuProcesses], reservations: list[Reservation]) -> list[Panel]:
    """It takes no room while it has nothing."""
    idle = filter(None, (entry["idle"] for entry in processes.values()))
    lines = [Text(f"  {describe_idle(each)}", "yellow") for each in idle]
    for each in reservations:
        gpus = f"GPU {','.join(map(str, each['gpus']))}" if each["gpus"] else "Waiting"
        lines.append(Text(f"  {gpus}: {describe(each)}"))
    return [Panel("Reserved or idle", lines)] if lines else []


def _events(status: Status, remark: str) -> Panel:
    ids = {gpu["uuid"]: gpu["id"] for gpu in status.gpus}

    def line(event: Event) -> Text:
        is_today = time.localtime(event["time"])[:3] == time.localtime()[:3]
        when = time.strftime("%H:%M:%S" if is_today else "%b %d", time.localtime(event["time"]))
        now = ids.get(event["uuid"]) if event["uuid"] and event["gpu"] is not None else event["gpu"]
        if now == event["gpu"]:
            renamed = ""
        elif now is None:
            renamed = "(now gone) "
        else:  # A restart has given it another id.
            renamed = f"(now GPU {now}) "
        tenants = named_in(event)
        affected = f" (affected: {tenants})" if tenants else ""
        return Text.assemble((f"  {when:<9}{renamed}", "dim"), event["message"], (affected, "dim"))

    return Panel("Recent events", [line(event) for event in reversed(status.events)], remark)

"""A job's report as text, for `stats` and for Slurm's epilog."""

from __future__ import annotations

import time

from dcgmi_py.output import Row, print_table, reason_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Figures, Job, JobFinding, JobGpu

# Each has its label, and what its unit is divided by.
GAUGES = {
    "power_w": ("Power Usage (Watts)", 1),
    "sm_clock_mhz": ("SM Clock (MHz)", 1),
    "memory_clock_mhz": ("Memory Clock (MHz)", 1),
    "sm_percent": ("SM Utilization (%)", 1),
    "memory_percent": ("Memory Utilization (%)", 1),
    "pcie_rx_bytes_s": ("PCIe Rx Bandwidth (megabytes)", 1e6),
    "pcie_tx_bytes_s": ("PCIe Tx Bandwidth (megabytes)", 1e6),
}
ERRORS = {
    "single_bit_ecc": "Single Bit ECC Errors",
    "double_bit_ecc": "Double Bit ECC Errors",
    "pcie_replays": "PCIe Replay Warnings",
}
THROTTLES = {
    "power": "Due to - Power (%)",
    "thermal": "       - Thermal (%)",
    "reliability": "       - Reliability (%)",
    "board_limit": "       - Board Limit (%)",
    "low_util": "       - Low Utilization (%)",
    "sync_boost": "       - Sync Boost (%)",
}
SYSTEMS = {"pcie": "PCIE", "nvlink": "NVLink", "memory": "Mem", "inforom": "InfoRom"}


def print_report(job: Job, is_per_gpu: bool, pid: int | None = None) -> None:
    tables = [("Summary", job["summary"], job["gpus"])]
    if is_per_gpu and job["gpus"]:
        tables = [(_name(gpu), gpu["figures"], [gpu]) for gpu in job["gpus"]]
    for heading, figures, gpus in tables:
        sections = {
            "Execution Stats": _execution(job, figures, gpus),
            "Performance Stats": _performance(figures, gpus, pid),
            "Event Stats": _events(job, figures, gpus),
            "Slowdown Stats": [
                _row(figures, label, f"throttled_percent.{name}", figures["throttled_percent"][name])
                for name, label in THROTTLES.items()
            ],
            "Process Utilization": _processes(gpus),
            "Overall Health": _health(figures),
        }
        print_table((heading, ""), [[(f"-----  {name}  -----", []), *rows] for name, rows in sections.items()])
    if pid is None and "findings" in job:  # An older engine has none.
        _print_findings(job)


def _print_findings(job: Job) -> None:
    print("Findings:" if job["findings"] else "Findings: none")
    for finding in job["findings"]:
        print(f"  {finding_text(finding)}")
    for kind, reason in job["not_judged"].items():
        print(f"  Not judged: {kind} ({reason.replace('_', ' ')})")


def finding_text(finding: JobFinding) -> str:
    subject = (finding["uuid"] or "the node") if finding["gpu"] is None else f"GPU {finding['gpu']}"
    start = time.ctime(finding["start"])
    if finding["kind"] == "fault":
        return f"Fault on {subject} at {start}: {finding['message']}"
    span = f"since {start}" if finding["end"] is None else f"for {finding['end'] - finding['start']:.0f} s from {start}"
    return f"{finding['kind'].title()} {span}: {subject} {finding['message']}"


def _name(gpu: JobGpu) -> str:
    return gpu["uuid"] if gpu["gpu"] is None else f"GPU ID: {gpu['gpu']}"


def _amount(value: float | None) -> str:
    return "N/A" if value is None else f"{value:.1f}".removesuffix(".0")


def _row(figures: Figures, label: str, name: str, value: float | str | None) -> Row:
    reason = figures["missing"].get(name)
    if value is None:
        return label, [reason_text(reason)]
    text = value if isinstance(value, str) else _amount(value)
    return label, [text, f"(some GPUs: {reason_text(reason)})"] if reason else [text]


def _execution(job: Job, figures: Figures, gpus: list[JobGpu]) -> list[Row]:
    gaps = [
        f"{_name(gpu)}: {gap['end'] - gap['start']:.1f} s from {time.ctime(gap['start'])} ({gap['reason']})"
        for gpu in gpus
        for gap in gpu["gaps"]
    ]
    unrecorded = ["None"]
    if gaps:
        longest_s = max(gpu["gap_s"] for gpu in gpus)
        unrecorded = [f"up to {longest_s:.1f} s on a GPU", *gaps]
    count = f"more than {figures['process_count']}" if figures["more_processes"] else figures["process_count"]
    return [
        ("Start Time", [time.ctime(job["start"])]),
        ("End Time", [time.ctime(job["end"]) if job["end"] else "Still Running"]),
        ("Total Execution Time (sec)", [f"{job['duration_s']:.2f}"]),
        _row(figures, "No. of Processes", "process_count", count),
        ("Not Recorded", unrecorded),
    ]


def _performance(figures: Figures, gpus: list[JobGpu], pid: int | None) -> list[Row]:
    used = figures["gauges"]["memory_used_mib"]
    peak = None if not used or used["max"] is None else used["max"] * 2**20
    if pid is not None:
        peak = _peak_bytes_of(pid, gpus)
    rows = [_row(figures, "Energy Consumed (Joules)", "energy_j", figures["energy_j"])]
    rows.append(_row(figures, "Max GPU Memory Used (bytes)", "memory_used_mib", peak))
    for name, (label, divisor) in GAUGES.items():
        found = figures["gauges"][name]
        parts = {"Avg": found["mean"], "Max": found["max"], "Min": found["min"]} if found else {}
        text = ", ".join(f"{word}: {_amount(value and value / divisor)}" for word, value in parts.items())
        rows.append(_row(figures, label, name, text or None))
    return rows


def _peak_bytes_of(pid: int, gpus: list[JobGpu]) -> int | None:
    sizes = []
    for gpu in gpus:
        for process in gpu["processes"] or ():
            if process["pid"] == pid and process["max_memory_bytes"] is not None:
                sizes.append(process["max_memory_bytes"])
    return max(sizes, default=None)


def _events(job: Job, figures: Figures, gpus: list[JobGpu]) -> list[Row]:
    rows = [_row(figures, label, name, figures["errors"][name]) for name, label in ERRORS.items()]
    rows.append(("Critical XID Errors", [str(sum(figures["xids"].values()))]))
    xids = sorted((round(xid["time"] - job["start"]), xid["xid"]) for gpu in gpus for xid in gpu["first_xids"])
    times = [f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02} XID {code}" for s, code in xids]
    if times:
        rows.append(("XID (Hr:Min:Sec since start)", times))
    return rows


def _processes(gpus: list[JobGpu]) -> list[Row]:
    rows: list[Row] = []
    for gpu in gpus:
        if gpu["processes"] is None:
            return [("PID", ["needs the token"])]
        for process in gpu["processes"]:
            rows += [("PID", [f"{process['pid']} ({_name(gpu)})" if len(gpus) > 1 else str(process["pid"])])]
            rows += [("    Avg SM Utilization (%)", [_amount(process["sm_percent"])])]
            rows += [("    Avg Memory Utilization (%)", [_amount(process["memory_percent"])])]
    return rows


def _health(figures: Figures) -> list[Row]:
    severities = figures["health"]
    if severities is None:
        return [_row(figures, "Overall Health", "health", None)]
    worst = next((word for word in ("failure", "warning") if word in severities.values()), "healthy")
    rows = [_row(figures, "Overall Health", "health", worst.title())]
    for system, severity in severities.items():
        rows.append((f"{SYSTEMS.get(system, system.title())} Health", [severity.title()]))
    return rows

"""Joins the nodes' reports of one job."""

from dcgmi_py import Client, Refused
from dcgmi_py.fleet.hosts import fold
from dcgmi_py.fleet.rows import Row, show, show_errors
from dcgmi_py.output import counted, print_columns

KWH_J = 3_600_000
GAUGES = {"sm_percent": "Mean SM %", "power_w": "Mean W", "sm_clock_mhz": "Mean MHz"}


def ask(job: str, client: Client) -> Row:
    try:
        record = client.job(job)
    except Refused as refusal:
        if refusal.code != "unknown_job":
            raise
        return {"job": None}
    severities = record["summary"]["health"]
    if severities is None:
        return {"job": record}
    at_best = None if "health" in record["summary"]["missing"] else "healthy"
    worst = next((word for word in ("failure", "warning") if word in severities.values()), at_best)
    return {"job": record, "overall": worst}


def report(rows: list[Row]) -> None:
    found = [row for row in rows if row.get("job")]
    if found:
        heading = ["Host", "GPUs", "Seconds", "Energy (kWh)", *GAUGES.values(), "XIDs", "Health"]
        print_columns([heading, *(_cells(row["host"], [row]) for row in found), _cells("(total)", found)])
    for row in found:
        for finding in row["job"].get("findings", ()):  # Older engines have none.
            gpu = "" if finding["gpu"] is None else f", GPU {finding['gpu']}"
            show(f"{row['host']}{gpu}: {finding['kind']}: {finding['message']}")
    if lacking := [row["host"] for row in found if "energy_j" in row["job"]["summary"]["missing"]]:
        show(f"The total lacks some or all of the energy of {fold(lacking)}.")
    if gaps := [row["host"] for row in found if any(gpu["gap_s"] for gpu in row["job"]["gpus"])]:
        show(f"Some of the time was not recorded on {fold(gaps)}.")
    if others := [row["host"] for row in rows if not row["error"] and not row["job"]]:
        show(f"No record of it that you may see is on {counted(len(others), 'host')}: {fold(others)}.")
    show_errors(rows, "missing from the total, ")


def _cells(name: str, rows: list[Row]) -> list[str]:
    jobs = [row["job"] for row in rows]
    gpus = [gpu["figures"] for job in jobs for gpu in job["gpus"]]
    energies = [gpu["energy_j"] for gpu in gpus if gpu["energy_j"] is not None]
    cells = [name, str(len(gpus)), f"{max(job['duration_s'] for job in jobs):.0f}"]
    cells.append(f"{sum(energies) / KWH_J:.3f}" if energies else "N/A")
    for gauge in GAUGES:
        means = [gpu["gauges"][gauge]["mean"] for gpu in gpus if gpu["gauges"][gauge]]
        cells.append(f"{sum(means) / len(means):.0f}" if means else "N/A")
    verdicts = [row["overall"] for row in rows]
    worst = next(word for word in ("failure", "warning", None, "healthy") if word in verdicts)
    return [*cells, str(sum(sum(gpu["xids"].values()) for gpu in gpus)), worst or "N/A"]

"""Runs a diagnostic on every node, and compares each GPU's rates with those of its model in the fleet."""

import time
from statistics import median_high
from typing import Any, NamedTuple

from dcgmi_py import Client
from dcgmi_py.diagnostics import results
from dcgmi_py.exits import Exit
from dcgmi_py.fleet.rows import Row, show, show_errors, show_folded

POLL_S = 1
# As between a node's own GPUs. Unpinned copies are left out, as they measure the host's CPU.
RATES = ("gflops", "mb_per_s", "pinned_to_gpu_gb_per_s", "pinned_to_host_gb_per_s", "best_peer_gb_per_s")
VERDICTS = {"good": "healthy", "faulty": "failure"}


class Rate(NamedTuple):
    model: str
    test: str
    figure: str


def ask(request: dict[str, Any], signals: list[int], client: Client) -> Row:
    if signals:
        return {"error": "not started, since the command was interrupted", "exit_code": Exit.DIAGNOSTIC_KILLED}
    report = client.start_diagnostic(**request)
    while report["state"] == "running" and not signals:
        time.sleep(POLL_S)
        report = client.diagnostic(report["id"])
    if report["state"] == "running":
        report = client.stop_diagnostic(report["id"], "its client got a signal")
    overall = VERDICTS.get(report["verdict"] or "")
    return {"overall": overall, "exit_code": results.exit_code([report]), "diagnostic": report, "slow": []}


def compare(rows: list[Row], percent: float) -> None:
    """Fills in `slow`. It is advice, as a rate also depends on power limits and cooling."""
    for rate, measured in _rates(rows).items():
        usual = median_high(value for _, _, value in measured)
        for row, gpu, value in measured:
            if value < (1 - percent / 100) * usual:
                row["slow"].append(
                    {"gpu": gpu, "test": rate.test, "figure": rate.figure, "value": value, "usual": usual}
                )
                if row["overall"] == "healthy":
                    row["overall"] = "warning"


def _rates(rows: list[Row]) -> dict[Rate, list[tuple[Row, int, float]]]:
    rates: dict[Rate, list[tuple[Row, int, float]]] = {}
    for row in rows:
        if row["error"]:
            continue
        models = {device["id"]: device["name"] or "unknown" for device in row["diagnostic"]["devices"]}
        for result in row["diagnostic"]["results"]:
            for figure, value in result["figures"].items():
                if figure.endswith(RATES) and not figure.startswith("unpinned"):
                    rate = Rate(models[result["gpu"]], result["test"], figure)
                    rates.setdefault(rate, []).append((row, result["gpu"], value))
    return rates


def report(rows: list[Row]) -> None:
    rates = _rates(rows)
    for rate, measured in rates.items():
        values = [value for _, _, value in measured]
        spread = f"median {median_high(values):g}, from {min(values):g} to {max(values):g} on {len(values)} GPUs"
        show(f"{rate.model}, {rate.test} {rate.figure}: {spread}")
    if not rates:
        show("No rate was measured, so none is compared. Level 2 is the first that measures some.")
    show_folded([row for row in rows if not row["error"]], _lines)
    show_errors(rows)


def _lines(row: Row) -> list[str]:
    report = row["diagnostic"]
    verdicts = {"healthy": "passed", "warning": "passed, but SLOW", "failure": "FAILED"}
    lines = [verdicts.get(row["overall"]) or f"NO VERDICT: {report['reason'] or 'not every test ran'}"]
    for result in report["results"]:
        lines += [f"GPU {result['gpu']}, {result['test']}: {each['message']}" for each in result["findings"]]
    for slow in row["slow"]:
        lag = f"{1 - slow['value'] / slow['usual']:.0%} under the fleet's {slow['usual']:g}"
        lines.append(f"GPU {slow['gpu']}, {slow['test']}: {slow['figure']} is {slow['value']:g}, {lag}")
    return lines

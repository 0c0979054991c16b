"""A report as dcgmi's table, as its JSON of version 4 or 3, and as an exit code.

Some scripts fail a node for the words "error" and "fail" anywhere in the output, so a passing report has neither.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from dcgmi_py.exits import Exit
from dcgmi_py.output import Row, wrapped

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py import types

CATEGORIES = ("Deployment", "Hardware", "Integration", "Stress")
WORDS = {"fail": "Fail", "running": "Running", "not_run": "Not Run", "warn": "Warn", "pending": "Pending"}
WORDS |= {"pass": "Pass", "skip": "Skip"}  # The first that any GPU has is its test's.
OLDER_NAMES = {"memory": "GPU Memory", "pcie": "PCIe"}
SUCCESS = "Successfully ran diagnostic for group."  # As in dcgmi, whatever the tests found.
ISOLATE = 2
LEFT, RIGHT = 25, 46


def exit_code(reports: Sequence[types.Diagnostic]) -> int:
    """A bad GPU comes first, however the run ended."""
    findings = [f for report in reports for result in report["results"] for f in result["findings"]]
    if faults := [found for found in findings if found["status"] != "not_run"]:
        return Exit.ISOLATE if any(found["error_severity"] == ISOLATE for found in faults) else Exit.DIAGNOSTIC_FAILED
    causes = {report["stopped_by"] for report in reports if report["state"] in ("stopped", "running")}
    if causes:
        return Exit.TIMEOUT if "timeout" in causes else Exit.DIAGNOSTIC_STOPPED
    return 0 if all(report["state"] == "passed" for report in reports) else Exit.TEST_DID_NOT_RUN


def summary(results: Iterable[types.TestResult]) -> str:
    statuses = {result["status"] for result in results}
    return next(word for status, word in WORDS.items() if status in statuses)


def advice(found: types.Finding) -> str:
    return f"{found['message'][:1].upper()}{found['message'][1:].rstrip('.')}. {found['action']}."


def _remarks(result: types.TestResult) -> list[str]:
    return [*result["info"], *(f"{figure}: {value:.7g}" for figure, value in result["figures"].items())]


def _by_test(report: types.Diagnostic, category: str) -> Iterator[tuple[str, list[types.TestResult]]]:
    for test in report["tests"]:
        if results := [r for r in report["results"] if (r["test"], r["category"]) == (test, category)]:
            yield test, results


def print_sections(sections: Iterable[tuple[str, Sequence[Row]]]) -> None:
    print(rule := f"+{'-' * (LEFT + 2)}+{'-' * (RIGHT + 2)}+")
    print(f"| {'Diagnostic':<{LEFT}} | {'Result':<{RIGHT}} |\n{rule.replace('-', '=')}")
    for title, rows in sections:
        if rows:
            print(f"|{f'-----  {title}  ':-<{LEFT + 2}}+{'-' * (RIGHT + 2)}|")
        for label, texts in rows:
            for number, line in enumerate(line for text in texts for line in wrapped(text, RIGHT)):
                print(f"| {'' if number else label:<{LEFT}} | {line:<{RIGHT}} |")
    print(rule)


def _rows_of(result: types.TestResult, who: str, is_verbose: bool) -> Iterator[Row]:
    for found in result["findings"]:
        yield f"{'Not Run' if found['status'] == 'not_run' else 'Warning'}: {who}", [advice(found)]
    reasons = result["info"] if result["status"] in ("not_run", "skip") else []
    if texts := _remarks(result) if is_verbose else reasons:
        yield f"Info: {who}", texts


def print_table(report: types.Diagnostic, is_verbose: bool) -> None:
    metadata: list[Row] = [
        ("DCGM Version", [f"{report['engine_version']} (hostengine)"]),
        ("Driver Version Detected", [report["driver_version"] or "Unknown"]),
        ("GPU Device IDs Detected", [", ".join(device["device_id"] or "unknown" for device in report["devices"])]),
        ("Report", [f"{report['id']} (simulated)" if report["simulated"] else str(report["id"])]),
        *(("Note", [text]) for text in report["notes"]),
    ]
    sections = [("Metadata", metadata)]
    for category in CATEGORIES:
        rows: list[Row] = []
        for test, results in _by_test(report, category):
            rows.append((test, [summary(results)]))
            for result in results:
                rows.append(("", [f"GPU{result['gpu']}: {WORDS[result['status']]}"]))
                rows += _rows_of(result, f"GPU{result['gpu']}", is_verbose)
        sections.append((category, rows))
    state = f"was stopped: {report['reason']}" if report["reason"] else "is still running"
    print(f"The diagnostic {state}." if report["verdict"] is None or report["reason"] else SUCCESS)
    print_sections(sections)


def _warnings(result: types.TestResult) -> list[dict[str, object]]:
    return [
        {
            "warning": advice(found),
            "error_id": found["error_id"],
            "error_category": found["error_category"],
            "error_severity": found["error_severity"],
        }
        for found in result["findings"]
    ]


def _json_status(results: Iterable[types.TestResult]) -> str:
    return summary(results).replace("Warn", "Fail")


def entity_json(result: types.TestResult) -> dict[str, object]:
    entry = {"entity_group": "GPU", "entity_group_id": 1, "entity_id": result["gpu"], "status": _json_status([result])}
    return entry | filled(warnings=_warnings(result), info=_remarks(result))


def filled(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value}


def as_json(report: types.Diagnostic) -> dict[str, object]:
    def test(name: str, results: list[types.TestResult]) -> dict[str, object]:
        overall = {"status": _json_status(results)} | filled(warnings=[w for r in results for w in _warnings(r)])
        return {"name": name, "test_summary": overall, "results": list(map(entity_json, results))}

    entities = [
        {"entity_id": device["id"], "device_id": device["device_id"], "serial_num": device["serial"]}
        for device in report["devices"]
    ]
    return {
        "DCGM Diagnostic": _body(report, test),
        "entity_groups": [{"entity_group": "GPU", "entity_group_id": 1, "entities": entities}],
        "metadata": _metadata(report),
    }


def as_older_json(report: types.Diagnostic) -> dict[str, object]:
    """Its parsers look for "Fail" alone. So a test that did not run has that word here, and its reason."""

    def entry(result: types.TestResult) -> dict[str, object]:
        status = _json_status([result]).replace("Not Run", "Fail")
        more = filled(warnings=_warnings(result), info=", ".join(_remarks(result)))
        return {"gpu_id": str(result["gpu"]), "status": status} | more

    def test(name: str, results: list[types.TestResult]) -> dict[str, object]:
        return {"name": OLDER_NAMES.get(name, name.replace("_", " ").title()), "results": list(map(entry, results))}

    return {"DCGM GPU Diagnostic": _body(report, test), **_metadata(report)}


def _body(report: types.Diagnostic, test: Callable[[str, list[types.TestResult]], object]) -> dict[str, object]:
    categories = [{"category": c, "tests": [test(*each) for each in _by_test(report, c)]} for c in CATEGORIES]
    used = [category for category in categories if category["tests"]]
    return {"test_categories": used} | filled(runtime_error=report["reason"])


def _metadata(report: types.Diagnostic) -> dict[str, object]:
    versions = {"version": report["engine_version"], "Driver Version Detected": report["driver_version"]}
    return versions | filled(simulated=report["simulated"], notes=report["notes"])

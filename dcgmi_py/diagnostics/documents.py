"""A report as the JSON of DCGM 4 or 3. Some parsers read only a test's first result, so the worst one is first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dcgmi_py.diagnostics import names
from dcgmi_py.diagnostics.results import (
    CATEGORIES,
    WORDS,
    by_test,
    rank,
    remarks,
    sentence,
    summary,
    without_alarm_words,
)
from dcgmi_py.version import DCGM_RELEASES, __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py import types

Document = dict[str, object]
TITLES = {"3": "DCGM GPU Diagnostic", "4": "DCGM Diagnostic"}
GPUS = {"entity_group": "GPU", "entity_group_id": 1}
INTERNAL_ERROR = {"error_id": 44, "error_category": 16, "error_severity": 4}  # In DCGM's numbers. It needs triage.


def of_report(report: types.Diagnostic, major: str) -> Document:
    tests_of = _older_tests if major == "3" else _tests
    categories = []
    for category in CATEGORIES:
        tests = [test for name, results in by_test(report, category) for test in tests_of(name, results)]
        if tests:
            categories.append({"category": category, "tests": tests})
    body = {"test_categories": categories} | without_empty(runtime_error=report["reason"])
    metadata = {
        "version": DCGM_RELEASES[major],
        "hostengine_version": report["engine_version"],
        "Driver Version Detected": report["driver_version"],
        **without_empty(simulated=report["simulated"], notes=list(map(without_alarm_words, report["notes"]))),
    }
    devices = report["devices"]
    if major == "3":
        serials = {str(device["id"]): device["serial"] for device in devices if device["serial"]}
        identities = {"GPU Device IDs": [device["device_id"] for device in devices], "GPU Device Serials": serials}
        return {TITLES[major]: body, **metadata, **identities}
    entities = [
        {"entity_id": device["id"], "device_id": device["device_id"], "serial_num": device["serial"]}
        for device in devices
    ]
    document: Document = {TITLES[major]: body, "entity_groups": [{**GPUS, "entities": entities}], "metadata": metadata}
    if any(result["status"] in ("fail", "not_run") for result in report["results"]):
        return _for_older_parsers(document, of_report(report, "3"))
    return document


def of_refusal(message: str, major: str) -> Document:
    """The document for a diagnostic that could not start. It has a failed test, or parsers would pass the node."""
    result = refused(message)
    test = {"name": "Software"} if major == "3" else {"name": "software", "test_summary": result}
    categories = [{"category": "Deployment", "tests": [{**test, "results": [result]}]}]
    body = {"version": DCGM_RELEASES[major], "hostengine_version": __version__, "runtime_error": message}
    document: Document = {TITLES[major]: {**body, "test_categories": categories}}
    return document if major == "3" else _for_older_parsers(document, of_refusal(message, "3"))


def refused(message: str) -> Document:
    return {"status": "Fail", "warnings": [{"warning": message, **INTERNAL_ERROR}]}


def of_iterations(documents: Sequence[Document], has_passed: bool) -> Document:
    """The last iteration decides, so its keys are also at the top, for parsers that know nothing of iterations."""
    whole = {"iterations": documents, **documents[-1], "Overall Result": "Pass" if has_passed else "Fail"}
    return whole if has_passed else {**whole, "warning": "the last iteration did not pass"}


def of_result(result: types.TestResult) -> Document:
    entry = {**GPUS, "entity_id": result["gpu"], "status": WORDS[result["status"]]}
    return entry | without_empty(warnings=_warnings(result), info=info_of(result))


def worst_first(entries: Iterable[Document]) -> list[Document]:
    return sorted(entries, key=lambda entry: rank(str(entry["status"])))


def without_empty(**values: object) -> Document:
    return {name: value for name, value in values.items() if value}


def _for_older_parsers(document: Document, older: Document) -> Document:
    """Adds DCGM 3's key. Some parsers know only that one, and pass a node if they do not find it."""
    return document | {TITLES["3"]: older[TITLES["3"]]}


def _tests(name: str, results: list[types.TestResult]) -> Iterator[Document]:
    warnings = [warning for result in results for warning in _warnings(result)]
    overall = {"status": summary(results), **without_empty(warnings=warnings)}
    yield {"name": name, "test_summary": overall, "results": worst_first(map(of_result, results))}


def _older_tests(name: str, results: list[types.TestResult]) -> Iterator[Document]:
    yield _older_test(names.older_name(name), results)
    if name == "software":
        for check in names.OLDER_CHECKS:
            yield _older_test(check, names.part_of(check, results))


def _older_test(name: str, results: list[types.TestResult]) -> Document:
    """DCGM 3's parsers look only for "Fail". So a test that did not run has that word here, and its reason."""
    entries = []
    for result in sorted(results, key=lambda result: rank(WORDS[result["status"]])):
        status = "fail" if result["status"] == "not_run" else result["status"]
        entry = {"gpu_id": str(result["gpu"]), "status": WORDS[status]}
        entries.append(entry | without_empty(warnings=_warnings(result), info=", ".join(info_of(result))))
    return {"name": name, "results": entries}


def _warnings(result: types.TestResult) -> list[Document]:
    """Parsers take any of these for a failure, so advice is not among them."""
    return [
        {
            "warning": sentence(finding),
            "error_id": finding["error_id"],
            "error_category": finding["error_category"],
            "error_severity": finding["error_severity"],
        }
        for finding in result["findings"]
        if finding["status"] != "warn"
    ]


def info_of(result: types.TestResult) -> list[str]:
    advice = [f"Advice: {sentence(finding)}" for finding in result["findings"] if finding["status"] == "warn"]
    return [*advice, *remarks(result)]

"""What all versions of the response say in the same way."""

from collections.abc import Iterable
from enum import IntEnum

from dcgmi_py import types
from dcgmi_py.diagnostics.documents import info_of
from dcgmi_py.diagnostics.results import ISOLATE, WORDS, rank, sentence


class Result(IntEnum):
    PASS = 0
    SKIP = 1
    FAIL = 3
    NOT_RUN = 4


# Advice is a pass. DCGM has a result for a warning, but dcgmi prints that as a failure.
RESULTS = {"pass": Result.PASS, "warn": Result.PASS, "skip": Result.SKIP, "fail": Result.FAIL}


def worst_of(results: Iterable[types.TestResult]) -> Result:
    status = min((result["status"] for result in results), key=lambda status: rank(WORDS[status]))
    return RESULTS.get(status, Result.NOT_RUN)


def failures_of(result: types.TestResult) -> list[types.Finding]:
    """The gravest first, since a response has room for only a few."""
    failures = [finding for finding in result["findings"] if finding["status"] == "fail"]
    return sorted(failures, key=lambda finding: finding["error_severity"] != ISOLATE)


def lines_of(result: types.TestResult) -> list[str]:
    """All but the failures. Why a test did not run is no error, as dcgmi would isolate a GPU for some such codes."""
    obstacles = [sentence(finding) for finding in result["findings"] if finding["status"] == "not_run"]
    return [*obstacles, *info_of(result)]


def why_incomplete(report: types.Diagnostic) -> str:
    """For a run that has found no fault, and has not passed."""
    if report["reason"]:
        return f"The diagnostic was stopped: {report['reason']}."
    for result in report["results"]:
        if result["status"] == "not_run":
            return " ".join([f"The test {result['test']} did not run on GPU {result['gpu']}.", *lines_of(result)[:1]])
    return "No test was run."


def left_out(count: int, report: types.Diagnostic) -> str:
    return f"{count} more do not fit here: `dcgmi_py diag --show {report['id']} -v` has all."

"""The report of one run, in the form that is served and stored."""

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from dcgmi_py import __version__, types
from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, Missing, named
from hostengine.core.inventory import Gpu
from hostengine.engine import Engine
from hostengine.modules.diagnostics.findings import KINDS, finding
from hostengine.modules.diagnostics.plan import Plan
from hostengine.modules.diagnostics.software import Values
from hostengine.worker import Test

PCI_ID = named("PCI_COMBINED_ID")
SUBSYSTEM_ID = named("PCI_SUBSYS_ID")
SERIAL = named("SERIAL")
IDENTITY = (PCI_ID, SUBSYSTEM_ID, SERIAL)
NOTE_LENGTH = 8000  # Room for every key of DCGM's.
# The kinds of finding that end a test early.
UNFINISHED = ("hang", "sick", "cuda_error", "memory_mismatch", "copy_mismatch", "wrong_product")
WORST_FIRST: tuple[Literal["fail", "not_run", "warn"], ...] = ("fail", "not_run", "warn")


class EndedTest(NamedTuple):
    """A test that is over on all of its run's GPUs."""

    time: float
    name: str
    number: int  # From 1 to `total`.
    total: int
    error_id: int  # DCGM's number for its worst finding. 0 if it has passed, or was skipped.


class Report:
    def __init__(self, engine: Engine, number: int, plan: Plan, gpus: dict[Gpu, Values], skipped: Sequence[Gpu]):
        self._ignored = plan.request.ignored_errors
        self.models = {
            gpu: _model(plan, values) for gpu, values in gpus.items()
        }  # Each GPU's entry in `Request.models`.
        self._needing_root: set[str] = set()
        self._notes = list(_notes(plan, [model for model in self.models.values() if model], skipped))
        self._began = time.monotonic()
        self.document = types.Diagnostic(
            id=number,
            state="running",
            verdict=None,
            stopped_by=None,
            reason=None,
            tests=[test.name for test in plan.tests],
            gpus=[gpu.id for gpu in gpus],
            skipped=[gpu.id for gpu in skipped],
            started=time.time(),
            ended=None,
            simulated=engine.about.simulated,
            hostname=engine.about.hostname,
            engine_version=__version__,
            driver_version=engine.node.supervisor.status.version,
            devices=[_device(gpu, values) for gpu, values in gpus.items()],
            notes=list(self._notes),
            results=[_result(test, gpu) for test in plan.tests for gpu in gpus],
        )

    def time_now(self) -> float:
        """As if nobody had set the clock since the start, so that the duration is right."""
        return self.document["started"] + time.monotonic() - self._began

    def result(self, test: Test, gpu: Gpu) -> types.TestResult:
        return next(result for result in self._results_of(gpu) if result["test"] == test.name)

    def ending(self, test: Test) -> EndedTest:
        tests = self.document["tests"]
        results = [result for result in self.document["results"] if result["test"] == test.name]
        findings = [found for result in results for found in result["findings"] if found["status"] != "warn"]
        findings.sort(key=lambda found: WORST_FIRST.index(found["status"]))
        error_id = 0
        if findings:
            error_id = findings[0]["error_id"]
        elif any(result["status"] == "not_run" for result in results):
            error_id = KINDS["nothing_to_do"].error_id
        return EndedTest(time.time(), test.name, tests.index(test.name) + 1, len(tests), error_id)

    def has_failed(self, gpu: Gpu) -> bool:
        return any(result["status"] == "fail" for result in self._results_of(gpu))

    def has_found(self, gpu: Gpu, kinds: Container[str]) -> bool:
        return any(found["kind"] in kinds for result in self._results_of(gpu) for found in result["findings"])

    def would_fail(self, gpu: Gpu, findings: Iterable[types.Finding]) -> bool:
        return any(found["status"] == "fail" and not self._is_ignored(gpu.id, found) for found in findings)

    def begin(self, test: Test, gpu: Gpu) -> types.TestResult:
        result = self.result(test, gpu)
        result["status"] = "running"
        return result

    def add(self, result: types.TestResult, findings: Iterable[types.Finding]) -> None:
        for found in findings:
            if self._is_ignored(result["gpu"], found):
                result["info"].append(f"code {found['error_id']} was found, and is ignored on request")
            else:
                result["findings"].append(found)

    def end(self, result: types.TestResult, findings: Iterable[types.Finding]) -> None:
        self.add(result, findings)
        result["status"] = _status(result) or "pass"

    def add_gaps(self, result: types.TestResult, values: Values, entity: Entity | None = None) -> None:
        """What a model does not have is no gap, and what needs root is no fault of the node.

        `entity` is given if the values are not the GPU's own.
        """
        gaps = []
        for field, why in values.items():
            if why is Missing.NO_PERMISSION:
                self._needing_root.add(FIELDS[field].metric)
            elif isinstance(why, Missing) and why is not Missing.NOT_SUPPORTED:
                gaps.append(f"{FIELDS[field].metric} ({why})")
        if gaps:
            more = f" and {len(gaps) - 3} more" if len(gaps) > 3 else ""
            where = f" on {entity.path}" if entity else ""
            self.add(result, [finding("unread", f"these could not be checked{where}: {', '.join(gaps[:3])}{more}")])
        if self._needing_root:
            note = f"these need root, and were not checked: {', '.join(sorted(self._needing_root))}"
            self.document["notes"] = [*self._notes, note]

    def add_absent(self, test: Test, gpu: Gpu) -> None:
        self.document["results"].append(_result(test, gpu))
        self.leave_out(test, gpu, "not_run", f"the GPU is detached ({gpu.reason})")

    def leave_out(self, test: Test, gpu: Gpu, status: Literal["skip", "not_run"], why: str) -> None:
        result = self.result(test, gpu)
        result["status"] = status
        result["info"] = [why]

    def _results_of(self, gpu: Gpu) -> list[types.TestResult]:
        return [result for result in self.document["results"] if result["gpu"] == gpu.id]

    def _is_ignored(self, gpu: int, found: types.Finding) -> bool:
        """What did not run, or did not end, cannot be turned into a pass."""
        codes = [*self._ignored.get("*", ()), *self._ignored.get(str(gpu), ())]
        return found["error_id"] in codes and found["status"] != "not_run" and found["kind"] not in UNFINISHED


def close(document: types.Diagnostic, stop: tuple[types.StopCause, str] | None, ended: float | None) -> None:
    results = document["results"]
    for result in results:
        if result["status"] in ("pending", "running"):
            result["status"] = "fail" if _status(result) == "fail" else "not_run"
            result["info"].append("the diagnostic was stopped before this test's end")
    loads = [result for result in results if result["test"] != "software"]
    if all(result["status"] == "skip" for result in loads):  # A parser would take that for a pass.
        for result in loads:
            result["status"] = "not_run"
    document["verdict"] = _verdict(results, was_stopped=bool(stop))
    document["ended"] = ended
    document["stopped_by"], document["reason"] = stop or (None, None)
    if stop:
        document["state"] = "stopped"
    else:
        document["state"] = "passed" if document["verdict"] == "good" else "failed"


def _verdict(results: Sequence[types.TestResult], was_stopped: bool) -> Literal["good", "faulty", "unknown"]:
    if any(found["status"] == "fail" for result in results for found in result["findings"]):
        return "faulty"
    statuses = {result["status"] for result in results}
    if was_stopped or "not_run" in statuses or statuses == {"skip"}:
        return "unknown"
    return "good"


def _notes(plan: Plan, models: Sequence[str], skipped: Sequence[Gpu]) -> Iterator[str]:
    for gpu in skipped:
        state = "out of the engine's reach" if gpu.reason == "out_of_reach" else f"detached ({gpu.reason})"
        yield f"GPU {gpu.id} is {state}, and is not tested"
    if unused_parameters := plan.unused_parameters:
        yield f"these parameters have no effect: {_listed(unused_parameters)}"
    if unused := [key for model in models for key in plan.models[model].unused]:
        yield f"these keys of the configuration have no effect: {_listed(unused)}"
    if plan.models and not models:
        yield "the configuration has no entry for these GPUs"


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(sorted(set(keys)))[:NOTE_LENGTH]


def _model(plan: Plan, values: Values) -> str | None:
    pci_id = values.get(PCI_ID)
    subsystem_id = values.get(SUBSYSTEM_ID)
    if not isinstance(pci_id, int):
        return None
    return plan.model_of(pci_id, subsystem_id if isinstance(subsystem_id, int) else None)


def _result(test: Test, gpu: Gpu) -> types.TestResult:
    return types.TestResult(
        test=test.name, category=test.category, gpu=gpu.id, status="pending", findings=[], figures={}, info=[]
    )


def _status(result: types.TestResult) -> Literal["fail", "not_run", "warn"] | None:
    statuses = {found["status"] for found in result["findings"]}
    return next((status for status in WORST_FIRST if status in statuses), None)


def _device(gpu: Gpu, values: Values) -> types.TestedGpu:
    pci_id = values.get(PCI_ID)
    serial = values.get(SERIAL)
    return types.TestedGpu(
        id=gpu.id,
        uuid=gpu.uuid,
        name=gpu.identity.name if gpu.identity else None,
        device_id=f"{pci_id >> 16:04x}" if isinstance(pci_id, int) else None,
        serial=serial if isinstance(serial, str) and not isinstance(serial, Missing) else None,
    )

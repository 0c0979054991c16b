"""The report of one run, in the form that is served and stored."""

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal

from dcgmi_py import __version__, types
from hostengine.core.fields import named
from hostengine.core.inventory import Gpu
from hostengine.engine import Engine
from hostengine.modules.diagnostics.plan import Plan
from hostengine.modules.diagnostics.software import Values
from hostengine.worker import Test

PCI_ID, SERIAL = IDENTITY = (named("PCI_COMBINED_ID"), named("SERIAL"))
UNFINISHED = ("hang", "sick", "cuda_error", "memory_mismatch", "copy_mismatch", "wrong_product")
WEIGHTS: tuple[Literal["fail", "not_run", "warn"], ...] = ("fail", "not_run", "warn")


class Report:
    def __init__(self, engine: Engine, number: int, plan: Plan, gpus: dict[Gpu, Values], skipped: Sequence[Gpu]):
        self._ignored = plan.request.ignored_errors
        devices = [_device(gpu, values) for gpu, values in gpus.items()]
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
            devices=devices,
            notes=list(_notes(plan, devices, skipped)),
            results=[
                types.TestResult(
                    test=test.name,
                    category=test.category,
                    gpu=gpu.id,
                    status="pending",
                    findings=[],
                    figures={},
                    info=[],
                )
                for test in plan.tests
                for gpu in gpus
            ],
        )

    def device(self, gpu: Gpu) -> types.TestedGpu:
        return next(device for device in self.document["devices"] if device["id"] == gpu.id)

    def result(self, test: Test, gpu: Gpu) -> types.TestResult:
        return next(r for r in self.document["results"] if (r["test"], r["gpu"]) == (test.name, gpu.id))

    def has_failed(self, gpu: Gpu) -> bool:
        return any(r["gpu"] == gpu.id and r["status"] == "fail" for r in self.document["results"])

    def has_found(self, gpu: Gpu, kinds: Container[str]) -> bool:
        return any(f["kind"] in kinds for r in self.document["results"] if r["gpu"] == gpu.id for f in r["findings"])

    def counted(self, gpu: Gpu, findings: Iterable[types.Finding]) -> list[types.Finding]:
        return [found for found in findings if not self._is_ignored(gpu.id, found)]

    def begin(self, test: Test, gpu: Gpu) -> types.TestResult:
        (result := self.result(test, gpu))["status"] = "running"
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

    def leave_out(self, test: Test, gpu: Gpu, status: Literal["skip", "not_run"], why: str) -> None:
        result = self.result(test, gpu)
        result["status"], result["info"] = status, [why]

    def _is_ignored(self, gpu: int, found: types.Finding) -> bool:
        """What did not run, or did not end, cannot be turned into a pass."""
        codes = [*self._ignored.get("*", ()), *self._ignored.get(str(gpu), ())]
        return found["error_id"] in codes and found["status"] != "not_run" and found["kind"] not in UNFINISHED


def close(document: types.Diagnostic, stop: tuple[types.StopCause, str] | None, ended: float | None) -> None:
    results = document["results"]
    for result in (result for result in results if result["status"] in ("pending", "running")):
        result["status"] = "fail" if _status(result) == "fail" else "not_run"
        result["info"].append("the diagnostic was stopped before this test's end")
    statuses = {result["status"] for result in results}
    is_faulty = any(found["status"] != "not_run" for result in results for found in result["findings"])
    asked = {result["status"] for result in results if result["test"] != "software"} or statuses
    is_whole = not stop and "not_run" not in statuses and asked != {"skip"}
    document["verdict"] = "faulty" if is_faulty else "good" if is_whole else "unknown"
    document["state"] = "stopped" if stop else "passed" if document["verdict"] == "good" else "failed"
    document["stopped_by"], document["reason"] = stop or (None, None)
    document["ended"] = ended


def _notes(plan: Plan, devices: Sequence[types.TestedGpu], skipped: Sequence[Gpu]) -> Iterator[str]:
    for gpu in skipped:
        yield f"GPU {gpu.id} is detached ({gpu.reason}), and is not tested"
    configured = plan.unused.keys() & {device["device_id"] for device in devices}
    if unused := {key for model in configured for key in plan.unused[model]}:
        yield f"these keys of the configuration have no effect: {', '.join(sorted(unused))[:500]}"
    if plan.unused and not configured:
        yield "the configuration has no entry for these GPUs"


def _status(result: types.TestResult) -> Literal["fail", "not_run", "warn"] | None:
    return next((weight for weight in WEIGHTS if any(f["status"] == weight for f in result["findings"])), None)


def _device(gpu: Gpu, values: Values) -> types.TestedGpu:
    pci_id, serial = values.get(PCI_ID), values.get(SERIAL)
    return types.TestedGpu(
        id=gpu.id,
        uuid=gpu.uuid,
        name=gpu.identity.name if gpu.identity else None,
        device_id=f"{pci_id >> 16:04x}" if isinstance(pci_id, int) else None,
        serial=serial if type(serial) is str else None,
    )

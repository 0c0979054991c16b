"""Versions 7 to 10 of the response: a place for each check of level 1, and one for each GPU and test."""

from collections.abc import Sequence

from dcgmi_py import types
from dcgmi_py.diagnostics import names
from dcgmi_py.diagnostics.documents import INTERNAL_ERROR
from dcgmi_py.diagnostics.results import sentence
from hostengine.dcgm.diagnostics.results import Result, failures_of, left_out, lines_of, worst_of
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import cut, write_text
from hostengine.dcgm.status import Failure, Status

CHECK_COUNT = 11
PLACE_OF_CHECK = {
    "Denylist": 0,
    "NVML Library": 1,
    "Permissions and OS Blocks": 4,
    "Persistence Mode": 5,
    "Page Retirement/Row Remap": 7,
    "Inforom": 9,
    "Fabric Manager": 10,
}
ENVIRONMENT = 6  # This place has all of level 1, most of which has none of its own.
PLACE_OF_TEST = {
    "memory": 0,
    "diagnostic": 1,
    "pcie": 2,
    "sm_stress": 3,
    "targeted_stress": 4,
    "targeted_power": 5,
    "memory_bandwidth": 6,
    "memtest": 7,
    "pulse_test": 8,
}
OTHER_TESTS = 0  # DCGM puts context_create here.


def write_report(response: Struct, report: types.Diagnostic) -> None:
    software = [result for result in report["results"] if result["test"] == "software"]
    response.levelOneTestCount = CHECK_COUNT
    for check, place in PLACE_OF_CHECK.items():
        _write_place(response.levelOneResults[place], names.part_of(check, software), report)
    _write_place(response.levelOneResults[ENVIRONMENT], software, report)

    loads: dict[tuple[int, int], list[types.TestResult]] = {}
    for result in report["results"]:
        if result["gpu"] >= len(response.perGpuResponses):
            raise Failure(Status.INSUFFICIENT_SIZE)
        if result["test"] != "software":
            loads.setdefault((result["gpu"], PLACE_OF_TEST.get(result["test"], OTHER_TESTS)), []).append(result)
    for (gpu, place), results in loads.items():
        _write_place(response.perGpuResponses[gpu].results[place], results, report)
    _write_devices(response, report["devices"])


def write_system_error(response: Struct, text: str) -> None:
    write_text(response.systemError, "msg", text)
    response.systemError.code = INTERNAL_ERROR["error_id"]


def mark_unused(response: Struct) -> None:
    """This comes first, since zeros would read as passes."""
    for check in response.levelOneResults:
        check.status = Result.NOT_RUN
    for gpu in response.perGpuResponses:
        gpu.gpuId = len(response.perGpuResponses)
        for test in gpu.results:
            test.status = Result.NOT_RUN


def _write_devices(response: Struct, devices: Sequence[types.TestedGpu]) -> None:
    response.gpuCount = len(devices)
    for position, device in enumerate(devices):
        response.perGpuResponses[device["id"]].gpuId = device["id"]
        if hasattr(response, "devIds"):
            slot = response.devIds[position]
            slot.value = cut(device["device_id"] or "", len(slot))
        if hasattr(response, "devSerials"):
            slot = response.devSerials[device["id"]]
            slot.value = cut(device["serial"] or "", len(slot))


def _write_place(place: Struct, results: Sequence[types.TestResult], report: types.Diagnostic) -> None:
    """Here "not run" means "not asked for", which readers pass over. So a test that could not run reads as failed."""
    worst = worst_of(results)
    place.status = Result.FAIL if worst is Result.NOT_RUN else worst
    failures = [(result["gpu"], finding) for result in results for finding in failures_of(result)]
    slots = list(place.error) if hasattr(place.error, "__len__") else [place.error]
    for slot, (gpu, finding) in zip(slots, failures, strict=False):
        write_text(slot, "msg", f"GPU {gpu}: {sentence(finding)}")
        slot.code = finding["error_id"]
        if hasattr(slot, "gpuId"):
            slot.gpuId = gpu
            slot.category = finding["error_category"]
            slot.severity = finding["error_severity"]
    lines = [left_out(len(failures) - len(slots), report)] if len(failures) > len(slots) else []
    lines += dict.fromkeys(line for result in results for line in lines_of(result))
    write_text(place, "info", ", ".join(lines))

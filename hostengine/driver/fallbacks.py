"""The single calls that give the same values as batched fields. Some drivers and GPUs answer only these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver import nvlink
from hostengine.driver.batch import UNTOUCHED, read_together
from hostengine.driver.device import attempt

_ECC_MODES = (pynvml.NVML_FI_DEV_ECC_CURRENT, pynvml.NVML_FI_DEV_ECC_PENDING)
_NEEDING_ECC = {
    *range(pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL, pynvml.NVML_FI_DEV_RETIRED_PENDING + 1),
    *range(pynvml.NVML_FI_DEV_REMAPPED_COR, pynvml.NVML_FI_DEV_REMAPPED_FAILURE + 1),
}
_CORRECTED = pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
_UNCORRECTED = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
_POLICIES = (
    "POWER", "THERMAL", "SYNC_BOOST", "BOARD_LIMIT", "LOW_UTILIZATION", "RELIABILITY", "TOTAL_APP_CLOCKS",
    "TOTAL_BASE_CLOCKS",
)  # fmt: skip


def read_fallback(handle: Any, field: int, reason: Missing) -> Value:
    """The value of a field that its batch did not give, or else the most specific reason."""
    if reason is UNTOUCHED:
        if field in _NEEDING_ECC and _lacks_ecc(handle):
            return Missing.NOT_SUPPORTED
        reason = Missing.NOT_SUPPORTED if field in _ECC_MODES else Missing.FAILED
    if field not in _CALLS:
        return reason
    answer: Value = attempt(_CALLS[field], handle)
    return reason if isinstance(answer, Missing) and reason is not Missing.NOT_SUPPORTED else answer


def _lacks_ecc(handle: Any) -> bool:
    field = pynvml.NVML_FI_DEV_ECC_CURRENT
    found = attempt(read_together, handle, [(field, 0)])
    mode = found if isinstance(found, Missing) else found[0]
    if isinstance(mode, Missing):
        mode = read_fallback(handle, field, mode)
    return mode in (0, Missing.NOT_SUPPORTED)


def _ecc_errors(kind: int, span: int, handle: Any) -> Value:
    return int(pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, span))


def _retired_pages(cause: int, handle: Any) -> Value:
    return len(pynvml.nvmlDeviceGetRetiredPages(handle, cause))


def _violation(policy: int, handle: Any) -> Value:
    return int(pynvml.nvmlDeviceGetViolationStatus(handle, policy).violationTime)


def _link_errors(kind: int, handle: Any) -> Value:
    numbers = nvlink.numbers(handle)
    if isinstance(numbers, Missing):
        return numbers
    return nvlink.total(handle, [attempt(pynvml.nvmlDeviceGetNvLinkErrorCounter, handle, n, kind) for n in numbers])


_BY_NAME: dict[str, Callable[[Any], Value]] = {
    "ECC_CURRENT": lambda handle: pynvml.nvmlDeviceGetEccMode(handle)[0],
    "ECC_PENDING": lambda handle: pynvml.nvmlDeviceGetEccMode(handle)[1],
    "ECC_SBE_VOL_TOTAL": partial(_ecc_errors, _CORRECTED, pynvml.NVML_VOLATILE_ECC),
    "ECC_DBE_VOL_TOTAL": partial(_ecc_errors, _UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
    "ECC_SBE_AGG_TOTAL": partial(_ecc_errors, _CORRECTED, pynvml.NVML_AGGREGATE_ECC),
    "ECC_DBE_AGG_TOTAL": partial(_ecc_errors, _UNCORRECTED, pynvml.NVML_AGGREGATE_ECC),
    "RETIRED_SBE": partial(_retired_pages, pynvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS),
    "RETIRED_DBE": partial(_retired_pages, pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR),
    "RETIRED_PENDING": pynvml.nvmlDeviceGetRetiredPagesPendingStatus,
    "REMAPPED_COR": lambda handle: pynvml.nvmlDeviceGetRemappedRows(handle)[0],
    "REMAPPED_UNC": lambda handle: pynvml.nvmlDeviceGetRemappedRows(handle)[1],
    "REMAPPED_PENDING": lambda handle: pynvml.nvmlDeviceGetRemappedRows(handle)[2],
    "REMAPPED_FAILURE": lambda handle: pynvml.nvmlDeviceGetRemappedRows(handle)[3],
    "TOTAL_ENERGY_CONSUMPTION": pynvml.nvmlDeviceGetTotalEnergyConsumption,
    **{f"PERF_POLICY_{name}": partial(_violation, getattr(pynvml, f"NVML_PERF_POLICY_{name}")) for name in _POLICIES},
    **{
        f"NVLINK_{name}_ERROR_COUNT_TOTAL": partial(_link_errors, getattr(pynvml, f"NVML_NVLINK_ERROR_DL_{name}"))
        for name in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
    },
}
_CALLS = {getattr(pynvml, f"NVML_FI_DEV_{name}"): call for name, call in _BY_NAME.items()}

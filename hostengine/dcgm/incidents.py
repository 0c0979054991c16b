"""Our verdicts, as DCGM's incidents. A client takes an incident's severity and category from its code."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple

from dcgmi_py import types
from hostengine.dcgm.entities import EntityGroup, Pair
from hostengine.rules import RULES


class System(IntFlag):
    PCIE = 0x1
    NVLINK = 0x2
    MEM = 0x10
    INFOROM = 0x40
    THERMAL = 0x80
    POWER = 0x100
    DRIVER = 0x200
    NVSWITCH_NONFATAL = 0x400
    NVSWITCH_FATAL = 0x800
    CONNECTX = 0x1000
    IMEX = 0x2000


class Result(IntEnum):
    PASS = 0
    WARN = 10
    FAIL = 20


class ErrorCode(IntEnum):
    """Those after `DCGM_FR_` that health gives."""

    PCI_REPLAY_RATE = 3
    VOLATILE_DBE_DETECTED = 4
    VOLATILE_SBE_DETECTED = 5
    PENDING_PAGE_RETIREMENTS = 6
    RETIRED_PAGES_LIMIT = 7
    CORRUPT_INFOROM = 9
    CLOCKS_EVENT_THERMAL = 10
    CLOCKS_EVENT_POWER = 12
    NVLINK_ERROR_THRESHOLD = 13
    NVLINK_DOWN = 14
    NVSWITCH_FATAL_ERROR = 15
    NVSWITCH_NON_FATAL_ERROR = 16
    NVSWITCH_DOWN = 17
    DEVICE_COUNT_MISMATCH = 20
    NVML_LIB_BAD = 24
    FIELD_QUERY = 27
    FIELD_VIOLATION = 33
    FIELD_THRESHOLD = 34
    TEMP_VIOLATION = 42
    PCIE_GENERATION = 45
    PCIE_WIDTH = 46
    FAULTY_MEMORY = 52
    CANNOT_SET_WATCHES = 53
    NVLINK_CRC_ERROR_THRESHOLD = 70
    NVLINK_ERROR_CRITICAL = 71
    ROW_REMAP_FAILURE = 80
    UNCONTAINED_ERROR = 81
    XID_ERROR = 101
    SBE_THRESHOLD_VIOLATION = 105
    CUDA_FM_NOT_INITIALIZED = 108
    SRAM_THRESHOLD = 118
    NVLINK_EFFECTIVE_BER_THRESHOLD = 119
    FALLEN_OFF_BUS = 120
    IMEX_UNHEALTHY = 122
    FABRIC_PROBE_STATE = 123
    GPU_RECOVERY_RESET = 125
    GPU_RECOVERY_REBOOT = 126
    GPU_RECOVERY_DRAIN_P2P = 127
    CONTAINED_ERROR = 131
    UNCORRECTABLE_ROW_REMAP_LIMIT = 132


class Entry(NamedTuple):
    entity: Pair
    system: System
    result: Result
    code: ErrorCode
    message: str
    is_drill: bool = False


THE_NODE = Pair(EntityGroup.NONE, 0)
SYSTEMS = {
    "pcie": System.PCIE,
    "nvlink": System.NVLINK,
    "memory": System.MEM,
    "inforom": System.INFOROM,
    "thermal": System.THERMAL,
    "power": System.POWER,
    "driver": System.DRIVER,
    "network": System.CONNECTX,
}

_FIRST_CODE_OF_4 = 112
RESULTS = {"healthy": Result.PASS, "warning": Result.WARN, "failure": Result.FAIL}
_PLAIN_CODES = {Result.WARN: ErrorCode.FIELD_THRESHOLD, Result.FAIL: ErrorCode.FIELD_VIOLATION}
# For what has no rule, or a rule that names no code.
_CODES = {
    "slot_empty": ErrorCode.DEVICE_COUNT_MISMATCH,
    "too_few_gpus": ErrorCode.DEVICE_COUNT_MISMATCH,
    "card_unbound": ErrorCode.DEVICE_COUNT_MISMATCH,
    "driver_unusable": ErrorCode.NVML_LIB_BAD,
    "library_mismatch": ErrorCode.NVML_LIB_BAD,
    "off_the_bus": ErrorCode.FALLEN_OFF_BUS,
    "pcie_narrowed": ErrorCode.PCIE_WIDTH,
    "pcie_link_narrowed": ErrorCode.PCIE_WIDTH,
    "pcie_slowed": ErrorCode.PCIE_GENERATION,
    "pcie_link_slowed": ErrorCode.PCIE_GENERATION,
    "corrected_ecc": ErrorCode.VOLATILE_SBE_DETECTED,
    "fabric_manager_down": ErrorCode.CUDA_FM_NOT_INITIALIZED,
    "fabric_manager_version": ErrorCode.CUDA_FM_NOT_INITIALIZED,
    "xid_63": ErrorCode.PENDING_PAGE_RETIREMENTS,
    "xid_64": ErrorCode.ROW_REMAP_FAILURE,
    "xid_79": ErrorCode.FALLEN_OFF_BUS,
    "xid_93": ErrorCode.CORRUPT_INFOROM,
    "xid_94": ErrorCode.CONTAINED_ERROR,
    "xid_95": ErrorCode.UNCONTAINED_ERROR,
}
_CODES_BY_RESULT = {
    ("corrected_ecc", Result.FAIL): ErrorCode.SBE_THRESHOLD_VIOLATION,
    ("nvlink_crc", Result.FAIL): ErrorCode.NVLINK_CRC_ERROR_THRESHOLD,
    ("sxid", Result.WARN): ErrorCode.NVSWITCH_NON_FATAL_ERROR,
    ("recovery_action", Result.WARN): ErrorCode.GPU_RECOVERY_DRAIN_P2P,
}
# `dcgmi` wraps a message at 54 bytes, and never ends if it finds no space to wrap at.
_LONG_WORD = re.compile(r"[^ ]{50}(?=[^ ])")


def entries_of(health: types.Health, pairs: Mapping[str, Pair]) -> list[Entry]:
    """DCGM has no list of what was not checked, and its clients may read the incidents alone."""
    entries = [_of_incident(incident, pairs) for incident in health["incidents"]]
    entries += dict.fromkeys(_of_unchecked(health["unchecked"], pairs))
    if health["overall"] != "healthy" and not entries:
        entries.append(not_checked("its devices have not been read yet"))
    return entries


def not_checked(why: str, entity: Pair = THE_NODE, code: ErrorCode = ErrorCode.FIELD_QUERY) -> Entry:
    return Entry(entity, System.DRIVER, Result.WARN, code, f"Health was not checked: {why}")


def for_release_3(entry: Entry) -> Entry:
    """Clients look codes and systems up in their own tables, and may end at one that these lack."""
    if entry.code >= _FIRST_CODE_OF_4:
        entry = entry._replace(code=_PLAIN_CODES[entry.result])
    if entry.entity.group is EntityGroup.CONNECTX:
        entry = entry._replace(entity=THE_NODE)
    return entry._replace(system=System.DRIVER) if entry.system is System.CONNECTX else entry


def fitted(entries: Sequence[Entry], room: int) -> list[Entry]:
    """The worst of them. `dcgmi` needs each entity's together, and a client that keeps the last gets the worst."""
    kept = sorted(entries, key=lambda entry: (-entry.result, entry.is_drill))
    if len(kept) > room:
        left_out = kept[room - 1 :]
        result = left_out[0].result
        message = f"{len(left_out)} more incidents do not fit, and none is worse: see `dcgmi_py health --incidents`"
        kept[room - 1 :] = [Entry(THE_NODE, System.DRIVER, result, _PLAIN_CODES[result], message)]
    worst = {entry.entity: entry.result for entry in reversed(kept)}
    return sorted(kept, key=lambda entry: (worst[entry.entity], entry.entity, entry.system, entry.result))


def displayable(message: str) -> str:
    return _LONG_WORD.sub(r"\g<0> ", " ".join(message.encode("ascii", "replace").decode().split()))


def _of_incident(incident: types.Incident, pairs: Mapping[str, Pair]) -> Entry:
    name = incident["entity"]
    entity = pairs.get(name or "", THE_NODE)
    result = RESULTS[incident["severity"]]
    system = SYSTEMS.get(incident["system"], System.DRIVER)
    if entity.group is EntityGroup.SWITCH:
        system = System.NVSWITCH_FATAL if result is Result.FAIL else System.NVSWITCH_NONFATAL
    message = f"{incident['message']}. {incident['action']}"
    if name and entity.group is not EntityGroup.GPU:
        message = f"{name}: {message}"
    if incident["injected"]:
        message = f"[drill] {message}"
    return Entry(entity, system, result, _code_of(incident, result), message, incident["injected"])


def _code_of(incident: types.Incident, result: Result) -> ErrorCode:
    name = incident["rule"].partition(":")[0]
    if code := _CODES_BY_RESULT.get((name, result)) or _CODES.get(name):
        return code
    if name == "recovery_action":
        return ErrorCode.GPU_RECOVERY_REBOOT if incident["remedy"] == "reboot" else ErrorCode.GPU_RECOVERY_RESET
    if name.startswith("xid_"):
        return ErrorCode.XID_ERROR
    if name == f"no_{incident['system']}_data":
        return ErrorCode.FIELD_QUERY
    declared = RULES[name].code if name in RULES else ""
    return ErrorCode.__members__.get(declared, _PLAIN_CODES[result])


def _of_unchecked(unchecked: Sequence[types.Unchecked], pairs: Mapping[str, Pair]) -> Iterator[Entry]:
    """Only whole systems. A single rule either does not apply, or its gap is an incident already."""
    for each in unchecked:
        if each["rule"] is None:
            name = each.get("entity") if each["gpu"] is None else f"gpu:{each['gpu']}"
            why = each["reason"].replace("_", " ")
            yield not_checked(f"{name}, {why}" if name else why, pairs.get(name or "", THE_NODE))

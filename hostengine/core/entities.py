"""The ways to name a GPU."""

import re
from collections.abc import Iterable

from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.host import parse_bus_id
from hostengine.core.inventory import Gpu, Inventory

_NUMBERS = re.compile(r"(?:(g[a-z]*|index|minor):)?(?:([0-9]{1,9})|0x([0-9a-f]{1,8})|\{([0-9]{1,9})-([0-9]{1,9})\})")
_UUID = re.compile(r"(?:mig-)?(?:gpu-)?([0-9a-f]{8}-[0-9a-f-]{27})")
_FORMS = "an id (0, gpu:0, {0-3}), a UUID, a PCI bus id, index:N, minor:N or *"


def find_gpus(inventory: Inventory, names: Iterable[int | str]) -> list[Gpu]:
    """The GPUs that these names stand for, in order, each once."""
    return list(dict.fromkeys(gpu for name in names for gpu in _expand(inventory, str(name))))


def find_gpu(inventory: Inventory, name: str) -> Gpu:
    found = _expand(inventory, name)
    if len(found) != 1:
        raise Refusal(Code.INVALID, f"{quoted(name)} names {len(found)} GPUs, where one is needed")
    return found[0]


def require_attached(gpus: Iterable[Gpu]) -> None:
    for gpu in gpus:
        if not gpu.is_attached:
            raise Refusal(Code.DETACHED, f"GPU {gpu.id} is detached ({gpu.reason})")


def parse_uuid(name: int | str) -> str | None:
    match = _UUID.fullmatch(str(name).strip().lower())
    return match and f"GPU-{match[1]}"


def _expand(inventory: Inventory, name: str) -> list[Gpu]:
    text = name.strip().lower()
    if text == "*":
        return inventory.attached
    if match := _NUMBERS.fullmatch(text):
        scheme, decimal, hexadecimal, first, last = match.groups()
        low = int(hexadecimal, 16) if hexadecimal else int(decimal or first)
        high = int(last) if last else low
        if high < low:
            raise Refusal(Code.INVALID, f"the range {quoted(name)} runs backwards")
        return [_by_number(inventory, scheme, number) for number in range(low, high + 1)]

    if uuid := parse_uuid(text):
        gpu = inventory.with_uuid(uuid)
    elif bus_id := parse_bus_id(text):
        gpu = inventory.in_slot(bus_id)
    else:
        raise Refusal(Code.INVALID, f"{quoted(name)} does not name a GPU: give {_FORMS}")
    if not gpu:
        raise _unknown(quoted(name))
    return [gpu]


def _by_number(inventory: Inventory, scheme: str | None, number: int) -> Gpu:
    if scheme not in ("index", "minor"):
        if number not in inventory.gpus:
            raise _unknown(str(number))
        return inventory.gpus[number]
    for gpu in inventory.attached:
        if gpu.identity and number == (gpu.identity.nvml_index if scheme == "index" else gpu.identity.minor):
            return gpu
    raise _unknown(f"{scheme}:{number}")


def _unknown(name: str) -> Refusal:
    return Refusal(Code.UNKNOWN_GPU, f"there is no GPU {name}: `dcgmi_py discovery -l -a` lists them")

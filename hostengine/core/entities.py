"""The ways to name a GPU or a MIG instance."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.host import parse_bus_id
from hostengine.core.instances import COMPUTE_INSTANCE, GPU_INSTANCE, Entity, Instance, Instances, gpu_of
from hostengine.core.inventory import Gpu, Inventory

E = TypeVar("E")

_KINDS = {"i": GPU_INSTANCE, GPU_INSTANCE: GPU_INSTANCE, "c": COMPUTE_INSTANCE, COMPUTE_INSTANCE: COMPUTE_INSTANCE}
_NUMBERS = re.compile(
    rf"(?:(g[a-z]*|index|minor|{'|'.join(_KINDS)}):)?"
    r"(?:([0-9]{1,9})|0x([0-9a-f]{1,8})|\{([0-9]{1,9})-([0-9]{1,9})\})"
)
_PATH = re.compile(r"([^/]+)/((?:[0-9]+|\*)(?:/(?:[0-9]+|\*))?)")  # GPU/GI or GPU/GI/CI, by NVML's ids.
_UUID = re.compile(r"(?:mig-)?(?:gpu-)?([0-9a-f]{8}-[0-9a-f-]{27})")
_FORMS = "an id (0, gpu:0, {0-3}), a UUID, a PCI bus id, index:N, minor:N or *"


def find_entities(inventory: Inventory, instances: Instances, names: Iterable[int | str]) -> list[Entity]:
    """The GPUs and instances that these names stand for, in order, each once."""
    found: list[Entity] = []
    for name in map(str, names):
        named = _expand_instances(inventory, instances, name)
        found += _expand(inventory, name) if named is None else named
    return list(dict.fromkeys(found))


def find_entity(inventory: Inventory, instances: Instances, name: str) -> Entity:
    named = _expand_instances(inventory, instances, name)
    return find_gpu(inventory, name) if named is None else _only(named, name)


def find_gpu(inventory: Inventory, name: str) -> Gpu:
    return _only(_expand(inventory, name), name)


def require_attached(entities: Iterable[Entity]) -> None:
    for gpu in map(gpu_of, entities):
        if not gpu.is_attached:
            raise Refusal(Code.DETACHED, f"GPU {gpu.id} is detached ({gpu.reason})")


def parse_uuid(name: int | str) -> str | None:
    match = _UUID.fullmatch(str(name).strip().lower())
    return match and f"GPU-{match[1]}"


def _only(found: Sequence[E], name: str) -> E:
    if len(found) != 1:
        raise Refusal(Code.INVALID, f"{quoted(name)} names {len(found)} GPUs, where one is needed")
    return found[0]


def _numbers(name: str) -> tuple[str | None, range]:
    """The prefix and the numbers in a name. The range is empty if it has another form."""
    if not (match := _NUMBERS.fullmatch(name.strip().lower())):
        return None, range(0)
    scheme, decimal, hexadecimal, first, last = match.groups()
    low = int(hexadecimal, 16) if hexadecimal else int(decimal or first)
    if last and int(last) < low:
        raise Refusal(Code.INVALID, f"the range {quoted(name)} runs backwards")
    return scheme, range(low, int(last or low) + 1)


def _expand_instances(inventory: Inventory, instances: Instances, name: str) -> list[Instance] | None:
    """None if the name is not that of an instance."""
    scheme, numbers = _numbers(name)
    if scheme in _KINDS:
        by_id = {instance.id: instance for instance in instances if instance.kind == _KINDS[scheme]}
        if (absent := next((number for number in numbers if number not in by_id), None)) is not None:
            raise _unknown_instance(f"{_KINDS[scheme]}:{absent}")
        return [by_id[number] for number in numbers]
    if not (match := _PATH.fullmatch(name.strip())):
        return [found for found in instances if found.uuid and parse_uuid(found.uuid) == parse_uuid(name)] or None
    gpus, ids = _expand(inventory, match[1]), match[2].split("/")
    require_attached(gpus)
    named = [
        found
        for gpu in gpus
        for found in instances.of.get(gpu, ())
        if len(ids) == len(found.nvml_ids) and all(i in ("*", str(n)) for i, n in zip(ids, found.nvml_ids, strict=True))
    ]
    if not named and match[1] != "*":
        raise _unknown_instance(quoted(name))
    return named


def _unknown_instance(name: str) -> Refusal:
    return Refusal(Code.UNKNOWN_INSTANCE, f"there is no MIG instance {name}: `dcgmi_py discovery -c` lists them")


def _expand(inventory: Inventory, name: str) -> list[Gpu]:
    text = name.strip().lower()
    if text == "*":
        return inventory.attached
    scheme, numbers = _numbers(name)
    if numbers and scheme not in _KINDS:
        return [_by_number(inventory, scheme, number) for number in numbers]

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

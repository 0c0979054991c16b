"""The DCGM_FI_* series, as dcgm-exporter has them by default."""

from collections.abc import Iterator

from hostengine.core.fields import XID, Field, Missing, find_field
from hostengine.core.instances import Entity
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.export.text import family, labels

_DEFAULTS = {
    "gauge": """
        DEV_SM_CLOCK DEV_MEM_CLOCK DEV_MEMORY_TEMP DEV_GPU_TEMP DEV_POWER_USAGE
        DEV_GPU_UTIL DEV_MEM_COPY_UTIL DEV_ENC_UTIL DEV_DEC_UTIL DEV_FB_FREE DEV_FB_USED DEV_FB_RESERVED
        DEV_XID_ERRORS DEV_ROW_REMAP_FAILURE DEV_VGPU_LICENSE_STATUS
        PROF_GR_ENGINE_ACTIVE PROF_PIPE_TENSOR_ACTIVE PROF_DRAM_ACTIVE PROF_PCIE_TX_BYTES PROF_PCIE_RX_BYTES
    """,
    # The NVLink one is a rate, but dashboards know it with this type.
    "counter": """
        DEV_TOTAL_ENERGY_CONSUMPTION DEV_PCIE_REPLAY_COUNTER DEV_NVLINK_BANDWIDTH_TOTAL
        DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_CORRECTABLE_REMAPPED_ROWS
    """,
}
METRICS = dict(sorted((find_field(f"DCGM_FI_{n}"), kind) for kind, names in _DEFAULTS.items() for n in names.split()))
LABELS = [find_field("DCGM_FI_DRIVER_VERSION")]


def watch(interval_s: float) -> LiveWatch:
    return LiveWatch(tuple(field.id for field in (*METRICS, *LABELS)), interval_s)


def render(node: Node, hostname: str, now: float) -> Iterator[str]:
    gpus = {gpu: _gpu_labels(node, gpu, hostname, now) for gpu in node.inventory.attached if gpu.identity}
    for field, kind in METRICS.items():
        help = f"{field.help} (in {field.unit})." if field.unit else f"{field.help}."
        yield family(field.metric, kind, help, _series(node, field, gpus, now))


def _series(node: Node, field: Field, gpus: dict[Gpu, str], now: float) -> Iterator[tuple[str, float]]:
    """A GPU's MIG instances stand in for it where they have their own values, so that a sum counts nothing twice."""
    for gpu, text in gpus.items():
        parts = [part for part in node.instances.of.get(gpu, ()) if not part.parent] if field.is_per_instance else []
        named: list[tuple[Entity, str]] = [
            (part, f"{text},{labels(GPU_I_PROFILE=part.profile, GPU_I_ID=part.nvml_ids[0])}") for part in parts
        ]
        for entity, names in named or [(gpu, text)]:
            value, is_injected = node.shown(entity, field.id, now)
            if not isinstance(value, str):
                names += f",{labels(err_code=value)}" if field is XID else ""
                yield f'{names},injected="true"' if is_injected else names, value


def _gpu_labels(node: Node, gpu: Gpu, hostname: str, now: float) -> str:
    minor, name = (gpu.identity.minor, gpu.identity.name) if gpu.identity else (None, None)
    facts = {field.metric: node.latest(gpu, field.id, now) for field in LABELS}
    return labels(
        gpu=gpu.id,
        UUID=gpu.uuid,
        pci_bus_id=gpu.binding.bus_id,
        device=None if minor is None else f"nvidia{minor}",
        modelName=name,
        Hostname=hostname,
        **{label: value for label, value in facts.items() if not isinstance(value, Missing)},
    )

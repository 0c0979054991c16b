"""The kinds of card, and the machines made of them."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    device_id: int
    brand: str  # The end of an NVML_BRAND_* name.
    capability: tuple[int, int]
    memory_mib: int
    idle_w: int
    limit_w: int
    sm_mhz: int
    memory_mhz: int
    pcie_generation: int
    features: frozenset[str]


MODELS = {
    "h100": Model(
        "NVIDIA H100 80GB HBM3", 0x2330, "NVIDIA", (9, 0), 81559, 70, 700, 1980, 2619, 5,
        frozenset({"ecc", "gpm", "hbm", "mig", "nvlink", "serial"}),
    ),
    "a6000": Model(
        "NVIDIA RTX A6000", 0x2230, "NVIDIA_RTX", (8, 6), 49140, 20, 300, 2100, 8001, 4,
        frozenset({"ecc", "fan", "serial", "unbridged"}),
    ),
    "rtx4090": Model(
        "NVIDIA GeForce RTX 4090", 0x2684, "GEFORCE", (8, 9), 24564, 20, 450, 3105, 10501, 4,
        frozenset({"fan"}),
    ),
}  # fmt: skip

PRESETS = {"h100": ["h100"] * 8, "workstation": ["a6000", "rtx4090", "rtx4090"]}
DEFAULT_PRESET = "h100"
DEFAULT_DRIVER = "580.95.05"

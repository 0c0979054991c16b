"""What a site chooses."""

from typing import NamedTuple


class KubernetesSettings(NamedTuple):
    drain: str = "taint"  # Or "cordon".
    gpu_nodes: str = "nvidia.com/gpu.present=true"  # A label selector. The GPU Operator sets this label.
    reboot_sentinel: str = "/run/reboot-required"  # kured's default, without the link that /var/run is.

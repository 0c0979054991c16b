"""What dcgm-exporter's flags choose."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Devices:
    kind: str = "f"  # g for whole GPUs, i for GPU instances, f for instances where there are any.
    ids: tuple[range, ...] | None = None

    def has(self, number: int) -> bool:
        return self.ids is None or any(number in ids for ids in self.ids)


@dataclass(frozen=True)
class Kubernetes:
    socket: str
    resources: tuple[str, ...] = ()
    virtual_gpus: bool = False
    pod_labels: bool = False
    pod_uid: bool = False
    label_patterns: tuple[re.Pattern[str], ...] = ()


@dataclass(frozen=True)
class Settings:
    interval_s: float
    counters: Path | None
    devices: Devices
    hostname_labels: tuple[str, ...]
    has_old_labels: bool
    has_dashed_model: bool
    xid_window_s: float
    clock_window_s: float
    web_config: Path | None
    kubernetes: Kubernetes | None
    job_folder: Path | None
    job_numbering: str | None

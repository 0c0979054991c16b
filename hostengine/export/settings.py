"""What dcgm-exporter's flags choose."""

import re
from dataclasses import dataclass
from pathlib import Path

from hostengine.export.counters import Counters


@dataclass(frozen=True)
class Devices:
    """The ids that are chosen. With none at all, a GPU's instances stand in for it."""

    gpus: tuple[range, ...] = ()
    instances: tuple[range, ...] = ()

    @property
    def is_flexible(self) -> bool:
        return not (self.gpus or self.instances)

    def has_gpu(self, number: int) -> bool:
        return any(number in ids for ids in self.gpus)

    def has_instance(self, number: int) -> bool:
        return any(number in ids for ids in self.instances)


@dataclass(frozen=True)
class Kubernetes:
    socket: str
    resources: tuple[str, ...] = ()
    virtual_gpus: bool = False
    pod_labels: bool = False
    pod_uid: bool = False
    label_patterns: tuple[re.Pattern[str], ...] = ()
    dra: bool = False


@dataclass(frozen=True)
class ExportSettings:
    interval_s: float
    counters: Path | None
    inline_counters: Counters | None  # From --config-file.
    config_map: tuple[str, str] | None  # Its namespace and name.
    devices: Devices
    hostname_labels: tuple[str, ...]
    has_old_labels: bool
    has_dashed_model: bool
    xid_window_s: float
    clock_window_s: float
    web_config: Path | None
    uses_systemd_socket: bool
    kubernetes: Kubernetes | None
    job_folder: Path | None
    job_numbering: str | None
    notices: tuple[str, ...]  # For the log: what was given, and does not do what it does in dcgm-exporter.

"""Which jobs hold a GPU or a MIG instance, from a folder with a file for each, and a job on each line."""

import logging
import os
import re
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dcgmi_py.slurm.files import LABEL_BYTES
from dcgmi_py.text import read_text
from hostengine.core.entity import Entity
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.tenant import Allocation, Tenant
from hostengine.export import ExportError, gres
from hostengine.export.arrivals import Arrivals
from hostengine.export.polled import Polled
from hostengine.export.settings import ExportSettings
from hostengine.hotplug.users import printable

log = logging.getLogger(__name__)

POLL_S = 1
STALE_AFTER_S = 10
JOBS_PER_FILE = 64
FILES = 4096
NAME_LENGTH = 256  # Of a job as a tenant, whose name is stored with each event and is printed.

_NAME = re.compile(
    r"(?:(?P<number>[0-9]{1,6})|(?P<uuid>(?:GPU|MIG)-[0-9a-f-]{36}))(?:\.(?P<gi>[0-9]{1,6}))?", re.IGNORECASE
)


class JobFile(NamedTuple):
    name: str
    written: int  # Its mtime, in nanoseconds.
    jobs: tuple[str, ...]
    error: str | None = None


def read_folder(folder: Path) -> list[JobFile]:
    try:
        names = sorted(name for name in os.listdir(folder) if _NAME.fullmatch(name))
    except FileNotFoundError:  # The first prolog may be what makes it.
        return []
    except OSError as error:
        raise ExportError(f"cannot read {folder}: {error.strerror}") from None
    if len(names) > FILES:
        raise ExportError(f"{folder} has over {FILES} files")
    files = (_read_file(folder / name) for name in names)
    return [file for file in files if file]


def _read_file(path: Path) -> JobFile | None:
    try:
        written = path.lstat().st_mtime_ns
        # Root reads what jobs may have written, and a link could make any file's lines public.
        lines = [] if path.is_dir() else read_text(path, ExportError, LABEL_BYTES, follows_link=False).split("\n")
    except OSError:
        return None
    except ExportError as error:
        return JobFile(path.name, 0, (), str(error)) if os.path.lexists(path) else None
    jobs = tuple(dict.fromkeys(line.strip() for line in lines if line.strip()))
    if len(jobs) > JOBS_PER_FILE:
        return JobFile(path.name, 0, (), f"{path} has over {JOBS_PER_FILE} jobs")
    return JobFile(path.name, written, jobs) if jobs else None


class JobLabels:
    def __init__(self, node: Node, settings: ExportSettings, changed: Callable[[], None], host_root: Path) -> None:
        self.sources: list[Polled[Any]] = []
        self.complaints: list[str] = []  # Of the files that label nothing.
        self._node = node
        self._numbering = settings.job_numbering
        self._started = time.time()
        self._gpus: dict[JobFile, Gpu] = {}
        self._arrivals = Arrivals(node, "job")
        self._host_root = host_root
        self._slurm_minors: frozenset[int] | None = None  # Written by the thread that reads the folder.
        if settings.job_folder:
            if not os.path.isdir(settings.job_folder):
                log.warning("%s is not there, so no job is labelled until it is", settings.job_folder)
            self.sources.append(Polled("job_mapping", partial(self._read, settings.job_folder), POLL_S, changed))

    def _read(self, folder: Path) -> list[JobFile]:
        files = read_folder(folder)
        if not self._numbering and any(file.name[0].isdigit() for file in files):
            hostname = os.environ.get("NODE_NAME") or socket.gethostname()
            self._slurm_minors = gres.listed_minors(self._host_root, hostname)
        return files

    def resolve(self) -> None:
        """A number means the GPU that had it when the file was first seen, since a hotplug shifts the others."""
        files: list[JobFile] = [file for source in self.sources for file in source.value or ()]
        matches = {file: self._gpus.get(file) or self._find(file) for file in files if file.jobs}
        self._gpus = {file: gpu for file, gpu in matches.items() if gpu}
        if self._node.supervisor.is_settled and all(source.value is not None for source in self.sources):
            self._note_arrivals()
        advice = "" if self._numbering else ": name it by UUID, or give --hpc-job-mapping-numbering"
        if self._slurm_lacks_a_gpu():
            advice = ", since gres.conf leaves a GPU out, which shifts Slurm's numbers: name it by UUID"
        self.complaints = [
            file.error or f"the job file {file.name} is not surely that of any attached GPU{advice}"
            for file in files
            if file not in self._gpus and self._node.supervisor.is_settled
        ]

    def of(self, entity: Entity) -> list[str]:
        if any(time.monotonic() - source.read_at > STALE_AFTER_S for source in self.sources):
            return []
        return [job for file, gpu in self._gpus.items() if self._file_names(entity, file, gpu) for job in file.jobs]

    def allocations(self, entity: Entity) -> list[Allocation]:
        return [Allocation(Tenant(job=printable(job[:NAME_LENGTH]))) for job in self.of(entity)]

    def arrival(self, gpu: Entity, job: str) -> float:
        return self._arrivals.of((gpu.key, job))

    def _note_arrivals(self) -> None:
        tenants = ((gpu.binding.bus_id, job) for file, gpu in self._gpus.items() for job in file.jobs)
        self._arrivals.note(tenants, time.monotonic())

    def _slurm_lacks_a_gpu(self) -> bool:
        """Slurm's numbers are places in its own list, and most prologs name the files by them."""
        if self._slurm_minors is None:
            return False
        minors = {gpu.identity.minor for gpu in self._node.inventory.attached if gpu.identity} - {None}
        return not minors <= self._slurm_minors or len(self._slurm_minors) < len(self._node.host.bound)

    def _file_names(self, entity: Entity, file: JobFile, gpu: Gpu) -> bool:
        name, _, instance = file.name.upper().partition(".")
        own = self._node.registry.instances.get(entity)
        if not own:
            return self._node.gpu_of(entity) is gpu and not instance and not name.startswith("MIG-")
        parts = (part for part in self._node.instances.of[own.gpu] if part.parent == own)
        is_numbered = bool(instance) and int(instance) == own.nvml_ids[0]
        return own.gpu is gpu and (is_numbered or any(name == (part.uuid or "").upper() for part in parts))

    def _find(self, file: JobFile) -> Gpu | None:
        node = self._node
        name = file.name.upper().partition(".")[0]
        if not name.isdigit():
            by_uuid = {gpu.uuid: gpu for gpu in node.inventory.attached}
            by_uuid |= {instance.uuid: instance.gpu for instance in node.instances}
            return next((gpu for uuid, gpu in by_uuid.items() if uuid and uuid.upper() == name), None)
        if self._slurm_lacks_a_gpu():
            return None
        has_all_cards = all(node.host.cards.get(bus_id) for bus_id in node.definitions.slots)
        if not has_all_cards and file.written / 1e9 < self._started and self._numbering != "minor":
            return None  # An earlier engine gave other ids, and a GPU may have left since it was written.
        if not node.supervisor.is_settled:
            return None
        return next((gpu for gpu in node.inventory.attached if self._has_number(gpu, int(name))), None)

    def _has_number(self, gpu: Gpu, number: int) -> bool:
        if not gpu.identity:
            return False
        numbers = {"id": gpu.id, "index": gpu.identity.nvml_index, "minor": gpu.identity.minor}
        if self._numbering:
            return numbers[self._numbering] == number
        # A prolog may go by DCGM's id or by nvidia-smi's index, so both must agree.
        return numbers["id"] == numbers["index"] == number

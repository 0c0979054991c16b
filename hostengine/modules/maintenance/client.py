"""What the engine can see of the client and its command. All of this can block."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dcgmi_py.kernel_files import read_text
from dcgmi_py.maintenance.processes import Process, find_marked
from hostengine.modules.maintenance.stored import Maintenance, ProcView


class Seen(NamedTuple):
    processes: list[Process] | None  # None if that is unknown.
    has_client: bool = False

    @property
    def is_client_gone(self) -> bool:
        return self.processes is not None and not self.has_client


def locate(host_root: Path, mark: int) -> ProcView | None:
    """The client has started nothing yet, so it is the one process with its mark."""
    for proc in (str(host_root / "proc"), "/proc"):
        with suppress(OSError):
            init_started = _init_started(proc)  # This fails too where other users' processes are hidden.
            found = find_marked(proc, mark)
            if found:
                return ProcView(proc, init_started, found[0].pid)
    return None


def look(maintenance: Maintenance, boot_id: str) -> Seen:
    if maintenance.boot_id != boot_id:
        return Seen([])
    proc = maintenance.proc
    with suppress(OSError):
        if proc and _init_started(proc.path) == proc.init_started:
            found = find_marked(proc.path, maintenance.mark)
            return Seen(found, any(each.pid == proc.client_pid for each in found))
    return Seen(None)


def _init_started(proc: str) -> str:
    return read_text(f"{proc}/1/stat").rpartition(")")[2].split()[19]

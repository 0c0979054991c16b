"""Fabric Manager, on a node that has switches for it to manage."""

from collections.abc import Iterator
from pathlib import Path

from dcgmi_py import fabric
from dcgmi_py.kernel_files import read_text
from hostengine.collectors.fabric.bridges import Bridges
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, Value, declare_field
from hostengine.core.registry import Found
from hostengine.core.view import NodeView
from hostengine.rules import FAILURE, WARNING, WHEN_GONE, Advice, Evidence, Remedy, Violation, rule
from hostengine.rules.causes import declare_cause, declare_needed_by_gpus
from hostengine.rules.nvlink import FABRIC_EFFECTS

SERVICE = "service"
FABRIC_MANAGER = Entity(SERVICE, "fabric-manager")
BARE_METAL = 0

RUNNING = declare_field(8310, "FABRIC_MANAGER_RUNNING", "FMRUN", SERVICE, "Fabric Manager's process runs")
VERSION = declare_field(8311, "FABRIC_MANAGER_VERSION", "FMVER", SERVICE, "The installed version", type="str")
MODE = declare_field(8312, "FABRIC_MANAGER_MODE", "FMMOD", SERVICE, "0 bare metal; 1 shared switches; 2 vGPUs")

VERSION_SCANS = 12  # The installed file is looked at only so often, while the process stays the same.
START = Advice(
    Remedy.RESTART_SERVICE,
    "Read /var/log/fabricmanager.log, and start nvidia-fabricmanager. From Hopper on, if it has run since the boot, "
    "first drain the node and run `dcgmi_py set --reset 0 --whole-node`, which also starts it",
)


class FabricManager:
    def __init__(self, root: Path, node: NodeView, bridges: Bridges) -> None:
        self.mode = BARE_METAL
        self._root = root
        self._node = node
        self._bridges = bridges
        self._pid: str | None = None
        self._version: Value = Missing.NO_SAMPLE
        self._scans_left = 0
        self._driver: str | None = None

    def find(self) -> Iterator[Found]:
        if not self._is_needed():
            self.mode = BARE_METAL
            self._pid = None
            return
        pid = fabric.find_process(self._root, fabric.FABRIC_MANAGER, self._pid)
        self._scans_left -= 1
        driver = self._loaded_driver()  # The two are upgraded together.
        if not pid or pid != self._pid or driver != self._driver or self._scans_left <= 0:
            self._driver = driver
            self._scans_left = VERSION_SCANS
            self.mode = fabric.fabric_mode(self._root, pid)  # First, as the GPUs' rules depend on it.
            self._version = self._read_version()
        self._pid = pid
        yield Found(FABRIC_MANAGER)

    def read(self, entity: Entity, field: int) -> Value:
        if field == VERSION:
            return self._version
        if field == MODE:
            return self.mode
        if self._bridges.doubt and not self._bridges.need_manager:
            return self._bridges.doubt
        if self._pid:
            return 1
        return 0 if fabric.sees_all_processes(self._root) else Missing.NO_PERMISSION

    def _is_needed(self) -> bool:
        """Not for switches that a virtual machine has, nor on a GB200, whose switches are in other trays."""
        host = self._node.host
        if host.switches:
            return fabric.SWITCH_DRIVER in host.switches.values()
        return bool(host.bound and (self._bridges.need_manager or self._bridges.doubt))

    def _loaded_driver(self) -> str | None:
        """Not the node's view of it, which the scan at an attach may come before."""
        try:
            return read_text(f"{self._root}/sys/module/nvidia/version")
        except OSError:
            return None

    def _read_version(self) -> Value:
        try:
            return fabric.fabric_manager_version(self._root) or Missing.NOT_SUPPORTED
        except PermissionError:
            return Missing.NO_PERMISSION
        except OSError:  # The host's program may not start in the engine's container, which is no fault of the node.
            return Missing.NOT_SUPPORTED


@rule("nvlink", [RUNNING], WHEN_GONE, kind=SERVICE, fails_diagnostic=True, limits={"seconds": 5})
def fabric_manager_down(e: Evidence) -> Violation | None:
    """A failure if Fabric Manager does not run, outside a requested detach or the engine's own reset.

    A warning for the first 5 s, for 90 s after the driver is loaded or attached on request, and for 5 minutes after a
    boot.
    """
    is_down = not e[RUNNING] and not _is_in_maintenance(e)
    is_failure = e.is_overdue("fabric_manager_down", is_down, e.limits["seconds"])
    if not is_down:
        return None
    return Violation(FAILURE if is_failure else WARNING, "Fabric Manager does not run", START)


@rule("nvlink", [VERSION, RUNNING], WHEN_GONE, kind=SERVICE)
def fabric_manager_version(e: Evidence) -> Violation | None:
    """A failure if the installed Fabric Manager is not the loaded driver's version, and does not run.

    A warning while an earlier one may still run, since the installed one will not start. Likewise for 90 s after the
    driver is loaded or attached on request.
    """
    installed = e.text(VERSION)
    driver = e.node.host.module_version
    if not driver or installed == driver or _is_in_maintenance(e):
        return None
    e.note("driver_version", driver)
    advice = Advice(Remedy.SERVICE, "Install Fabric Manager and the driver at the same version, and reboot the node")
    severity = FAILURE if e.get(RUNNING) == 0 and not e.node.is_driver_new(e.now) else WARNING
    return Violation(severity, f"Fabric Manager is version {installed}, and the loaded driver {driver}", advice)


def _is_in_maintenance(e: Evidence) -> bool:
    """It holds the GPUs open, so it has to be stopped for work on the driver."""
    return e.node.is_detach_requested or e.node.is_in_reset or e.node.host.module_state != "live"


declare_needed_by_gpus(SERVICE)
declare_cause(SERVICE, "fabric_manager_down", FABRIC_EFFECTS)
declare_cause(SERVICE, "fabric_manager_version", ["fabric_manager_down"])

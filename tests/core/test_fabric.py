"""The fabric's collector on a simulated tree, and its rules on the bench."""

import shutil
from types import SimpleNamespace

import pytest

from dcgmi_py import fabric
from dcgmi_py.doctor import fabric as doctor
from dcgmi_py.doctor.host import HostFiles
from hostengine.collectors import deadline
from hostengine.collectors.fabric import FabricCollector, imex, manager, switches
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing
from hostengine.core.kernel_lines import LogAccess
from hostengine.hotplug.sysfs import Sysfs
from hostengine.rules import nvlink
from hostengine.rules.causes import explains
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.ports import CLASS, add_adapters
from hostengine.sim.tree import DEVICES, GPU_CLASS, SWITCH_CLASS, Tree
from tests.core.health_bench import HealthBench
from tests.core.test_links import ALL, switched
from tests.core.test_pcie import blocked
from tests.harness import until

SWITCH = "nvswitch:0000:06:00.0"
MANAGER = "service:fabric-manager"
BRIDGE = "bridge:0000:05:00.0"
VPD = f"{CLASS}/mlx5_0/device/vpd"
REGISTERING = {nvlink.FABRIC_STATE: nvlink.UNDER_WAY}


class FabricBench(HealthBench):
    def __init__(self, root, preset):
        self.root = root
        self.tree = Tree(root)
        self.sim = SimulatedFabric(root)
        self.sim.build(preset, "580.1")
        super().__init__(gpus=1)

    def start(self, systems):
        super().start(systems)
        self.collector = FabricCollector(SimpleNamespace(node=self.node), self.root)

    def scan(self, times=1):
        for _ in range(times):
            self.switches = Sysfs(self.root).poll().switches
            self.poll()
            self.collector.on_scan(self.collector.scan({})._replace(time=self.now))
            self.collector.step()
            self.run(1)
        return self

    def sxid(self, code, word=None):
        return self.log(self.sim.sxid_lines(1, code, word)[0])

    def value(self, path, field):
        return self.node.latest(Entity(*path.split(":", 1)), field, self.now)

    @property
    def unchecked(self):
        return {(each["rule"], each["reason"]) for each in self.report()["unchecked"] if "entity" in each}

    @property
    def others(self):
        return [entity.path for entity in self.node.present if entity.kind != "gpu"]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """The bench starts each scan itself, so there is no thread."""
    thread = SimpleNamespace(is_reading=False, start=lambda read: None)
    monkeypatch.setattr("hostengine.collectors.polled.ReaderThread", lambda *arguments: thread)
    return lambda preset: FabricBench(tmp_path, preset).run(3).scan(2)


@pytest.fixture
def bench(build):
    return build("h100")


def test_a_good_board_is_healthy_and_wholly_checked(bench):
    assert (len(bench.others), bench.scan(5).found, bench.unchecked) == (5, {}, set())


def test_a_machine_without_a_fabric_has_no_entity(build):
    bench = build("workstation")
    bench.tree.add_device("0000:00:01.0", 0x22B1, 0x060400)  # A Grace CPU's root port.
    assert (bench.scan().others, bench.found) == ([], {})


def test_a_switch_that_is_gone_is_a_failure_also_after_a_reboot(bench):
    bench.sim.change_switch(1, "remove")
    assert bench.scan().found == {f"{SWITCH}:missing": "failure"}
    assert bench.restart("next").scan().found == {f"{SWITCH}:missing": "failure"}
    bench.sim.change_switch(1, "add")
    assert bench.scan(2).found == {}


def test_a_switch_that_loses_its_driver_is_a_failure_unless_the_module_is_unloaded(bench):
    bench.sim.change_switch(1, "unbind")
    assert bench.scan(4).found == {f"{SWITCH}:nvswitch_unbound": "failure"}
    bench.module = None
    assert f"{SWITCH}:nvswitch_unbound" not in bench.scan(2).found


@pytest.mark.parametrize(("driver", "needs_links"), [(None, True), ("vfio-pci", False)])
def test_a_switch_without_nvidias_driver_needs_no_manager_and_links_unless_a_guest_has_it(build, driver, needs_links):
    bench = build("workstation")
    bench.tree.add_device("0000:06:00.0", 0x22A3, SWITCH_CLASS)
    if driver:
        bench.tree.link_driver("0000:06:00.0", driver)
    assert (bench.scan(4).others, bench.found) == ([SWITCH], {})
    assert bench.node.host.has_nvswitch == needs_links


def test_sxids_are_incidents_and_fields_across_a_restart(bench):
    assert bench.value(SWITCH, switches.FATAL) == 0
    bench.run(30).sxid(12028, "Non-fatal").sxid(20034, "Fatal").run(4).restart().scan(2)
    assert bench.found == {f"{SWITCH}:sxid:12028": "warning", f"{SWITCH}:sxid:20034": "failure"}
    assert (bench.value(SWITCH, switches.FATAL), bench.value(SWITCH, switches.NON_FATAL)) == (20034, 12028)


def test_a_link_that_an_unbind_takes_down_is_no_failure(bench):
    bench.run(30).sxid(20034, "Fatal").rebind(0).scan(2)
    assert (bench.found, bench.value(SWITCH, switches.FATAL)) == ({f"{SWITCH}:sxid:20034": "warning"}, 0)


def test_without_the_kernel_log_sxids_are_unchecked(bench):
    bench.node.on_log_entry(LogAccess("no", needs_root=True), bench.now)
    assert bench.scan().unchecked == {("sxid", "no_permission")}


def test_a_drill_raises_an_sxid(bench):
    bench.node.injections[Entity(*SWITCH.split(":", 1))] = {switches.FATAL: (23001, bench.now + 60)}
    assert bench.scan().found == {f"{SWITCH}:sxid:injected": "failure"}


def test_a_stopped_manager_is_a_warning_and_then_a_failure(bench):
    bench.sim.change_manager("stop")
    assert bench.scan().found == {f"{MANAGER}:fabric_manager_down": "warning"}
    assert bench.scan(6).found == {f"{MANAGER}:fabric_manager_down": "failure"}
    assert bench.restart().scan().found == {f"{MANAGER}:fabric_manager_down": "failure"}
    bench.sim.change_manager("start")
    assert bench.scan().found == {}


def test_it_is_given_time_after_a_boot_and_may_stop_for_a_detach(bench):
    bench.sim.change_manager("stop")
    bench.node.booted_at = bench.now
    assert set(bench.scan(5).found.values()) == {"warning"}
    assert bench.latch("").scan().found == {}


def test_hidden_processes_leave_it_unchecked(bench):
    bench.sim.change_manager("stop")
    shutil.rmtree(bench.root / "proc/2")
    assert (bench.scan(3).found, bench.unchecked) == ({}, {("fabric_manager_down", "no_permission")})


def test_another_version_is_a_warning_while_the_old_one_runs(bench):
    bench.sim.change_manager("595.2")
    assert bench.scan(manager.VERSION_SCANS).found == {f"{MANAGER}:fabric_manager_version": "warning"}
    bench.sim.change_manager("stop")
    assert bench.scan().found[f"{MANAGER}:fabric_manager_version"] == "failure"


@pytest.fixture
def b200(tmp_path, monkeypatch):
    monkeypatch.setattr(deadline, "PATIENCE_S", 0.5)
    tree = Tree(tmp_path)
    add_adapters(tree, "b200")
    tree.add_device("0000:18:00.0", 0x2901, GPU_CLASS)
    tree.link("sys/bus/pci/drivers/nvidia/0000:18:00.0", f"{DEVICES}/0000:18:00.0")
    return tree


def test_other_adapters_need_no_manager(build, tmp_path):
    add_adapters(Tree(tmp_path), "gb200")
    Tree(tmp_path).write(VPD, "V1 PCIeGen5 x16")
    assert build("workstation").others == []


def test_a_b200_that_has_lost_its_bridge_fails_and_still_needs_the_manager(b200, build):
    bench = build("b200")
    assert (bench.others, bench.found, bench.unchecked) == ([BRIDGE, MANAGER], {}, set())
    bench.sim.change_manager("stop")
    shutil.rmtree(b200.root / CLASS)  # As before its driver is loaded.
    assert bench.restart("next").scan(8).found == {f"{MANAGER}:fabric_manager_down": "failure"}
    for function in range(4):
        b200.remove_device(f"0000:05:00.{function}")
    found = bench.restart("third").scan(8).found
    assert found == {f"{BRIDGE}:missing": "failure", f"{MANAGER}:fabric_manager_down": "failure"}
    assert bench.health.cause_of(bench.health.find(f"{MANAGER}:fabric_manager_down")).name == "missing"


@pytest.mark.parametrize(
    ("gpu", "unchecked"), [("0x2901", {("fabric_manager_down", "no_permission")}), ("0x2941", set())]
)
def test_without_root_a_board_that_may_have_a_bridge_is_unchecked(b200, build, monkeypatch, gpu, unchecked):
    def refuse(adapter):
        raise PermissionError

    monkeypatch.setattr(fabric, "switch_bridge_address", refuse)
    b200.write(f"{DEVICES}/0000:18:00.0/device", gpu)
    b200.write("sys/module/nvidia/version", "580.1")
    bench = build("b200")
    assert (bench.found, bench.unchecked) == ({}, unchecked)
    assert [each.status for each in doctor.check(HostFiles(b200.root))] == ["unknown"] * len(unchecked)


def test_a_blocked_adapter_does_not_hide_a_dead_manager(b200, build, monkeypatch):
    monkeypatch.setattr(doctor, "ADAPTERS_S", 0.5)
    b200.write("sys/module/nvidia/version", "580.1")
    with blocked(b200.root / VPD):
        bench = build("b200")
        bench.sim.change_manager("stop")
        assert bench.scan(8).found == {f"{MANAGER}:fabric_manager_down": "failure"}
        assert "failure" in [each.status for each in doctor.check(HostFiles(b200.root))]


def attach(bench):
    bench.latch().scan().latch(None)


def load(bench):
    bench.module = None
    bench.scan()
    bench.module = "live"


def load_while_no_engine_runs(bench):
    bench.bind(0)
    bench.restart()


@pytest.mark.parametrize("renew", [attach, load, load_while_no_engine_runs])
def test_the_manager_has_90_s_after_a_new_driver_and_no_more_for_a_restart(bench, renew):
    renew(bench)
    bench.sim.change_manager("stop")
    bench.scan(2).set_all({nvlink.FABRIC_STATE: nvlink.NOT_STARTED} | switched(down=ALL))
    assert list(bench.scan(30).found.values()) == ["warning"] * 3
    assert list(bench.restart().scan(40).found.values()) == ["warning"] * 3
    assert list(bench.scan(20).found.values()) == ["failure"] * 3


def test_a_restart_gives_the_manager_no_time(bench):
    bench.sim.change_manager("stop")
    assert bench.restart().scan(8).found == {f"{MANAGER}:fabric_manager_down": "failure"}


def test_a_registration_fails_after_90_s_and_a_restart_does_not_undo_that():
    bench = HealthBench(gpus=1).run(3)
    assert bench.set_all(REGISTERING).run(85).found == {"0:nvlink_fabric": "warning"}
    assert bench.run(7).found == {"0:nvlink_fabric": "failure"}
    assert bench.restart().found == {"0:nvlink_fabric": "failure"}
    assert bench.set_all({nvlink.FABRIC_STATE: nvlink.REGISTERED}).found == {}


def test_a_registration_has_the_first_five_minutes_of_a_boot():
    bench = HealthBench(gpus=1, values=REGISTERING)
    bench.node.booted_at = bench.now
    assert bench.run(295).found == {"0:nvlink_fabric": "warning"}
    assert bench.run(10).found == {"0:nvlink_fabric": "failure"}


def test_with_shared_switches_a_gpu_outside_any_partition_is_well(bench):
    bench.sim.change_manager("shared")
    assert bench.scan().set_all(REGISTERING | switched(down=ALL)).scan(95).found == {}
    bench.sim.change_manager("bare-metal")
    assert bench.scan(3).found == {"0:nvlink_down": "failure", "0:nvlink_fabric": "warning"}


def imex_answered(bench, action):
    bench.sim.change_imex(action)
    bench.scan()
    until(lambda: len(bench.collector._readers[imex.IMEX]._answers), 2)
    return bench.scan()


@pytest.mark.parametrize(
    ("action", "rule", "at_last"),
    [
        ("degraded", "imex_domain", "warning"),
        ("waiting_for_peers", "imex_not_ready", "warning"),
        ("init_gpu", "imex_not_ready", "failure"),
    ],
)
def test_imex_fails_only_the_node_that_is_at_fault(build, action, rule, at_last):
    bench = imex_answered(build("gb200"), "ready")
    bench.node.thresholds = {"imex_not_ready": {"seconds": 3}}
    assert (bench.others, bench.found, bench.unchecked) == (["imex:daemon"], {}, set())
    assert imex_answered(bench, action).found == {f"imex:daemon:{rule}": "warning"}
    assert bench.scan(5).found == {f"imex:daemon:{rule}": at_last}


def test_a_stopped_imex_counts_only_if_it_should_run(build):
    bench = build("gb200")
    bench.sim.change_imex("stop")
    assert bench.scan().found == {"imex:daemon:imex_down": "warning"}
    assert bench.scan(91).found == {"imex:daemon:imex_down": "failure"}
    (bench.root / fabric.IMEX_AT_BOOT).unlink()
    assert bench.scan().found == {}
    bench.tree.write(fabric.IMEX_NODES, "# No job runs.\n")
    assert bench.scan().others == []


@pytest.mark.parametrize(
    ("output", "state"),
    [
        ('Connecting\n{"status":"DOWN","nodes":{"0":{"status":"READY"}}}\n', "DOWN"),
        ('{"nodes":{"0":{"status":"READY"}}}', Missing.NOT_SUPPORTED),
        ("Failed to read node configuration file", Missing.NOT_SUPPORTED),
        ('{"status":', Missing.NOT_SUPPORTED),
    ],
)
def test_the_domains_state_is_the_documents_own(output, state):
    assert imex.parse_domain(output) == state


def test_dead_links_are_shown_under_a_dead_switch_and_count_against_the_gpu(bench):
    bench.sxid(23001, "Fatal").set_all(switched(down=ALL)).scan(3)
    dead_links = bench.health.find("0:nvlink_down")
    assert explains(bench.node, bench.health.find(f"{SWITCH}:sxid:23001"), dead_links)
    assert "sxid:23001" in bench.objections(0)

"""The PCI collector in the whole engine."""

from hostengine.sim.tree import Tree
from tests.harness import until

ADDRESS = "0000:1f:00.0"
NAME = f"pci:{ADDRESS}"


def count_fatal_errors(engine, count):
    engine.sim("write", f"sys/bus/pci/devices/{ADDRESS}/aer_dev_fatal", f"DLP {count}\nTOTAL_ERR_FATAL {count}")


def test_a_fatal_error_fails_the_node_also_while_the_driver_is_detached_and_an_old_one_does_not(prepare, tmp_path):
    (tmp_path / "counters.csv").write_text("DCGM_FI_DEV_GPU_TEMP,gauge,\nDCGM_FI_DEV_PCI_AER_FATAL_TOTAL,counter,\n")
    engine = prepare("-f", tmp_path / "counters.csv", preset="h100")
    engine.machine.write_sysfs(f"sys/bus/pci/devices/{ADDRESS}/aer_dev_fatal", "TOTAL_ERR_FATAL 2")
    engine.start()

    def exported():
        series = engine.series("DCGM_FI_DEV_PCI_AER_FATAL_TOTAL")
        return [(each.labels["entity"], each.value) for each in series if each.value]

    until(exported, [(NAME, 2)])
    until(lambda: engine.client.health()["overall"], "healthy")
    engine.client.detach_driver()
    count_fatal_errors(engine, 3)
    until(exported, [(NAME, 3)])
    until(lambda: [(each["entity"], each["rule"]) for each in engine.client.incidents()], [(NAME, "pcie_fatal_errors")])
    assert engine.client.health()["overall"] == "failure"


def test_every_part_reports_on_itself(engine):
    wanted = {"collector/nvml", "collector/pci", "collector/kernel_log", "module/health", "rule/double_bit_ecc"}
    until(lambda: wanted <= {each.labels["part"] for each in engine.series("hostengine_part_success") if each.value})
    assert wanted <= {each.labels["part"] for each in engine.series("hostengine_part_duration_seconds") if each.value}


def test_the_simulator_writes_only_to_its_own_sysfs(engine, tmp_path):
    for path in (tmp_path / "outside", "sys/../../outside", "proc/uptime"):
        assert "is not in the simulated sysfs" in engine.sim("write", path, "1", exits=1).stderr


def test_a_fatal_xid_straight_after_a_bind_is_that_gpus_failure(engine):
    engine.unbind(1)
    address = engine.machine.world.cards[1].address.removesuffix(".0")
    engine.machine.bind(1)
    engine.machine.log(f"NVRM: Xid (PCI:{address}): 62, internal micro-controller halt")
    until(lambda: [incident["id"] for incident in engine.client.incidents()], ["1:xid_62"])


def test_the_simulators_pcie_faults_become_incidents(prepare):
    engine = prepare(preset="l40s").start()
    switch = "0000:16:00.0"
    until(lambda: engine.client.health()["overall"], "healthy")
    assert "there is no link of Gen4 x3" in engine.sim("pcie-link", switch, 4, 3, exits=1).stderr
    assert "there is no PCI device" in engine.sim("aer", "../..", "fatal", 1, exits=1).stderr
    engine.sim("pcie-link", switch, 4, 4)
    engine.sim("aer", "0000:17:01.0", "correctable", 500)
    engine.sim("aer", "0000:18:00.0", "fatal", 1)
    wanted = {(f"pci:{switch}", "pcie_link_narrowed"), (NAME, "pcie_corrected_errors")}
    wanted.add(("pci:0000:18:00.0", "pcie_fatal_logged"))
    until(lambda: {(each["entity"], each["rule"]) for each in engine.client.incidents()}, wanted)


def test_a_lost_pcie_switch_is_the_cause_of_its_ports_loss(prepare):
    engine = prepare(preset="h100").start()
    until(lambda: engine.client.health()["overall"], "healthy")
    until(lambda: any(each["kind"] == "port" for each in engine.client.entities()))
    engine.stop()
    for slot in (0, 1):
        engine.machine.remove(slot, 5)
    Tree(engine.machine.root).remove_device("0000:16:00.0")
    for link in (engine.machine.root / "sys/class/infiniband").iterdir():
        if not link.exists():
            link.unlink()
    engine.start()

    def explained():
        incidents = engine.client.incidents()
        return sorted(
            each["rule"].partition(":")[0] for each in incidents if each["cause"] == "pci:0000:16:00.0:missing"
        )

    until(explained, ["missing", "missing", "slot_empty", "slot_empty"])

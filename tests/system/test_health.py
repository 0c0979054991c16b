import json
import sys
from itertools import count

import pytest

from hostengine.hotplug.sysfs import Sysfs
from tests.harness import TEMP, refused, until


def incidents(engine):
    return {incident["id"] for incident in engine.client.health()["incidents"]}


def test_a_health_check_as_scripts_use_it(server):
    assert "Healthy" in server.cli("health", "-c").stdout
    server.stop()
    server.command.append("--no-watch-health")
    until(server.start().reporting, [0, 1, 2, 3])
    assert "Error: Health watches not enabled. Please enable watches." in server.cli("health", "-c", exits=253).stderr
    assert server.cli("health", "-s", "a", "-u", 1).stdout == "Health monitor systems set successfully.\n"
    assert json.loads(server.cli("health", "-f", "-j").stdout)["body"]["Thermal"] == {"value": "On"}
    assert "Healthy" in server.cli("health", "-c", "--fail-on", "warning").stdout

    server.sim("fault", 1, "remap_pending", 1)
    until(lambda: incidents(server), {"1:repair_pending"})
    server.cli("health", "-c", "--fail-on", "failure")
    server.cli("health", "-c", "--fail-on", "warning", exits=3)
    server.sim("xid", 2, 48)
    until(lambda: incidents(server), {"1:repair_pending", "2:xid_48", "2:recovery_action"})
    server.cli("health", "-c", "--fail-on", "failure", exits=4)
    body = json.loads(server.cli("health", "-c", "-j").stdout)["body"]
    memory = body["GPU"]["children"]["2"]["children"]["Errors"]["children"]["Memory system"]
    assert (body["Overall Health"]["value"], memory["value"]) == ("Failure", "Failure")
    assert "XID 48" in memory["overflow"][0]
    levels = {(s.labels["gpu"], s.labels["system"]): s.value for s in server.series("hostengine_health") if s.value}
    assert levels == {("1", "memory"): 1, ("2", "memory"): 2, ("2", "driver"): 2}

    server.cli("health", "--ack", "1:repair_pending", "--note", "reset on Friday")
    assert "reset on Friday" in server.cli("health", "--incidents").stdout
    assert server.events("health_acknowledged")[0]["data"]["note"] == "reset on Friday"
    server.restart()
    until(lambda: incidents(server), {"2:xid_48", "2:recovery_action"})
    server.client.detach_driver()
    assert (incidents(server), server.series("hostengine_health_incident")) == (set(), [])
    server.sim("reset", 1)
    server.sim("reset", 2)
    server.client.attach_driver()
    until(lambda: server.client.health()["overall"], "healthy")


def test_each_fault_of_the_simulator_is_found(server):
    server.client.set_health_watch(0, ["all"], interval_s=1)
    until(lambda: server.client.health()["overall"], "healthy")
    faults = {"dbe": 1, "replays": 99, "throttled_ms": 5000, "links_down": 1, "nvlink_crc": 1, "nvlink_replays": 1}
    faults |= {"temperature": 90, "memory_temperature": 99, "clock_events": 128, "retired_pages": 70, "sram": 1}
    faults |= {"remapped_rows": 600, "remap_failed": 1, "unrepairable": 1, "fabric_state": 1, "inforom_corrupt": 1}
    for fault, value in faults.items():
        server.machine.set_value(0, fault, value)
    rules = """double_bit_ecc pcie_replays thermal_throttling nvlink_down nvlink_crc nvlink_errors nvlink_fabric gpu_hot
        gpu_overheated memory_hot power_brake sram_errors remapped_rows row_remap_failed unrepairable_memory"""
    until(lambda: incidents(server) >= {f"0:{rule}" for rule in rules.split()})
    server.restart()  # The InfoROM is otherwise read each hour, and what was unsupported each minute.
    until(lambda: incidents(server) >= {"0:inforom_corrupt", "0:retired_pages"})


def test_a_workstation_is_healthy_and_says_what_it_cannot_check(engine):
    engine.client.set_health_watch(0, ["all"])
    until(lambda: engine.client.health()["overall"], "healthy")
    assert {
        "gpu": 1,
        "system": "memory",
        "rule": "double_bit_ecc",
        "reason": "not_supported",
    } in engine.client.health()["unchecked"]


def test_a_new_library_on_disk_fails_the_node_while_the_gpus_still_report(engine):
    engine.client.set_health_watch(0, ["pcie"])
    engine.sim("install", "595.45.04")
    until(lambda: incidents(engine), {"node:library_mismatch"})
    assert engine.reporting() == [0, 1, 2]
    with refused(409, "conflict", "upgrade"):
        engine.client.pause_profiling()
    engine.client.acknowledge("node:library_mismatch")
    assert not any(sample.value for sample in engine.series("hostengine_node_problem"))
    engine.sim("install", engine.machine.world.module)
    until(lambda: engine.client.node()["problems"], [])


def test_xids_come_from_both_sources_and_each_is_counted_once_also_across_a_restart(engine):
    def counted():
        return [(event["gpu"], event["data"]["xid"]) for event in engine.events("xid")]

    engine.machine.raise_xid(0, 13)
    engine.machine.raise_xid(0, 79, only="kernel-log")
    engine.machine.raise_xid(0, 31, only="nvml")
    until(counted, [(0, 13), (0, 79), (0, 31)])
    assert engine.events("xid")[1]["data"].items() >= {"severity": "failure", "source": "kernel_log"}.items()
    engine.kill()
    engine.machine.raise_xid(1, 119)
    engine.start()
    until(counted, [(0, 13), (0, 79), (0, 31), (1, 119)])
    until(lambda: {incident["id"] for incident in engine.client.incidents()} >= {"0:xid_79", "1:xid_119"})


def test_an_injected_value_is_marked_everywhere_and_goes_with_a_detach(engine):
    assert engine.http.put("/v1/gpus/0/fields/150/injection", json={"value": 99}).status_code == 401
    engine.client.set_health_watch(0, ["thermal"])
    engine.cli("test", "--inject", "--gpuid", 0, "-f", TEMP, "-v", 99)
    assert "0:gpu_overheated:injected" in incidents(engine)
    assert "99*" in engine.cli("dmon", "-e", TEMP, "-c", 1).stdout
    assert [(s.labels["gpu"], s.value) for s in engine.series("DCGM_FI_DEV_GPU_TEMP") if "injected" in s.labels] == [
        ("0", 99)
    ]
    assert engine.client.samples(0, TEMP)[-1]["value"] < 99
    for value, words in (("hot", "takes a number"), (999, "from 0 to 200"), (1.5, "whole number"), ("nan", "from 0")):
        with refused(422, "invalid", words):
            engine.client.inject(0, TEMP, value)
    engine.unbind(0)
    assert engine.client.injections() == []
    with refused(409, "detached"):
        engine.client.inject(0, TEMP, 99)
    engine.client.inject(1, TEMP, 99, duration_s=1)
    until(lambda: [s for s in engine.series("DCGM_FI_DEV_GPU_TEMP") if "injected" in s.labels], [])


def test_an_xid_has_all_that_either_source_said_and_its_process_is_not_for_strangers(engine):
    def event(send):
        (found,) = [each for each in send("GET", "/v1/events").json() if each["kind"] == "xid"]
        return {key: found["data"][key] for key in ("pid", "program", "job", "line")}

    engine.client.start_job("train-7", group=0)
    engine.machine.raise_xid(1, 31, only="nvml")
    until(lambda: engine.events("xid"))
    line = f"NVRM: Xid (PCI:{engine.machine.world.cards[1].address[:-2]}): 31, pid=4242, name=trainer, MMU Fault"
    engine.sim("log", line)
    whole = {"pid": 4242, "program": "trainer", "job": "train-7", "line": line}
    until(lambda: event(engine.send), whole)
    assert event(engine.http.request) == {"pid": 4242, "program": None, "job": None, "line": None}
    assert "trainer" in engine.cli("events", "--kind", "xid", "-j").stdout
    engine.stop()
    assert event(engine.start().send) == whole


@pytest.mark.parametrize("answer", [1, 2])
def test_a_gpu_out_of_reach_is_no_fault_and_one_that_cannot_start_is(prepare, answer):
    engine = prepare("--watch-health")
    engine.machine.set_value(1, "out_of_reach", answer)
    until(engine.start().reporting, [0, 2])
    assert engine.client.gpu(1)["reason"] == "out_of_reach"
    until(lambda: "Healthy" in engine.cli("health", "-c").stdout)
    assert "GPU 1 is out of the engine's reach" in engine.cli("health", "-c").stdout
    engine.cli("diag", "-r", 1)
    engine.machine.set_value(2, "init_fails", 1)
    engine.restart()
    until(lambda: "RmInitAdapter failed" in (engine.client.gpu(2)["reason"] or ""))
    assert engine.states() == {0: "ok", 1: "detached", 2: "lost"}


@pytest.mark.parametrize(("sign", "reason"), [("dev/dxg", "WSL 2"), ("sys/module/nvgpu", "Jetson")])
def test_a_gpu_that_is_not_reached_through_pci_has_the_true_reason(tmp_path, sign, reason):
    assert "not loaded" in Sysfs(tmp_path).poll().obstacle
    (tmp_path / sign).mkdir(parents=True)
    assert reason in Sysfs(tmp_path).poll().obstacle


def test_the_node_has_a_verdict_that_counts_a_pci_device(server):
    until(lambda: server.client.node_health()["overall"], "healthy")
    device = min((server.machine.root / "sys/bus/pci/drivers/nvidia").glob("0000:*")).name
    counter = server.machine.root / "sys/bus/pci/devices" / device / "aer_dev_fatal"
    errors = count()

    def blamed():
        replacement = counter.with_suffix(".new")
        replacement.write_text(f"TOTAL_ERR_FATAL {next(errors)}\n")
        replacement.replace(counter)
        return [(each["entity"], each["rule"], each["remedy"]) for each in server.client.node_health()["incidents"]]

    until(blamed, [(f"pci:{device}", "pcie_fatal_errors", "reboot")])
    assert f"[pci:{device}:pcie_fatal_errors]" in server.cli("health", "-c", "--fail-on", "failure", exits=4).stdout
    assert [sample.labels["entity"] for sample in server.series("hostengine_finding")] == [f"pci:{device}"]


WITH_A_BROKEN_RULE = """
import runpy, sys
from hostengine.rules import WARNING, WHEN_GONE, Violation, gpu, rule

@rule("plumbing", (), WHEN_GONE)
def broken(e):
    raise KeyError

@rule("plumbing", [gpu.TEMP], WHEN_GONE)
def warm(e):
    return Violation(WARNING, "it is warm", gpu.COOLING) if e[gpu.TEMP] == 71 else None

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_rule_that_raises_is_a_warning_and_no_pass(prepare):
    engine = prepare(wrapper=[sys.executable, "-c", WITH_A_BROKEN_RULE]).start()
    client = engine.client
    until(lambda: incidents(engine), {"node:part_failed:rule/broken"})
    assert client.node_health()["overall"] == "warning"
    failed = [sample.labels["part"] for sample in engine.series("hostengine_part_success") if not sample.value]
    assert failed == ["rule/broken"]

    run = client.start_diagnostic(1)["id"]
    until(lambda: client.diagnostic(run)["state"] != "running")
    report = client.diagnostic(run)
    assert (report["verdict"], {result["status"] for result in report["results"]}) == ("unknown", {"not_run"})

    engine.cli("health", "--ack", "node:part_failed:rule/broken")
    assert client.node_health()["overall"] == "healthy"

    engine.sim("fault", 0, "temperature", 71)
    until(lambda: "plumbing system" in engine.cli("health", "-c").stdout)
    assert (engine.stop(), engine.log.count("Traceback")) == (0, 1)

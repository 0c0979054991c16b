"""The real processes on the simulator, through unbinds, upgrades and faults."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dcgmi_py import Refused
from tests.harness import POWER_LIMIT, TEMP, until

PTRACE_SEIZE = 0x4206


def newest(engine, gpu):
    return max((sample["time"] for sample in engine.client.samples(gpu, TEMP)), default=0)


def wait_for_new_sample(engine, gpu):
    before = newest(engine, gpu)
    until(lambda: newest(engine, gpu) > before)


def test_only_the_driver_process_holds_a_device(engine):
    def open_files(pid):
        return " ".join(file.path for file in psutil.Process(pid).open_files())

    assert "dev/nvidiactl" in open_files(*engine.children)
    assert "dev/nvidia" not in open_files(engine.process.pid)


def test_unbind_and_bind(engine):
    group = engine.client.create_group("team", [0, 1])["id"]
    engine.sim("unbind", 1)
    assert engine.reporting() == [0, 2]
    gpu = engine.client.gpu(1)
    assert (gpu["state"], gpu["reason"], gpu["index"], gpu["minor"]) == ("detached", "unbound", None, None)
    until(lambda: engine.client.gpu(2)["index"], 1)
    engine.sim("bind", 1)
    until(engine.reporting, [0, 1, 2])
    assert engine.client.group(group)["entities"] == ["gpu:0"]
    assert [event["gpu"] for event in engine.events("gpu_detached")] == [1]


def test_the_device_label_is_the_real_node(engine):
    for step, slot in (("unbind", 0), ("unbind", 2), ("bind", 2)):
        engine.sim(step, slot)
    until(
        lambda: {s.labels["gpu"]: s.labels["device"] for s in engine.series("DCGM_FI_DEV_GPU_TEMP")},
        {"1": "nvidia1", "2": "nvidia0"},
    )
    assert engine.client.gpu("minor:0")["id"] == 2


@pytest.mark.parametrize("version", ["570.86", "595.45"])
def test_siblings_stay_in_every_scrape_while_a_job_blocks_an_unbind(prepare, version):
    # With driver 570 each new driver process has under 2 s to report, so other tests must not take its CPU.
    engine = prepare(preset="h100", wrapper=("nice", "-n", -10))
    engine.machine.upgrade(version)
    engine.start()
    until(lambda: engine.reporting("DCGM_FI_PROF_DRAM_ACTIVE"), list(range(8)))
    with ThreadPoolExecutor() as pool:
        with engine.machine.job(1):
            unbinding = pool.submit(engine.machine.unbind, 1, 60)
            until(lambda: engine.states()[1], "detached")
            for _ in range(3):
                before = engine.client.samples(0, "DCGM_FI_PROF_DRAM_ACTIVE")
                until(lambda before=before: engine.client.samples(0, "DCGM_FI_PROF_DRAM_ACTIVE") != before)
                assert engine.reporting() == [0, 2, 3, 4, 5, 6, 7]
            assert not unbinding.done()
        unbinding.result()


def test_a_replaced_card_and_an_empty_slot(prepare):
    engine = prepare("--expect-gpus", 3).start()
    until(engine.reporting, [0, 1, 2])
    engine.sim("remove", 1)
    until(lambda: [problem["kind"] for problem in engine.client.node()["problems"]], ["slot_empty", "too_few_gpus"])
    assert (engine.value("hostengine_missing_gpus"), engine.client.gpu(1)["reason"]) == (1, "vanished")
    assert "is now empty" in engine.cli("discovery", "-l").stdout
    engine.sim("add")
    until(engine.reporting, [0, 2, 3])
    assert (engine.value("hostengine_missing_gpus"), engine.client.gpu(1)["reason"]) == (0, "replaced")
    assert [slot["id"] for slot in engine.client.slots()] == [0, 3, 2]


def test_a_card_on_vfio_has_a_slot_and_no_id(prepare):
    engine = prepare("--expect-gpus", 3)
    engine.machine.unbind(0, 0)
    engine.sim("bind", 0, "--driver", "vfio-pci")
    until(engine.start().reporting, [0, 1])
    assert [(slot["driver"], slot["id"]) for slot in engine.client.slots()] == [
        ("vfio-pci", None),
        ("nvidia", 0),
        ("nvidia", 1),
    ]
    assert engine.client.node()["problems"] == []


def test_a_driver_upgrade(engine):
    client = engine.client
    group = client.create_group("team", [1, 2])["id"]
    client.create_watch(group, [POWER_LIMIT], interval_s=0.1, max_age_s=60)
    assert "in use" in engine.sim("upgrade", "595.45.04", exits=1).stderr
    assert (
        client.detach_driver()
        == client.detach_driver()
        == {"state": "detached", "version": None, "reason": "requested"}
    )
    assert (engine.children, engine.reporting(), engine.probe("/health"), engine.probe("/ready")) == ([], [], 200, 503)
    assert client.group(group).items() >= {"entities": [], "pending": ["gpu:1", "gpu:2"], "removed": []}.items()
    engine.sim("upgrade", "595.45.04")
    engine.sim("unbind", 2)
    assert (
        client.attach_driver()
        == client.attach_driver()
        == {"state": "attached", "version": "595.45.04", "reason": None}
    )
    assert client.group(group).items() >= {"entities": ["gpu:1"], "pending": [], "removed": ["gpu:2"]}.items()
    assert until(lambda: client.samples(1, POWER_LIMIT))[0]["value"] == 450
    assert {s.labels["DCGM_FI_DRIVER_VERSION"] for s in engine.series("DCGM_FI_DEV_GPU_TEMP")} == {"595.45.04"}
    assert (engine.probe("/ready"), engine.process.poll(), len(engine.events("engine_started"))) == (200, None, 1)


@pytest.mark.parametrize(
    ("step", "cause"), [(["install", "595.45"], "mismatch"), (["uninstall"], "not found"), (["unload"], "not loaded")]
)
def test_a_failed_attach_names_the_cause_and_changes_nothing(engine, step, cause):
    group = engine.client.create_group("team", [1])["id"]
    engine.client.detach_driver()
    engine.sim(*step)
    assert cause in engine.cli("set", "--attach-driver", exits=200).stderr
    assert (engine.client.driver()["state"], engine.children) == ("detached", [])
    engine.sim("upgrade", "595.45")
    engine.cli("set", "--attach-driver")
    assert engine.client.group(group)["entities"] == ["gpu:1"]


@pytest.mark.parametrize(("step", "cause"), [(["install", "595.45"], "version_mismatch"), (["uninstall"], None)])
def test_a_version_mismatch_is_told_from_other_failures(prepare, step, cause):
    engine = prepare()
    assert engine.machine.world.module
    engine.sim(*step)
    engine.start()
    until(lambda: engine.client.driver().get("cause"), cause)
    until(lambda: engine.value("hostengine_driver_version_mismatch"), int(cause is not None))
    engine.sim("install", engine.machine.world.module)
    until(engine.reporting, [0, 1, 2])
    assert "cause" not in engine.client.driver()
    engine.sim(*step)
    until(lambda: [problem["kind"] for problem in engine.client.node()["problems"]], ["library_mismatch"])
    until(lambda: engine.value("hostengine_driver_version_mismatch"), int(cause is not None))


@pytest.mark.parametrize(("step", "repair"), [(["uninstall"], ["install", "580.95.05"]), (["unload"], ["load"])])
def test_starts_without_a_library_or_a_module_and_attaches_by_itself(prepare, step, repair):
    engine = prepare()
    assert engine.machine.world.module
    engine.sim(*step)
    engine.start()
    until(lambda: engine.client.driver().get("cause") != "starting")
    assert (engine.client.driver()["state"], engine.states(), engine.probe("/ready")) == ("waiting", {}, 503)
    assert "the driver is waiting" in engine.cli("discovery", "-l").stdout
    engine.sim(*repair)
    until(engine.reporting, [0, 1, 2])


def test_starts_without_a_gpu_and_finds_the_first(prepare):
    engine = prepare()
    for slot in range(3):
        engine.machine.remove(slot, 0)
    engine.start()
    until(lambda: engine.client.driver()["state"], "attached")
    engine.sim("add", "--model", "a6000")
    until(engine.reporting, [0])


@pytest.mark.parametrize(("fault", "state"), [("lose", "lost"), ("hang", "hung"), ("crash", "lost")])
def test_a_sick_gpu_costs_only_itself_and_recovers(engine, fault, state):
    engine.sim(fault, 1)
    until(engine.states, {0: "ok", 1: state, 2: "ok"})
    wait_for_new_sample(engine, 2)
    assert engine.reporting() == [0, 2]
    assert [(s.labels["gpu"], s.labels["state"]) for s in engine.series("hostengine_gpu_state") if s.value][1] == (
        "1",
        state,
    )
    engine.sim("heal", 1)
    until(engine.reporting, [0, 1, 2])


@pytest.mark.parametrize(("fault", "state"), [("hang", "hung"), ("crash", "lost")])
def test_a_sick_gpu_costs_only_itself_when_one_thread_reads_them_all(prepare, fault, state):
    engine = prepare("-c", 1000).start()
    until(engine.reporting, [0, 1, 2])
    engine.sim(fault, 0)
    until(engine.states, {0: state, 1: "ok", 2: "ok"})
    for _ in range(2):
        wait_for_new_sample(engine, 2)
    assert engine.reporting() == [1, 2]


def test_a_hung_gpu_blocks_neither_an_unbind_nor_a_detach(engine):
    engine.sim("hang", 0)
    engine.sim("hang", 1)
    until(engine.states, {0: "hung", 1: "hung", 2: "ok"})
    engine.sim("unbind", 0)
    engine.client.detach_driver()
    assert not engine.machine.is_held()


def test_a_gpu_that_is_lost_from_the_start_is_listed_by_its_bus_id(prepare):
    engine = prepare()
    engine.machine.set_fault(1, "lost")
    until(engine.start().states, {0: "ok", 1: "lost", 2: "ok"})
    assert (engine.client.gpu("0000:1f:00.0")["id"], engine.client.gpu(1)["uuid"]) == (1, None)
    with pytest.raises(Refused, match="UUID"):
        engine.client.create_group("team", [1])


def test_a_hung_init_is_reported_and_tried_again(prepare):
    engine = prepare()
    engine.machine.set_init_time(None)
    engine.start()
    until(lambda: engine.client.driver()["state"], "hung")
    engine.sim("init", "0.5")
    until(engine.reporting, [0, 1, 2])


def test_a_detach_ends_an_attach_that_hangs(engine):
    engine.client.detach_driver()
    engine.sim("init", "hang")
    with ThreadPoolExecutor() as pool:
        attaching = pool.submit(engine.client.attach_driver)
        until(lambda: engine.children)
        assert engine.client.detach_driver()["state"] == "detached"
        with pytest.raises(Refused, match="detach was requested"):
            attaching.result()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_driver_process_is_replaced(engine, number):
    (child,) = engine.children
    os.kill(child, number)
    if number == signal.SIGSTOP:
        until(engine.reporting, [])
    until(lambda: engine.children not in ([], [child]))
    wait_for_new_sample(engine, 0)
    until(engine.reporting, [0, 1, 2])
    assert engine.value("hostengine_driver_restarts") == 1


def test_a_detach_whose_process_cannot_be_reaped_is_an_error(engine):
    # A traced process's death is hidden from its parent, as that of one stuck in the kernel is.
    (child,) = engine.children
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, child, 0, 0):
        pytest.skip("needs ptrace")
    try:
        assert "stuck in the kernel" in engine.cli("set", "--detach-driver", exits=222).stderr
        assert engine.client.driver()["state"] == "hung"
        assert "stuck in the kernel" in engine.cli("set", "--attach-driver", exits=200).stderr
        assert engine.children == [child]
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    until(lambda: engine.client.driver()["state"], "detached")


def test_every_xid_is_counted_and_outlasts_the_loss_of_its_gpu(engine):
    for code in (13, 13, 79):
        engine.machine.raise_xid(2, code)
    until(lambda: {s.labels["xid"]: s.value for s in engine.series("hostengine_xid") if s.value}, {"13": 2, "79": 1})
    assert [(event["gpu"], event["data"]["xid"]) for event in engine.events("xid")] == [(2, 13), (2, 13), (2, 79)]
    engine.sim("lose", 2)
    until(engine.reporting, [0, 1])
    assert [(s.labels["err_code"], s.value) for s in engine.series("DCGM_FI_DEV_XID_ERRORS") if s.value] == [("79", 79)]

import os
import sys

from hostengine.hotplug.holders import take_census
from tests.harness import run

CONTAINER = "c0ffee" * 10 + "abcd"


def process(root, pid, *, opened=(), mapped="", cgroup="0::/", parent=1, name="python"):
    (folder := root / f"proc/{pid}/fd").mkdir(parents=True)
    for number, target in enumerate(opened):
        os.symlink(target, folder / str(number))
    maps = f"7f00-7f01 rw-s 00000000 00:05 9     {mapped}\n"
    status = f"Name:\tx\nPPid:\t{parent}\nUid:\t4242424\t0\t0\t0\n"
    for file, text in {"maps": maps, "cgroup": f"{cgroup}\n", "comm": f"{name}\n", "status": status}.items():
        (folder.parent / file).write_text(text)


def test_holders_are_found_by_descriptor_mapping_and_drm_node(tmp_path):
    for folder in ("dev/dri", "sys/module/nvidia/holders/nvidia_uvm", "sys/bus/pci/devices/0000:18:00.0/drm/card1"):
        (tmp_path / folder).mkdir(parents=True)
    (card := tmp_path / "proc/driver/nvidia/gpus/0000:18:00.0").mkdir(parents=True)
    (card / "information").write_text("Device Minor: \t 3\n")
    dev = tmp_path / "dev"
    process(
        tmp_path, 10, opened=[dev / "nvidia3"], cgroup="0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0"
    )
    process(tmp_path, 11, mapped="/dev/nvidia3", cgroup=f"0::/kubepods.slice/cri-containerd-{CONTAINER}.scope")
    process(tmp_path, 12, opened=[dev / "nvidiactl"], cgroup="0::/system.slice/a.service", name="a\x1b[2Jb")
    process(tmp_path, 13, opened=[dev / "dri/card1"])
    process(tmp_path, 14, opened=[dev / "dri/card0", "/home/x/dev/nvidia3"], mapped="/usr/lib/libnvidia-ml.so")
    process(tmp_path, 15, opened=[dev / "nvidia3"], parent=os.getpid())
    (tmp_path / "proc/16").mkdir()
    process(tmp_path, 17)  # Its first thread has ended.
    process(tmp_path, 18, opened=[dev / "nvidia3"])
    (tmp_path / "proc/17/task").mkdir()
    (tmp_path / "proc/18").rename(tmp_path / "proc/17/task/18")
    processes, modules, blind_spot, _ = take_census(tmp_path, {})
    here = ["00000000:18:00.0"]
    assert [(p.pid, p.bus_ids) for p in processes] == [(10, here), (11, here), (12, []), (13, here), (17, here)]
    job, container, service, *_ = processes
    assert (job.job, job.user, container.container) == ("77", "4242424", CONTAINER[:12])
    assert (service.unit, service.command, modules, blind_spot) == ("a.service", "a?[2Jb", ["nvidia_uvm"], None)


def test_each_write_goes_to_the_kernels_file_and_creates_none(tmp_path):
    write, address = [sys.executable, "-m", "hostengine.hotplug.write", tmp_path], "0000:18:00.0"
    for verb, folder, text in (
        ("unbind", "drivers/nvidia", address),
        ("bind", "drivers/nvidia", address),
        ("reset", f"devices/{address}", "1"),
    ):
        (file := tmp_path / "sys/bus/pci" / folder / verb).parent.mkdir(parents=True, exist_ok=True)
        assert ("no way to reset" if verb == "reset" else str(file)) in run([*write, verb, address], exits=1).stderr
        file.touch()
        run([*write, verb, address])
        assert file.read_text() == text


def test_a_cgroup_that_is_named_for_a_sluid_gives_the_job(tmp_path):
    step = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_batch"
    process(tmp_path, 10, opened=[tmp_path / "dev/nvidia0"], cgroup=f"0::{step}/user/task_0")
    process(tmp_path, 11, opened=[tmp_path / "dev/nvidia0"], cgroup="0::/system.slice/sEKNKTV3WPV500/other")

    def jobs():
        return [holder.job for holder in take_census(tmp_path, {}).processes]

    assert jobs() == ["sEKNKTV3WPV500", None]
    process(tmp_path, 9)
    (tmp_path / "proc/9/cmdline").write_bytes(b"slurmstepd: [77.batch]\0")
    daemons = tmp_path / f"sys/fs/cgroup{step}/slurm"
    daemons.mkdir(parents=True)
    (daemons / "cgroup.procs").write_text("9\n")
    assert jobs() == ["77", None]

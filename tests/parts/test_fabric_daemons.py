"""Which process counts as Fabric Manager, which program may be run, and what `doctor` says."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dcgmi_py import fabric
from dcgmi_py.doctor import fabric as doctor
from dcgmi_py.doctor.host import HostFiles
from hostengine.sim.daemons import PIDS
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.tree import Tree
from tests.parts.doctor_node import SCHEDULED, Node

PID = str(PIDS["fabric-manager"])
PROGRAM = f"usr/bin/{fabric.FABRIC_MANAGER}"


@pytest.fixture
def sim(tmp_path):
    Tree(tmp_path).write("sys/module/nvidia/version", "580.1")
    simulated = SimulatedFabric(tmp_path)
    simulated.build("h100", "580.1")
    return simulated


def statuses(root):
    return [finding.status for finding in doctor.check(HostFiles(root))]


def test_the_kernels_own_files_show_a_process_until_it_ends(tmp_path):
    program = Path(shutil.copy(shutil.which("cat"), tmp_path / fabric.FABRIC_MANAGER))
    program.chmod(0o755)
    (tmp_path / "proc").mkdir()
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"\n")
        process.stdout.read(1)
        (tmp_path / f"proc/{process.pid}").symlink_to(f"/proc/{process.pid}")
        pid = fabric.find_process(tmp_path, fabric.FABRIC_MANAGER)
        assert pid == str(process.pid)
        process.stdin.close()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # It is now a zombie.
        assert fabric.find_process(tmp_path, fabric.FABRIC_MANAGER, pid) is None


@pytest.mark.parametrize(("name", "mode", "found"), [(PROGRAM, 0o755, PID), (PROGRAM, 0o777, None), ("x", 0o755, None)])
def test_a_users_process_counts_only_if_it_runs_the_real_program(tmp_path, sim, name, mode, found):
    Tree(tmp_path).write(f"proc/{PID}/status", "State:\tS (sleeping)\nUid:\t1234\t1234\t1234\t1234")
    Tree(tmp_path).write(name, "")
    (tmp_path / name).chmod(mode)
    (tmp_path / f"proc/{PID}/exe").symlink_to(tmp_path / name)
    assert fabric.find_process(tmp_path, fabric.FABRIC_MANAGER) == found


@pytest.mark.parametrize("part", [PROGRAM, "usr/bin", "usr"])
def test_a_program_that_others_can_change_is_not_run(tmp_path, sim, part):
    (tmp_path / PROGRAM).write_text(f"#!/bin/sh\n: > {tmp_path}/ran\n")
    (tmp_path / part).chmod(0o777)
    with pytest.raises(PermissionError, match="another user can change"):
        fabric.fabric_manager_version(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert statuses(tmp_path) == ["ok", "ok", "unknown"]


def test_the_operators_program_comes_before_the_hosts(tmp_path, sim):
    SimulatedFabric(tmp_path / "run/nvidia/driver").install_manager("595.2")
    for folder in ("run", "run/nvidia", "run/nvidia/driver"):
        (tmp_path / folder).chmod(0o755)
    assert fabric.fabric_manager_version(tmp_path) == "595.2"


@pytest.mark.parametrize("arguments", ["-c\0/etc/own.cfg", "--config=/etc/own.cfg"])
def test_the_mode_comes_from_the_file_that_the_process_names(tmp_path, sim, arguments):
    tree = Tree(tmp_path)
    tree.write(fabric.SETTINGS, "# FABRIC_MODE=1\nFABRIC_MODE=0\nFABRIC_MODE_RESTART=1")
    tree.write(f"proc/{PID}/root/etc/own.cfg", "FABRIC_MODE=2")
    tree.write(f"proc/{PID}/cmdline", f"/{PROGRAM}\0{arguments}\0")
    assert (fabric.fabric_mode(tmp_path, None), fabric.fabric_mode(tmp_path, PID)) == (0, 2)


def test_doctor_names_each_fault(tmp_path, sim):
    assert statuses(tmp_path) == ["ok", "ok", "ok"]
    sim.change_manager("595.2")
    assert statuses(tmp_path) == ["ok", "ok", "warning"]
    sim.change_manager("stop")
    sim.change_switch(2, "unbind")
    assert statuses(tmp_path) == ["ok", "failure", "failure", "failure"]
    shutil.rmtree(tmp_path / "proc/2")
    assert statuses(tmp_path) == ["ok", "failure", "unknown", "warning"]


def test_doctor_checks_imex(tmp_path):
    Tree(tmp_path).write("sys/module/nvidia/version", "580.1")
    assert statuses(tmp_path) == []
    sim = SimulatedFabric(tmp_path)
    sim.build("gb200", "580.1")
    assert statuses(tmp_path) == ["ok"]
    sim.change_imex("stop")
    assert statuses(tmp_path) == ["warning"]


def test_no_gpu_can_be_scheduled_without_fabric_manager(tmp_path):
    node = Node.build(tmp_path, ["h100"])
    sim = SimulatedFabric(tmp_path)
    sim.build("h100", node.world.module)
    sim.change_manager("stop")
    assert node.doctor(exits=4)[SCHEDULED]["answer"] is False

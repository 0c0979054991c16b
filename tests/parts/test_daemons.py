"""Telling the driver's daemons from what imitates them, and the choices that no simulated node shows."""

import sys

import pytest

from hostengine.core.errors import Refusal
from hostengine.hotplug.daemons import DAEMONS, RunBy, Running, identify
from hostengine.hotplug.holders import Census, HoldingProcess
from hostengine.modules.devices.plan import Card, Method, Situation, Switches, plan_reset
from hostengine.modules.devices.tools import Tools
from tests.harness import run

UNIT = "system.slice/nvidia-persistenced.service"
PLUGINS = "var/lib/kubelet/device-plugins"


@pytest.mark.parametrize(
    ("comm", "uid", "cgroup", "own_root", "expected"),
    [
        ("nvidia-persiste", 119, f"0::/{UNIT}", "init", RunBy.SYSTEMD),
        ("nvidia-persiste", 119, f"0::/../../../{UNIT}", "init", RunBy.SYSTEMD),
        ("nvidia-persiste", 119, f"4:cpu:/\n1:name=systemd:/{UNIT}", "init", RunBy.SYSTEMD),
        ("nvidia-persiste", 0, "0::/kubepods", "run/nvidia/driver", RunBy.DRIVER_CONTAINER),
        ("nvidia-persiste", 0, "0::/user.slice", "init", RunBy.ROOT),
        ("nvidia-device-p", 0, "0::/kubepods", ".", RunBy.POD),
        ("nvidia-persiste", 1000, "0::/user.slice", "init", None),
        ("nvidia-persiste", 1000, f"0::/user.slice/user@1000.service/{UNIT}", "init", None),
        ("nvidia-persiste", 1000, "0::/user.slice", "run/nvidia/driver", None),
        ("nvidia-persiste", 0, "0::/kubepods", "tenant", None),
        ("nv-fabricmanage", 1000, f"0::/{UNIT}", "init", None),
        ("nvidia-device-p", 0, "0::/kubepods", "tenant", None),
        ("nvidia-device-p", 0, "0::/kubepods", "linker", None),
        ("nvidia-cuda-mps", 0, "0::/system.slice/mps.service", "init", None),
    ],
)
def test_a_name_alone_makes_no_daemon(tmp_path, comm, uid, cgroup, own_root, expected):
    for folder in ("init", "run/nvidia/driver", PLUGINS, f"tenant/{PLUGINS}", "linker", "proc/1", "proc/9"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "linker/var").symlink_to(tmp_path / "var")
    (tmp_path / "proc/1/root").symlink_to(tmp_path / "init")
    process = tmp_path / "proc/9"
    (process / "root").symlink_to(tmp_path / own_root)
    for name, text in {"comm": comm, "cgroup": cgroup, "status": f"Name:\tx\nUid:\t{uid}\t0\t0\t0\nGid:\t0"}.items():
        (process / name).write_text(f"{text}\n")
    running = identify(tmp_path, process)
    assert (running and running.by) == expected


def situation(card, holder=None, by=RunBy.SYSTEMD, **more):
    processes = (
        [HoldingProcess(9, 0, "root", "", None, None, None, [], ["a"], Running(DAEMONS[holder], by))] if holder else []
    )
    return Situation({"a": card, "b": card}, Census(processes, [], None, {holder: by} if holder else {}), **more)


@pytest.mark.parametrize(
    ("given", "method", "services"),
    [
        (situation(Card(capability=7 << 16, has_links=True)), Method.ALL, set()),
        (situation(Card(capability=7 << 16)), Method.PCI, set()),
        (situation(Card(capability=8 << 16, has_links=True)), Method.NAMED, set()),
        (situation(Card(), "fabric-manager", switches=Switches.VOLTA), Method.ALL, {"fabric-manager"}),
        (situation(Card(), switches=Switches.HOPPER), Method.NAMED, set()),
        (situation(Card(capability=9 << 16, virtual_mode=1, has_links=True)), Method.NAMED, set()),
        (situation(Card(), "powerd"), Method.PCI, {"powerd"}),
    ],
)
def test_the_least_reset_is_chosen(given, method, services):
    plan = plan_reset(["a"], False, given)
    assert (plan.method, plan.stops.services) == (method, services)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (situation(Card(virtual_mode=2)), "vGPU"),
        (situation(Card(), "vgpu-manager"), "never stopped"),
        (situation(Card(), "imex", RunBy.ROOT), "not run by systemd"),
        (situation(Card(is_sick=True), "persistenced", RunBy.DRIVER_CONTAINER), "driver container"),
        (situation(Card(), switches=Switches.AMPERE, has_guests=True), "virtual machines"),
        (situation(Card(has_links=True), smi_obstacle="there is none"), "there is none"),
    ],
)
def test_a_reset_that_has_no_way_is_refused(given, why):
    with pytest.raises(Refusal, match=why):
        plan_reset(["a"], False, given)


def test_a_tree_of_files_never_gets_this_machines_programs(tmp_path):
    assert Tools(tmp_path, tmp_path / "lock").find("true") is None
    words = [sys.executable, "-m", "hostengine.programs.host_tool", tmp_path, 1, tmp_path / "lock", ".", "bin/true"]
    assert "No such file" in run(words, exits=1).stderr

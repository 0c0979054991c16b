"""What a repair asks of Slurm, tried on a real one."""

import asyncio
import os
import time

import psutil
import pytest

from hostengine.schedulers.scheduler import Card, DrainedBy, NodeState, SchedulerError
from hostengine.schedulers.slurm import Slurm, commands
from tests.harness import until
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

pytestmark = MARKS

FAULT = "GPU 1: XID 79"
REASON = f"hostengine: {FAULT} [automatic]"


class Node:
    """The scheduler's methods, each run to its end."""

    def __init__(self, name):
        self._slurm = Slurm(name)

    def __getattr__(self, method):
        return lambda *arguments: asyncio.run(getattr(self._slurm, method)(*arguments))


n1, n2, n3 = Node("n1"), Node("n2"), Node("n3")


@pytest.fixture
def start(slurm_cluster):  # noqa: F811
    return slurm_cluster


@pytest.fixture
def slurm(start):
    return start()


def next_second():
    """Slurm's times are whole seconds."""
    now = int(time.time())
    until(lambda: time.time() > now + 1.05)


def test_a_drain_stops_new_jobs_and_lets_the_running_one_end(slurm):
    job = slurm.start_job("--gres=gpu:1")
    assert n1.state() == NodeState(DrainedBy.NOBODY, "", [f"job {job}"])
    n1.drain(FAULT)
    n1.drain(FAULT)
    assert n1.state() == NodeState(DrainedBy.ENGINE, REASON, [f"job {job}"])
    waiting = slurm.submit("true")
    slurm.end_job(job)
    until(lambda: n1.state().work, [])
    assert (slurm.job_state(job), slurm.job_state(waiting)) == ("COMPLETED", "PENDING")
    n1.resume()
    n1.resume()
    until(lambda: slurm.job_state(waiting), "COMPLETED")
    assert n1.state()[:2] == (DrainedBy.NOBODY, "")


def test_a_reason_stays_text(slurm):
    for text, shown in {
        '"$(touch x)" `id`; state=resume|%s\\': '"$(touch x)" `id`; state=resume|%s\\',
        "a\nb\x00c\x1ed\x1b \udc80é": "a b c d é",
        "x [automatic, since 1999-01-01T00:00:00Z]": "x (automatic, since 1999-01-01T00:00:00Z)",
        "é" * 1000: "é" * 78 + "...",
        "": "",
    }.items():
        n1.drain(text)
        assert n1.state()[:2] == (DrainedBy.ENGINE, f"hostengine: {shown} [automatic]")
        n1.resume()


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_an_operators_drain_is_kept(slurm, is_first):
    for state, reason in [
        ("drain", "fans"),
        ("down", "fans"),
        ("fail", "fans"),
        ("drain", f"{REASON} keep it out"),
        ("drain", "hostengine: is being upgraded"),
        ("drain", "two\nlines|with a bar"),
    ]:
        if not is_first:
            n1.drain(FAULT)
        slurm.update(state=state, reason=reason)
        n1.drain(FAULT)
        with pytest.raises(SchedulerError, match="the engine has not drained it"):
            n1.reboot(FAULT)
        n1.resume()
        assert n1.state() == NodeState(DrainedBy.OTHER, reason, [])
        assert n1.cluster().drained == []
        assert state.upper() in slurm.state()
        slurm.update(state="resume")
    assert slurm.reboots == 0


def test_a_failed_prolog_keeps_its_drain(start):
    slurm = start(Prolog="/bin/false")
    slurm.submit("true")
    until(slurm.reason, "Prolog error")
    n1.drain(FAULT)
    n1.resume()
    assert n1.state()[:2] == (DrainedBy.OTHER, "Prolog error")


@pytest.mark.parametrize("return_to_service", [0, 2])
def test_the_node_is_still_the_engines_after_its_reboot(start, return_to_service):
    slurm = start(ReturnToService=return_to_service)
    n1.drain(FAULT)
    n1.reboot("no reboot issued so far")
    n1.reboot("no reboot issued so far")
    until(lambda: slurm.reboots)
    n1.reboot("no reboot issued so far")
    n1.cancel_reboot()
    with pytest.raises(SchedulerError, match="still waiting for n1 to reboot"):
        n1.resume()
    assert n1.cluster().drained == ["n1"]
    slurm.boot()
    until(slurm.state, {"IDLE", "DRAIN"})
    assert n1.state().drained_by is DrainedBy.ENGINE
    n1.cancel_reboot()
    assert slurm.reason().endswith("Z]")
    n1.resume()
    until(slurm.state, {"IDLE"})
    assert slurm.reboots == 1


def test_an_operators_drain_during_the_reboot_outlasts_it(slurm):
    n1.drain(FAULT)
    n1.reboot(FAULT)
    until(lambda: slurm.reboots)
    slurm.update(state="drain", reason="fans")
    slurm.boot()
    n1.resume()
    assert (slurm.state(), slurm.reason()) == ({"IDLE", "DRAIN"}, "fans")


def test_a_node_returns_from_a_boot_that_outlasted_resume_timeout(start):
    slurm = start(ResumeTimeout=1)
    n1.drain(FAULT)
    n1.reboot(FAULT)
    until(lambda: "reboot timed out" in slurm.reason(), seconds=60, pause_s=0.5)
    slurm.boot()
    assert n1.state().drained_by is DrainedBy.ENGINE
    n1.drain(FAULT)
    assert slurm.state() >= {"DOWN", "DRAIN"}
    n1.resume()
    until(slurm.state, {"IDLE"})


def test_an_unexpected_reboot_is_undone_only_within_the_engines_drain(start):
    slurm = start(nodes=2)
    n1.drain(FAULT)
    next_second()
    for node in slurm.nodes:
        slurm.boot(node)
    assert n2.state()[:2] == (DrainedBy.OTHER, "Node unexpectedly rebooted")
    assert n1.state()[:2] == (DrainedBy.ENGINE, REASON)
    n1.resume()
    n2.resume()
    until(slurm.state, {"IDLE"})
    assert "DOWN" in slurm.state("n2")


def test_a_node_that_did_not_respond_is_drained_before_it_returns_to_service(start):
    slurm = start(ReturnToService=1)
    slurm.update(state="down", reason="Not responding")
    n1.drain(FAULT)
    assert n1.state()[:2] == (DrainedBy.ENGINE, REASON)


def test_only_the_engines_own_request_for_a_reboot_is_taken_back(slurm):
    slurm.start_job()  # Slurm holds a reboot back while it runs.
    for take_back in (n1.cancel_reboot, n1.resume):
        n1.drain(FAULT)
        n1.reboot(FAULT)
        n1.drain("another fault")
        assert "REBOOT_REQUESTED" in slurm.state()
        take_back()
        assert "REBOOT_REQUESTED" not in slurm.state()
    n1.drain(FAULT)
    slurm.run("scontrol", "reboot", "n1")
    n1.cancel_reboot()
    n1.resume()
    assert slurm.state() & {"DRAIN", "REBOOT_REQUESTED"} == {"REBOOT_REQUESTED"}


def test_an_operators_request_after_a_cancelled_one_is_kept(slurm):
    slurm.start_job()
    n1.drain(FAULT)
    n1.reboot(FAULT)
    n1.cancel_reboot()
    slurm.run("scontrol", "reboot", "n1")
    n1.resume()
    assert "REBOOT_REQUESTED" in slurm.state()


def test_a_reboot_without_a_program_is_an_error(start):
    slurm = start(RebootProgram=None)
    n1.drain(FAULT)
    with pytest.raises(SchedulerError, match="RebootProgram isn't defined"):
        n1.reboot(FAULT)
    assert slurm.reason() == REASON


def test_a_node_that_lacks_a_gpu_for_slurm_says_what_to_do(slurm):
    n1.drain(FAULT)
    gres = slurm.folder / "gres.conf"
    gres.write_text(gres.read_text().splitlines()[0])
    slurm.kill("n1")
    slurm.start_node()
    until(lambda: "INVALID_REG" in slurm.state())
    with pytest.raises(SchedulerError, match="restart slurmd"):
        n1.resume()


def test_suspended_configuring_and_completing_jobs_are_work(start, tmp_path):
    hook = tmp_path / "hook"
    hook.write_text(f"#!/bin/sh\nwhile [ -e {tmp_path}/$SLURM_SCRIPT_CONTEXT ]; do sleep 0.1; done\n")
    hook.chmod(0o755)
    slurm = start(PrologSlurmctld=hook, Epilog=hook)
    for context in ("prolog_slurmctld", "epilog_slurmd"):
        (tmp_path / context).touch()
    job = slurm.submit("touch started; sleep 600")
    until(lambda: slurm.job_state(job), "CONFIGURING")
    assert n1.state().work == [f"job {job}"]
    (tmp_path / "prolog_slurmctld").unlink()
    until((slurm.folder / "jobs/started").exists)
    slurm.run("scontrol", "suspend", job)
    assert slurm.state() == {"IDLE"}
    assert n1.state().work == [f"job {job}"]
    slurm.run("scancel", job)
    until(lambda: slurm.job_state(job), "COMPLETING")
    assert n1.state().work == [f"job {job}"]
    assert n1.evict() == []
    (tmp_path / "epilog_slurmd").unlink()
    until(lambda: n1.state().work, [])
    assert slurm.job_state(job) == "CANCELLED"


def test_eviction_requeues_what_allows_it_and_only_on_this_node(start):
    slurm = start(nodes=2, lines=["PartitionName=hidden Nodes=n1 Hidden=YES"])
    array = slurm.submit("sleep 600", "--array=0-1", "--cpus-per-task=5")
    until(lambda: slurm.job_state(array).split(), ["RUNNING"] * 2)
    # The last task has the id of the whole array.
    here = slurm.run("squeue", "--noheader", f"--jobs={array}_1", "--format=%N")
    slurm.run("scontrol", "update", "partitionname=hidden", f"nodes={here}")
    stays = slurm.start_job("--no-requeue", "--partition=hidden")
    node = Node(here)
    node.drain(FAULT)
    (remaining,) = node.evict()
    assert remaining.startswith(f"job {stays}: ")
    assert "disabled" in remaining
    until(lambda: node.state().work, [f"job {stays}"])
    assert [slurm.job_state(f"{array}_{task}") for task in (0, 1)] == ["RUNNING", "PENDING"]


def test_a_heterogeneous_job_is_requeued_whole(start):
    slurm = start(nodes=2, SchedulerParameters="bf_interval=1")
    job = slurm.submit("sleep 600", "--nodelist=n1", ":", "--nodelist=n2")
    until(lambda: n2.state().work, [f"job {job}+1"])
    n2.drain(FAULT)
    assert n2.evict() == []
    until(lambda: slurm.job_state(job).split(), ["PENDING"] * 2)


def test_the_count_has_each_present_gpu_node_once(start):
    lines = [
        "NodeName=hidden NodeAddr=127.0.0.1 Port=1 Gres=gpu:2",
        "NodeName=cpu NodeAddr=127.0.0.1 Port=2",
        "NodeName=cloud NodeAddr=127.0.0.1 Port=3 Gres=gpu:2 State=CLOUD",
        "NodeName=future NodeAddr=127.0.0.1 Port=4 Gres=gpu:2 State=FUTURE",
        "PartitionName=second Nodes=n1,cpu,cloud,future",
        "PartitionName=hidden Nodes=n1,hidden Hidden=YES",
    ]
    power = {"SuspendProgram": "/bin/true", "ResumeProgram": "/bin/true", "SuspendTime": 3600}
    slurm = start(nodes=2, lines=lines, PrivateData="cloud", **power)
    assert "POWERED_DOWN" in slurm.state("cloud")
    assert n1.cluster() == (3, [])
    n1.drain(FAULT)
    assert n2.cluster() == (3, ["n1"])


def test_all_nodes_count_where_slurm_knows_no_gpu(start):
    start(nodes=2, gpus=0)
    assert n1.cluster() == (2, [])


def test_a_node_keeps_its_place_through_a_new_reason_and_a_reboot(start):
    slurm = start(nodes=3)
    for node in (n3, n2, n1):
        node.drain(FAULT)
        next_second()
    n3.drain("another fault")
    n2.reboot(FAULT)
    until(lambda: slurm.reboots)
    assert slurm.reason("n3").startswith("hostengine: another fault [automatic, since 20")
    assert n1.cluster() == (3, ["n3", "n2", "n1"])


def test_the_environment_changes_no_answer(slurm, monkeypatch):
    job = slurm.start_job()
    for name, value in {
        "SQUEUE_USERS": "nobody",
        "SQUEUE_STATES": "pending",
        "SQUEUE_FORMAT2": "name",
        "SINFO_PARTITION": "other",
        "SINFO_FORMAT": "%P",
        "SLURM_CLUSTERS": "other",
        "SLURM_TIME_FORMAT": "relative",
        "TZ": "Asia/Kolkata",
    }.items():
        monkeypatch.setenv(name, value)
    n1.drain(FAULT)
    assert n1.state() == NodeState(DrainedBy.ENGINE, REASON, [f"job {job}"])
    assert n1.cluster() == (1, ["n1"])


def test_a_name_that_is_not_one_nodes_changes_nothing(start):
    slurm = start(nodes=2)
    for name in ("n9", "n[1-2]", "n1,n2", "ALL", "", "--help"):
        with pytest.raises(SchedulerError):
            Node(name).drain(FAULT)
    assert slurm.state("n1") == slurm.state("n2") == {"IDLE"}


def test_a_controller_that_is_down_is_an_error_and_keeps_the_drain(start):
    slurm = start(MessageTimeout=5)
    n1.drain(FAULT)
    slurm.run("scontrol", "shutdown", "slurmctld")
    until(lambda: not slurm.processes("slurmctld"))
    slurm.kill("slurmctld")
    for ask in (n1.state, n1.evict):
        with pytest.raises(SchedulerError, match="Unable to contact slurm controller"):
            ask()
    slurm.start_controller()
    assert n1.state()[:2] == (DrainedBy.ENGINE, REASON)


def test_a_frozen_controller_is_an_error_at_the_deadline(start, monkeypatch):
    slurm = start(MessageTimeout=100)  # So sinfo ends only if it is killed.
    monkeypatch.setattr(commands, "DEADLINE_S", 0.5)
    for process in slurm.processes("slurmctld"):
        process.suspend()
    daemons = psutil.Process().children()

    async def drain():
        with pytest.raises(SchedulerError, match=r"sinfo did not answer within 0\.5 s"):
            await Slurm("n1").drain(FAULT)
        await asyncio.to_thread(until, lambda: set(psutil.Process().children()) <= set(daemons))

    asyncio.run(drain())


@pytest.mark.parametrize("program", ["sinfo", "squeue"])
def test_an_answer_that_cannot_be_read_is_never_an_idle_node(slurm, monkeypatch, program):
    monkeypatch.setenv("PATH", f"{slurm.folder}:{os.environ['PATH']}")
    for script in ("true", "echo Welcome", r"printf 'JOBID|STATE\n12\n'", r"printf 'n1|idle\036\n'", r"printf '\377'"):
        slurm.script(program, script)
        with pytest.raises(SchedulerError, match=r"cannot be read|no partition"):
            n1.state()


def test_a_busy_node_whose_jobs_are_hidden_has_work(slurm, monkeypatch):
    slurm.start_job()
    monkeypatch.setenv("PATH", f"{slurm.folder}:{os.environ['PATH']}")
    slurm.script("squeue", "echo 'JOBID|STATE'")
    assert n1.state().work == ["a job that squeue does not show"]


def test_missing_commands_are_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SchedulerError, match="sinfo cannot be run: No such file"):
        n1.cluster()


def test_slurm_cannot_leave_out_one_gpu(slurm):
    slurm.run("scontrol", "update", "nodename=n1", "gres=gpu:1", exits=1)
    assert "only whole nodes" in n1.exclude([Card("0000:1a:00.0", None, 1)], FAULT)
    assert n1.exclude([], "") is None

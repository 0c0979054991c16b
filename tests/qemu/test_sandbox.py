"""What a repair has to do on the host, from within the unit's sandbox."""

import pytest

from tests.qemu.guest import ALL_OK, until

pytestmark = pytest.mark.qemu

SLURM_CONF = """
ClusterName=test
SlurmctldHost=guest
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
NodeName=guest
PartitionName=main Nodes=guest Default=YES
"""
# The shipped unit, with another command.
PROBE = """
[Service]
Type=oneshot
Restart=no
WatchdogSec=0
RuntimeDirectory=
ExecStart=
ExecStart=/opt/hostengine/bin/python /run/probe.py
"""
ASK_KURED = """
from pathlib import Path
from hostengine.schedulers.kubernetes import sentinel
from hostengine.schedulers.kubernetes.settings import KubernetesSettings

sentinel.create(Path(KubernetesSettings().reboot_sentinel), "a test")
"""


@pytest.fixture
def slurm(guest):
    """Debian's own units. Gives the node's state and reason."""

    def node():
        return guest.run("sinfo --noheader --format '%T %E'", exits=None)

    guest.write("/etc/slurm/slurm.conf", SLURM_CONF)
    guest.run("systemctl start munge slurmctld slurmd")
    try:
        until(node, "idle none")
        yield node
    finally:
        guest.run("systemctl stop slurmd slurmctld munge")


def test_a_reset_stops_the_daemon_that_holds_the_gpu_and_starts_it_again(guest):
    guest.run("systemctl start nvidia-persistenced")
    try:
        pid = guest.unit("MainPID", "nvidia-persistenced")
        assert [holder["pid"] for holder in guest.get("gpus/1/holders")] == [int(pid)]
        assert "is reset" in guest.run("dcgmi_py set --reset 1")
        assert guest.unit("MainPID", "nvidia-persistenced") not in (pid, "0")
    finally:
        guest.run("systemctl stop nvidia-persistenced")


def test_an_xid_drains_the_node_in_slurm_until_it_is_reset(guest, slurm):
    with guest.engine_with("--scheduler slurm --repair drain"):
        guest.raise_xid(1, 48)
        until(lambda: slurm().startswith("drained hostengine: "))
        guest.run("dcgmi_py set --reset 1")
        until(guest.states, ALL_OK)


def test_the_file_that_asks_kured_for_a_reboot_can_be_written(guest):
    guest.run("cp /etc/systemd/system/hostengine.service /run/systemd/system/probe.service")
    guest.run("mkdir -p /run/systemd/system/probe.service.d")
    guest.write("/run/systemd/system/probe.service.d/command.conf", PROBE)
    guest.write("/run/probe.py", ASK_KURED)
    guest.run("systemctl start probe")
    assert guest.run("cat /var/run/reboot-required; rm /var/run/reboot-required") == "hostengine: a test"

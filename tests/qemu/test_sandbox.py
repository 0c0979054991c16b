"""What a repair has to do on the host, from within the unit's sandbox."""

import pytest

from tests.qemu.guest import until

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
# Slurm has getaddrinfo refuse every name on a host whose only address is 127.0.0.1.
SECOND_ADDRESS = "[Match]\nName=lo\n[Network]\nAddress=127.0.0.2/8\n"


@pytest.fixture
def slurm(guest):
    """Debian's own units. Gives the node's state and reason."""

    def node():
        return guest.run("sinfo --noheader --format '%T %E'", exits=None)

    guest.write("/etc/systemd/network/lo.network", SECOND_ADDRESS)
    guest.run("systemctl start systemd-networkd")
    until(lambda: "127.0.0.2" in guest.run("cat /proc/net/fib_trie"))
    guest.write("/etc/slurm/slurm.conf", SLURM_CONF)
    guest.run("systemctl restart munge slurmctld slurmd")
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


def test_an_xid_takes_the_node_out_of_slurm_and_a_reset_returns_it(guest, slurm):
    guest.write("/etc/hostengine.yaml", "repair: {diagnostic_level: 1}")  # The guest has no CUDA.
    with guest.engine_with("--scheduler slurm --repair reset --config /etc/hostengine.yaml"):
        resets = len(guest.events("gpu_reset"))
        guest.raise_xid(1, 48)
        until(lambda: slurm().startswith("drained hostengine: "))
        until(lambda: {each["state"] for each in guest.get("repairs")} <= {"done", "failed"})
        assert "has passed" in guest.run("dcgmi_py repair explain")
        until(slurm, "idle none")
        assert len(guest.events("gpu_reset")) == resets + 1

"""A real Slurm on loopback, with its own key, sockets and folders. It reads nothing of the machine's own Slurm.

A test module imports the fixture `slurm_cluster`, and sets `pytestmark = MARKS`.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests.harness import can_unshare, free_address, needs, run, until

# Slurm listens on the address of the host's name, so each daemon gets the name localhost. Its own pids make
# all that it has started end with it, as on a node that goes down.
NAMESPACES = ("--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
AS_LOCALHOST = ("sh", "-c", 'hostname localhost && "$@" & wait', "sh")
ENDS_WITH_TESTS = ("setpriv", "--pdeathsig", "KILL")  # Also when pytest is killed.

MARKS = [
    pytest.mark.schedulers,
    *map(needs, ("munged", "slurmctld", "slurmd", "scontrol")),
    pytest.mark.skipif(not can_unshare(*NAMESPACES), reason="needs root, and private namespaces"),
]


class SlurmCluster:
    """Nodes n1, n2 and so on, in the partition `main`. `settings` are keys of slurm.conf, and None leaves one out."""

    def __init__(self, folder, nodes=1, gpus=2, lines=(), **settings):
        self.folder = folder
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.conf = folder / "slurm.conf"
        self._daemons = {}
        for name in ("dev", "state", "spool", "jobs"):
            (folder / name).mkdir()
        self._write_gres(gpus)
        self._write_conf(gpus, lines, settings)

    def _write_gres(self, gpus):
        files = [self.folder / f"dev/nvidia{minor}" for minor in range(gpus)]
        for file in files:
            file.symlink_to("/dev/null")
        (self.folder / "gres.conf").write_text("".join(f"Name=gpu File={file}\n" for file in files))
        # slurmd always loads a cgroup plugin. This one does nothing until another plugin uses it, and none does.
        (self.folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.folder}/cgroup\n")

    def _write_conf(self, gpus, lines, settings):
        folder = self.folder
        defaults = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.sock",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool/%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmctldLogFile": folder / "slurmctld.log",
            "SlurmdLogFile": folder / "%n.log",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "JobAcctGatherType": "jobacct_gather/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "SlurmdParameters": "config_overrides",
            "GresTypes": "gpu",
            "RebootProgram": self.script("reboot", f"echo asked >> {folder}/reboots"),
        }
        gres = f"Gres=gpu:{gpus}" if gpus else ""
        text = [f"{key}={value}" for key, value in (defaults | settings).items() if value is not None]
        text += [f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs=8 {gres}" for node in self.nodes]
        text += [f"PartitionName=main Nodes={','.join(self.nodes)} Default=YES", *lines, ""]
        self.conf.write_text("\n".join(text))

    def script(self, name, text):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    @property
    def environment(self):
        return {"PATH": os.environ["PATH"], "SLURM_CONF": str(self.conf)}

    def start(self):
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        self._spawn("munged", "munged", "--foreground", "--force", f"--socket={self.folder}/munge.sock", *files)
        until((self.folder / "munge.sock").exists)
        self.start_controller()
        for node in self.nodes:
            self.start_node(node)
        for node in self.nodes:
            until(lambda node=node: self.state(node), {"IDLE"})
        return self

    def start_controller(self):
        self._spawn("slurmctld", "slurmctld", "-D")
        until(lambda: "is UP" in subprocess.run(["scontrol", "ping"], **self._quietly).stdout)

    @property
    def _quietly(self):
        return {"env": self.environment, "capture_output": True, "text": True}

    def start_node(self, node="n1", has_rebooted=False):
        self._spawn(node, "slurmd", "-D", "-N", node, *(["-b"] if has_rebooted else []))

    def boot(self, node="n1"):
        """Ends the node's slurmd and its jobs, and starts one that tells the controller of a new boot."""

        def is_accepted():
            before = self.node(node, "BootTime")
            self.kill(node)
            self.start_node(node, has_rebooted=True)
            until(lambda: self.node(node, "BootTime") not in (before, "None"))
            return "REBOOT_ISSUED" not in self.state(node)

        until(is_accepted, seconds=90)  # Slurm counts whole seconds, and may date a quick boot before its request.

    def _spawn(self, name, program, *arguments):
        words = [*ENDS_WITH_TESTS, "unshare", *NAMESPACES, *AS_LOCALHOST, shutil.which(program), *arguments]
        with (self.folder / f"{name}.out").open("a") as out:
            self._daemons[name] = psutil.Popen(
                words, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )

    def processes(self, name):
        """Those of `munged`, `slurmctld` or a node."""
        return self._daemons[name].children(recursive=True)

    def kill(self, name):
        """The first process of a pid namespace takes all others with it, and is reaped only after them."""
        daemon = self._daemons.pop(name)
        for process in daemon.children() or [daemon]:
            process.kill()
        daemon.wait()

    def stop(self):
        for name in reversed(list(self._daemons)):
            self.kill(name)

    def run(self, *words, exits=0):
        return run(words, exits, env=self.environment, cwd=self.folder / "jobs").stdout.strip()

    def update(self, node="n1", **values):
        """As an operator does: `update(state="drain", reason="fans")`."""
        self.run("scontrol", "update", f"nodename={node}", *(f"{key}={value}" for key, value in values.items()))

    def node(self, node, key):
        """One word of `scontrol show node`."""
        words = self.run("scontrol", "show", "node", node).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{key}="))

    def state(self, node="n1"):
        """Such as {"IDLE", "DRAIN"}."""
        return set(self.node(node, "State").split("+"))

    def reason(self, node="n1"):
        """It is `none` if there is none."""
        return self.run("sinfo", "--noheader", f"--nodes={node}", "--format=%E")

    @property
    def reboots(self):
        """How often a slurmd has run the RebootProgram."""
        marks = self.folder / "reboots"
        return len(marks.read_text().split()) if marks.exists() else 0

    def submit(self, script, *flags):
        """Returns the job's id. The job runs in the folder `jobs`."""
        return self.run("sbatch", "--parsable", *flags, f"--wrap={script}")

    def job_state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def start_job(self, *flags):
        """Returns the id of a running job, which goes on until `end_job`."""
        wait = "until [ -e $SLURM_JOB_ID.end ]; do sleep 0.1; done"
        job = self.submit(f"touch $SLURM_JOB_ID.started; {wait}", *flags)
        until((self.folder / f"jobs/{job}.started").exists)
        return job

    def end_job(self, job):
        (self.folder / f"jobs/{job}.end").touch()


def free_port():
    return free_address().partition(":")[2]


@pytest.fixture
def slurm_cluster(tmp_path_factory, monkeypatch):
    """Starts a cluster. SLURM_CONF then names it, for this process and for the engines that it starts."""
    with ExitStack() as stack:

        def start(**options):
            cluster = SlurmCluster(tmp_path_factory.mktemp("slurm"), **options)  # A socket's path must be short.
            stack.callback(cluster.stop)
            monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
            return cluster.start()

        yield start

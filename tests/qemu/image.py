"""Builds the guest's disk from Debian's packages, in a cache folder. It needs root, and redoes only what changed."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.host import compile_nvml
from tests.harness import PROJECT

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hostengine-qemu"
ROOT = CACHE / "root"
DISK = CACHE / "disk.img"
KERNEL = ROOT / "vmlinuz"
INITRAMFS = ROOT / "initrd.img"

RELEASE = "bookworm"
PYTHON = "3.11"  # That release's.
PACKAGES = (
    "systemd-sysv udev dbus kmod procps curl python3-venv linux-image-amd64 linux-headers-amd64 make gcc libc6-dev "
    "munge slurmctld slurmd slurm-client"
)
DRIVER = "580.95.05"  # As in driver/nvidia.c.
VENV = ROOT / "opt/hostengine"
CHECKOUT = "/srv/checkout"  # As in files/etc/fstab.


def build():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    sources = [*sorted(HERE.glob("driver/*")), *sorted(HERE.glob("files/**/*")), PROJECT / "benchmarks/nvml.c"]
    steps = {
        _bootstrap: RELEASE,
        _install_packages: PACKAGES,
        lambda: _install_engine(project): (project["dependencies"], project["scripts"]),
        _make_disk: [path.read_bytes() for path in sources if path.is_file()],
    }
    CACHE.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    for number, (step, inputs) in enumerate(steps.items()):
        digest.update(repr(inputs).encode())  # So a change also redoes the steps after it.
        stamp = CACHE / f"step-{number}"
        if not stamp.exists() or stamp.read_text() != digest.hexdigest():
            stamp.unlink(missing_ok=True)
            step()
            stamp.write_text(digest.hexdigest())
    # The guest cannot write to the checkout, and would compile it anew at each start.
    _run(sys.executable, "-m", "compileall", "-q", PROJECT / "hostengine", PROJECT / "dcgmi_py")


def _bootstrap():
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        sys.exit("apt knows no mirror of Debian: run apt-get update")
    shutil.rmtree(ROOT, ignore_errors=True)
    _run("unshare", "--mount", "debootstrap", "--variant=minbase", RELEASE, ROOT, mirrors[0])
    _write_program(ROOT / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n")  # Packages start no service here.


def _install_packages():
    _in_guest(f"DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends {PACKAGES}; apt-get clean")


def _install_engine(project):
    """Only its dependencies are on the disk. Its own code is read from the checkout."""
    _in_guest("python3 -m venv --clear --without-pip /opt/hostengine")
    packages = VENV / f"lib/python{PYTHON}/site-packages"
    target = ("--target", packages, "--python-version", PYTHON, "--only-binary", ":all:")
    _run(sys.executable, "-m", "pip", "install", "--quiet", *target, *project["dependencies"])
    (packages / "checkout.pth").write_text(CHECKOUT)
    for name, entry in project["scripts"].items():
        module, function = entry.split(":")
        text = f"#!/opt/hostengine/bin/python\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"
        _write_program(VENV / "bin" / name, text)
    _in_guest("ln -sf /opt/hostengine/bin/dcgmi_py /usr/local/bin/")


def _make_disk():
    shutil.copytree(HERE / "files", ROOT, dirs_exist_ok=True)
    shutil.copytree(HERE / "driver", ROOT / "usr/src/driver", dirs_exist_ok=True)
    compile_nvml(ROOT / "usr/src/driver", 0, is_hgx=False, source=HERE / "driver/nvml.c")
    kernel = KERNEL.readlink().name.removeprefix("vmlinuz-")
    _in_guest(f"""
        make -C /lib/modules/{kernel}/build M=/usr/src/driver modules
        install -D -t /lib/modules/{kernel}/extra /usr/src/driver/*.ko
        depmod {kernel}
        cp /usr/src/driver/libnvidia-ml.so.1 /usr/lib/libnvidia-ml.so.{DRIVER}
        ln -sf libnvidia-ml.so.{DRIVER} /usr/lib/libnvidia-ml.so.1
        update-initramfs -u
        systemctl enable test-agent
        systemctl disable munge slurmctld slurmd
        systemctl mask getty.target apt-daily.timer apt-daily-upgrade.timer
    """)
    DISK.unlink(missing_ok=True)
    _run("mke2fs", "-q", "-t", "ext4", "-d", ROOT, DISK, "3G")


def _in_guest(script):
    """The folder has no /sys, so nothing there can reach this machine's devices."""
    _run("chroot", ROOT, "sh", "-ec", script)


def _write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def _run(*words):
    subprocess.run(words, check=True)

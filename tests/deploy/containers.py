"""Makes the mounts of a shipped container, as Kubernetes and Docker before 25 do, and prints what can be seen in it.

It runs under `unshare -rm`. The host, and both of the /sys folders, are file systems in memory.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.harness import PROJECT, run, until

PERSISTENCED = "/var/run/nvidia-persistenced/socket"
CONTROLS = ("bus/pci/devices", "bus/pci/drivers/nvidia", "devices/pci0000:00")


class Mount(NamedTuple):
    target: str
    source: Path
    is_read_only: bool
    follows_host: bool


def compose_mounts(host):
    service = yaml.safe_load((PROJECT / "deploy/compose.yaml").read_text())["services"]["hostengine"]
    for volume in service["volumes"]:
        source, target, *options = re.sub(r"\$\{\w+:-(\w+)}", r"\1", volume).replace(",", ":").split(":")
        is_read_only = "ro" in options and target != "/sys"  # Docker's rule for a privileged container.
        yield Mount(target, host / source.lstrip("/"), is_read_only, "rslave" in options)


def pod_mounts(pod, container, host):
    sources = {volume["name"]: volume.get("hostPath", {}).get("path", "/pod") for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        source = host / sources[mount["name"]].lstrip("/")
        yield Mount(mount["mountPath"], source, mount.get("readOnly", False), "mountPropagation" in mount)


def mount_tmpfs(folder):
    folder.mkdir(parents=True, exist_ok=True)
    run(["mount", "-t", "tmpfs", "--make-shared", "none", folder])


def make_root(root):
    for folder in (root, root / "sys", root / "run"):
        mount_tmpfs(folder)
    for name in CONTROLS:
        (root / "sys" / name).mkdir(parents=True)
    (root / "var").mkdir()
    (root / "var/run").symlink_to("/run")
    return root


def make_container(root, mounts):
    make_root(root)
    programs = [Mount(name, Path(name), False, False) for name in ("/usr", "/bin", "/lib", "/lib64")]
    mounts = sorted([*mounts, *(each for each in programs if each.source.exists())])
    for mount in mounts:
        mount.source.mkdir(parents=True, exist_ok=True)
    for mount in mounts:
        target = root / mount.target.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        run(["mount", "--rbind", "--make-rslave" if mount.follows_host else "--make-rprivate", mount.source, target])
        if mount.is_read_only:
            run(["mount", "-o", "remount,bind,ro", target])
    return root


@contextmanager
def inside(root):
    os.chdir("/")
    os.chroot(root)
    try:
        yield
    finally:
        os.chroot(".")


def connects(root, path):
    with inside(root), socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(path) == 0


@contextmanager
def listening(root, path):
    with socket.socket(socket.AF_UNIX) as server:
        with inside(root):
            Path(path).parent.mkdir(exist_ok=True)
            server.bind(path)
        server.listen()
        yield
    with inside(root):
        os.unlink(path)


def see_persistenced(driver_root, container):
    """Raises if NVML could not reach the daemon. The daemon removes its folder when it stops."""
    with listening(driver_root, PERSISTENCED):
        until(lambda: connects(container, PERSISTENCED), seconds=20)
    (driver_root / "run/nvidia-persistenced").rmdir()


def start_pod(folder, host, cleanup):
    """Its DaemonSet is the first document on stdin."""
    manifest = next(yaml.safe_load_all(sys.stdin))
    pod = manifest["spec"]["template"]["spec"]
    roots = [make_container(folder / each["name"], pod_mounts(pod, each, host)) for each in pod["containers"]]
    words = ["unshare", f"--root={roots[1]}", *pod["containers"][1]["command"]]
    linker = subprocess.Popen(words, stdout=subprocess.DEVNULL, start_new_session=True)
    cleanup.callback(os.killpg, linker.pid, signal.SIGKILL)
    return roots[0]


def main(kind, folder):
    host = make_root(folder / "host")
    with ExitStack() as cleanup:
        if kind == "compose":
            container = make_container(folder / "container", compose_mounts(host))
        else:
            container = start_pod(folder, host, cleanup)
        controls = [f"{root}/{name}" for root in ("sys", "host/sys") for name in CONTROLS]
        seen = {"writable": [name for name in controls if os.access(container / name, os.W_OK)]}
        seen["persistenced_before_it_runs"] = connects(container, PERSISTENCED)
        for _ in range(2):
            see_persistenced(host, container)
        if kind == "kubernetes":
            see_persistenced(make_root(host / "run/nvidia/driver"), container)
        with listening(container, "/run/hostengine/socket"):
            seen["api_on_the_host"] = connects(host, "/run/hostengine/socket")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

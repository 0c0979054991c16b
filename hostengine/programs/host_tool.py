"""Becomes the host's own systemctl or nvidia-smi: `HOST_ROOT ENGINE_PID LOCK FOLDER PROGRAM [ARGUMENT...]`.

FOLDER is the root that the program needs, below the host's, and PROGRAM its path below that.
It is not tied to the engine, since a reset should not be cut short, and the lock makes the next engine's commands wait
for it. systemd or a container's end may still kill it. The next engine then repeats a reset that Fabric Manager needs.
"""

import fcntl
import os
import sys
from pathlib import Path

from hostengine.programs import host_view
from hostengine.programs.files import PATH


def main(host_root: str, engine_pid: str, lock_path: str, folder: str, program: str, *arguments: str) -> None:
    lock = os.open(lock_path, os.O_RDONLY | os.O_CREAT, 0o600)
    os.set_inheritable(lock, True)
    fcntl.flock(lock, fcntl.LOCK_EX)
    root = Path(host_root)
    if os.path.lexists(root / "proc/self"):
        if host_view.is_separate(root, int(engine_pid)):
            host_view.enter()
            root = Path("/")
        if root / folder != Path("/"):
            os.chroot(root / folder)
        path = Path("/", program)
    else:  # A tree of files, such as the simulator's, has programs of its own.
        path = (root / folder / program).absolute()
    os.chdir("/")
    os.execve(path, [str(path), *arguments], {"PATH": PATH, "LC_ALL": "C"})


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (host_view.HostHidden, OSError) as error:
        sys.exit(f"cannot run it on the host: {error}")

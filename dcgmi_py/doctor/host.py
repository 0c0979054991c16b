"""The machine's files, under a root that need not be /."""

import os
from pathlib import Path

from dcgmi_py.bounded import read_bytes
from dcgmi_py.text import normalize

FILE_BYTES = 4 * 2**20
MAX_LINKS = 40
PROGRAMS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/usr/local/nvidia/toolkit")
_MULTIARCH = f"{os.uname().machine}-linux-gnu"
LIBRARIES = (f"/usr/lib/{_MULTIARCH}", "/usr/lib64", f"/lib/{_MULTIARCH}", "/lib64", "/usr/lib", "/lib")
PLATFORM_LIBRARIES = ("/usr/lib/wsl/lib", "/usr/lib/aarch64-linux-gnu/nvidia", "/usr/lib/aarch64-linux-gnu/tegra")
DRIVER_ROOTS = ("", "/run/nvidia/driver", "/usr/local/nvidia", "/run/opengl-driver")  # GPU Operator, GKE, NixOS.


class HostFiles:
    def __init__(self, root: str) -> None:
        self.root = Path(root).resolve()
        self.is_own = self.root == Path("/")
        self.is_simulated = not self.is_own and self.has("/world.json")
        is_pod = self.is_own and "KUBERNETES_SERVICE_HOST" in os.environ
        self.is_container = is_pod or self.has("/.dockerenv") or self.has("/run/.containerenv")

    def path(self, name: str) -> Path:
        """With links followed inside the root: /var/run and Debian's alternatives start with /."""
        here = self.root
        remaining = name.split("/")
        links = 0
        while remaining:
            part = remaining.pop(0)
            if part == "..":
                if here != self.root:
                    here = here.parent
            elif links < MAX_LINKS and os.path.islink(here / part):
                links += 1
                target = os.readlink(here / part)
                remaining = target.split("/") + remaining
                if target.startswith("/"):
                    here = self.root
            else:
                here /= part
        return here

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def text(self, name: str) -> str | None:
        try:
            return normalize(read_bytes(self.path(name), FILE_BYTES).decode(errors="replace")).strip()
        except (OSError, ValueError):
            return None

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except (OSError, ValueError):  # A name from a document may have a NUL.
            return []

    def program(self, name: str) -> Path | None:
        folders = [""] if "/" in name else [*self._search_path("PATH"), *PROGRAMS]
        paths = (self.path(f"{folder}/{name}") for folder in folders)
        return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)

    def has_program(self, name: str) -> bool:
        return self.program(name) is not None

    def library(self, soname: str) -> Path | None:
        folders = [*self._search_path("LD_LIBRARY_PATH"), *(root + name for root in DRIVER_ROOTS for name in LIBRARIES)]
        folders += PLATFORM_LIBRARIES
        return next(filter(os.path.isfile, (self.path(f"{folder}/{soname}") for folder in folders)), None)

    def _search_path(self, name: str) -> list[str]:
        """This process's search paths say nothing of another root."""
        if not self.is_own:
            return []
        return [folder for folder in os.environ.get(name, "").split(":") if folder.startswith("/")]

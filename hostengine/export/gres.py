"""Which of this node's GPUs Slurm has been given, from gres.conf."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dcgmi_py.text import read_text
from hostengine.export import ExportError

# The cache of a configless slurmd, two places that packages use, and that of a build from source.
FOLDERS = ("run/slurm/conf", "etc/slurm", "etc/slurm-llnl", "usr/local/etc")
MINORS = range(255)


def listed_minors(host_root: Path, hostname: str) -> frozenset[int] | None:
    """None if there is no such file, or it names no device file for this node."""
    for path in (host_root / folder / "gres.conf" for folder in FOLDERS):
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
            text = read_text(path, ExportError, errors="replace")  # Slurm does not mind the encoding either.
            return _minors_in(text, hostname) or None
    return None


@lru_cache(maxsize=1)
def _minors_in(text: str, hostname: str) -> frozenset[int]:
    """The file is read each second, and that of a large cluster has a line for each node."""
    lists = set(_device_files(text, hostname))
    return frozenset(minor for minor in MINORS if any(_is_in(f"/dev/nvidia{minor}", each) for each in lists))


def _device_files(text: str, hostname: str) -> Iterator[str]:
    names = (hostname, hostname.partition(".")[0])
    for line in re.sub(r"#.*", "", text).lower().replace("\\\n", " ").splitlines():
        given = dict(re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line))
        is_here = "nodename" not in given or any(_is_in(name.lower(), given["nodename"]) for name in names)
        if is_here and given.get("name") == "gpu" and "file" in given:
            yield given["file"]


def _is_in(name: str, hostlist: str) -> bool:
    """A list such as `a[01-04,7],b2`."""
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", entry)
        literals = parts[::2]
        brackets = parts[1::2]
        if not name.startswith(literals[0]):  # This spares most entries a pattern of their own.
            continue
        match = re.fullmatch("([0-9]+)".join(map(re.escape, literals)), name)
        if match and all(map(_is_in_ranges, map(int, match.groups()), brackets)):
            return True
    return False


def _is_in_ranges(number: int, ranges: str) -> bool:
    return any(int(low) <= number <= int(high or low) for low, high in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges))

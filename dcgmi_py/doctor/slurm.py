"""What slurm.conf must say for the shipped hooks to work."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from dcgmi_py.doctor.findings import DoctorFinding
from dcgmi_py.doctor.host import FILE_BYTES, HostFiles
from dcgmi_py.text import read_text

FOLDERS = ("/run/slurm/conf", "/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc")
HOOKS = ("prolog", "epilog", "healthcheckprogram")
IMPLY_ALLOC = {"alloc", "contain", "deferbatch", "forcerequeueonfail", "runinjob", "x11"}
REACH_DRAINED_NODES = {"any", "idle"}
INCLUDE_DEPTH = 5


def check(host: HostFiles) -> Iterator[DoctorFinding]:
    """It says nothing unless slurm.conf names one of the hooks."""
    paths = [f"{folder}/slurm.conf" for folder in FOLDERS]
    if host.is_own and os.environ.get("SLURM_CONF"):
        paths.insert(0, os.path.abspath(os.environ["SLURM_CONF"]))
    path = next(filter(host.has, paths), None)
    if path is None:
        return
    try:
        pairs = list(_settings_in(host, path, INCLUDE_DEPTH, set()))
    except ValueError as error:
        yield DoctorFinding("slurm", "warning", f"the hooks' settings were not checked: {error}", "Mend that file")
        return
    hooks = {key for key, value in pairs if key in HOOKS and _names_our_script(host, value)}
    if not hooks:
        return
    problems = list(_problems(hooks, {key: value.lower() for key, value in pairs}))
    for message, remedy in problems:
        yield DoctorFinding("slurm", "warning", message, f"{remedy} in {path}")
    if not problems:
        yield DoctorFinding("slurm", "ok", f"{path} has what the hooks need")


def _problems(hooks: set[str], settings: dict[str, str]) -> Iterator[tuple[str, str]]:
    flags = set(settings.get("prologflags", "").split(","))
    states = set(settings.get("healthchecknodestate", "any").split(",")) - {"cycle"}
    if "prolog" in hooks:
        if not flags & IMPLY_ALLOC:
            yield "a node runs the prolog only at a job's first step there, which may be never", "Set PrologFlags=Alloc"
        if settings.get("jobrequeue") == "0" and "forcerequeueonfail" not in flags:
            yield "a job that the prolog refuses is cancelled, unless it has --requeue", "Set JobRequeue=1"
        if "epilog" not in hooks:
            yield "nothing ends the labels and records that the prolog starts", "Name the shipped epilog as Epilog"
    never_resumed = "a node that a hook drains is resumed only by a repair or by hand"
    if "healthcheckprogram" not in hooks:
        yield never_resumed, "Name the shipped healthcheck as HealthCheckProgram"
    elif settings.get("healthcheckinterval", "0") == "0":
        yield never_resumed, "Set HealthCheckInterval=60"
    elif states and not states & REACH_DRAINED_NODES:
        yield never_resumed, "Set HealthCheckNodeState=ANY"


def _settings_in(host: HostFiles, path: str, depth: int, seen: set[Path]) -> Iterator[tuple[str, str]]:
    """Each file is read once, however often it is included. Raises ValueError."""
    file = host.path(path)
    if file in seen or not os.access(file, os.R_OK):
        return
    seen.add(file)
    text = re.sub(r"#.*", "", read_text(file, ValueError, FILE_BYTES, errors="replace")).replace("\\\n", "")
    for line in text.splitlines():
        included = re.match(r"\s*include\s+(\S+)", line, re.IGNORECASE)
        if included and depth:
            yield from _settings_in(host, os.path.join(os.path.dirname(path), included[1]), depth - 1, seen)
        for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line):
            yield key.lower(), value


def _names_our_script(host: HostFiles, pattern: str) -> bool:
    folder, name = os.path.split(pattern)
    scripts = (host.text(f"{folder}/{each}") or "" for each in host.names(folder) if fnmatch(each, name))
    return any("/etc/default/hostengine-slurm" in script for script in scripts)

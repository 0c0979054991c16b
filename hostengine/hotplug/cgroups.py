"""The Slurm job that a process's cgroups name."""

import re
from contextlib import suppress
from pathlib import Path

_JOB_ID = re.compile(r"/job_([0-9]+)(?=/|$)", re.MULTILINE)
# From Slurm 26.05 on, cgroup v2 has the job's SLUID in place of its id: an `s` and 13 digits of Crockford's base 32.
_STEP_BY_SLUID = re.compile(r"^0::(/.*?(?<=/)(s[0-9A-HJKMNP-TV-Z]{13})/step_[^/\n]+)", re.MULTILINE)
_STEP_DAEMON_TITLE = re.compile(rb"slurmstepd: \[([0-9]+)\.")


def job_named_in(cgroups: str) -> str | None:
    """Its id or its SLUID, from the text of /proc/PID/cgroup."""
    if step := _STEP_BY_SLUID.search(cgroups):
        return step[2]
    ids = _JOB_ID.findall(cgroups)
    return ids[-1] if ids else None


def find_job(root: Path, cgroups: str) -> str | None:
    """As `job_named_in`, with the id for a SLUID where the step's daemon shows it. Reading its title can block."""
    if step := _STEP_BY_SLUID.search(cgroups):
        with suppress(OSError, ValueError):
            for pid in (root / f"sys/fs/cgroup{step[1]}/slurm/cgroup.procs").read_text().split():
                if title := _STEP_DAEMON_TITLE.match((root / f"proc/{pid}/cmdline").read_bytes()):
                    return title[1].decode()
    return job_named_in(cgroups)

"""Runs Slurm's programs, each with a deadline."""

import subprocess

from dcgmi_py import captured
from dcgmi_py.slurm.nodes import environment

DEADLINE_S = 10  # As Slurm's own MessageTimeout. It kills a health check after 60 s.


class SlurmError(Exception):
    """One of Slurm's programs failed, or did not answer."""


def run(*words: str) -> subprocess.CompletedProcess[str]:
    try:
        done = captured.run(words, DEADLINE_S, env=environment())
    except TimeoutError:
        raise SlurmError(f"{words[0]} did not answer in {DEADLINE_S} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise SlurmError(f"{words[0]} exited with {done.returncode}: {last_line}")
    return done

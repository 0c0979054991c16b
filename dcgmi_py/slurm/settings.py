"""The hooks' settings. Their scripts put /etc/default/hostengine-slurm into the environment."""

import os
import socket

from dcgmi_py.exits import Exit, Failure


class Settings:
    def __init__(self) -> None:
        self.node = _text("SLURMD_NODENAME", socket.gethostname().partition(".")[0])
        self.slurmd = _text("SLURMD", "slurmd")
        self.job_files = _text("JOB_FILES", "/run/hostengine-jobs")
        self.reports = _text("REPORTS", "/var/log/hostengine-jobs")
        self.log = _text("LOG", "/var/log/hostengine-slurm.log")
        self.is_strict = _is_yes("STRICT")
        self.timeout_s = _whole_number("ENGINE_TIMEOUT", 5, 1, 30)
        self.breaker_percent = _whole_number("BREAKER_PERCENT", 25, 0, 100)


def _text(name: str, default: str) -> str:
    return os.environ.get(name) or default


def _is_yes(name: str) -> bool:
    text = _text(name, "no")
    if text not in ("yes", "no"):
        raise Failure(Exit.BAD_USAGE, f"{name} must be yes or no, not {text!r}")
    return text == "yes"


def _whole_number(name: str, default: int, low: int, high: int) -> int:
    text = _text(name, str(default))
    if text not in map(str, range(low, high + 1)):
        raise Failure(Exit.BAD_USAGE, f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)

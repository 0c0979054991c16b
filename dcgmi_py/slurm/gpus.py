"""Which of the engine's GPUs Slurm means."""

from __future__ import annotations

import os
import re

from dcgmi_py import Client
from dcgmi_py.slurm import programs
from dcgmi_py.slurm.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Gpu

_RANGE = r"[0-9]{1,3}(?:-[0-9]{1,3})?"
_DEVICE_FILES = re.compile(rf"(?:/[^,\[\]]*)?/dev/nvidia(?:([0-9]{{1,3}})|\[({_RANGE}(?:,{_RANGE})*)\])")
_COMMA_BETWEEN_FILES = re.compile(r",(?=/)")
_IS_DETECTED = re.compile("system device|config-only GPU|Links=[-0-9]")  # What `slurmd -G` prints under AutoDetect.


class CannotTell(Exception):
    """Slurm's numbers could name the wrong GPUs."""


class NotAttached(CannotTell):
    """Slurm hands out a GPU that the engine does not have."""


def of_job(client: Client, settings: Settings, known: list[Gpu]) -> list[Gpu]:
    places = os.environ.get("SLURM_JOB_GPUS")
    if not places:
        return []
    _require_no_mig(client)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible.startswith("GPU-"):
        return [_attached(known, "uuid", uuid) for uuid in visible.split(",")]
    # These are places in slurmd's own list, which may leave GPUs out and be in any order.
    minors = {str(place): minor for place, minor in enumerate(_listed_minors(client, settings, known))}
    for place in places.split(","):
        if place not in minors:
            raise CannotTell(f"Slurm's list has no GPU {place}")
    return [_attached(known, "minor", minors[place]) for place in places.split(",")]


def of_node(client: Client, settings: Settings, known: list[Gpu]) -> list[Gpu]:
    """All that Slurm can give to a job."""
    _require_no_mig(client)
    return [_attached(known, "minor", minor) for minor in _listed_minors(client, settings, known)]


def _require_no_mig(client: Client) -> None:
    if client.instances():
        raise CannotTell("with MIG, Slurm numbers instances and not GPUs")


def _attached(known: list[Gpu], key: str, value: int | str) -> Gpu:
    for gpu in known:
        if gpu["state"] != "detached" and gpu.get(key) == value:
            return gpu
    raise NotAttached(f"Slurm's GPU with the {key} {value} is not attached")


def _listed_minors(client: Client, settings: Settings, known: list[Gpu]) -> list[int]:
    try:
        done = programs.run(settings.slurmd, "-G", "-N", settings.node)
    except programs.SlurmError as error:
        advice = "set SLURMD in /etc/default/hostengine-slurm"
        raise CannotTell(f"`slurmd -G` does not list Slurm's GPUs ({error}): {advice}") from None
    listing = done.stdout + done.stderr
    if _IS_DETECTED.search(listing) and _lacks_a_gpu(client, known):
        raise CannotTell("a GPU is gone, so Slurm may detect other GPUs now than when slurmd started")
    lists = re.findall(r"Gres Name=gpu .* File=(\S*)", listing)
    if not lists:
        raise CannotTell("`slurmd -G` lists no GPU's device file")
    return [minor for files in lists for minor in minors_in(files)]


def _lacks_a_gpu(client: Client, known: list[Gpu]) -> bool:
    return any(gpu["state"] != "ok" for gpu in known) or not all(slot["present"] for slot in client.slots())


def minors_in(files: str) -> list[int]:
    """Of a list such as /dev/nvidia[0,2-3],/dev/nvidia5."""
    minors: list[int] = []
    for entry in _COMMA_BETWEEN_FILES.split(files):
        match = _DEVICE_FILES.fullmatch(entry)
        if not match:
            raise CannotTell(f"Slurm's GPU {entry} is not a file /dev/nvidiaN")
        for part in (match[1] or match[2]).split(","):
            first, _, last = part.partition("-")
            minors += range(int(first), int(last or first) + 1)
    return minors

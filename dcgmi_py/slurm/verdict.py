"""Whether a job, or any job, should run on this node."""

from __future__ import annotations

import time
from collections.abc import Callable

from dcgmi_py import Client, ClientError
from dcgmi_py.errors import NotRunning
from dcgmi_py.incidents import owner_of, roots_of
from dcgmi_py.slurm import gpus as slurm_gpus
from dcgmi_py.slurm.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Gpu, Health, Incident, Repair

    FindGpus = Callable[[Client, Settings, list[Gpu]], list[Gpu]]

BLIND = "host_unreadable"  # This failure is about the engine's view, and not about the node.
SETTINGS_PENDING = "settings_pending"
SETTINGS_WAIT_S = 20


class Verdict:
    def __init__(self) -> None:
        self.failures: list[Incident] = []
        self.unchecked: str | None = None  # Why the lack of a failure means nothing.
        self.gpus: list[Gpu] | None = None  # Those that were asked about. If they are not known, every GPU counts.
        self.why_no_gpus: str | None = None
        self.is_under_repair = False
        self.is_held = False  # By a repair, which may also be one that has failed.
        self.awaits_test = False  # A repair has had the node rebooted, and is not over.
        self.waits_for_breaker = False  # A repair does.
        self.engine_answers = True

    @classmethod
    def without_engine(cls, error: ClientError) -> Verdict:
        verdict = cls()
        verdict.lose_engine(error)
        return verdict

    def lose_engine(self, error: ClientError) -> None:
        self.engine_answers = False
        self.unchecked = "the engine is not running" if isinstance(error, NotRunning) else str(error)
        self.why_no_gpus = self.unchecked

    @property
    def has_failed_gpu(self) -> bool:
        """Of those that were asked about, and surely so."""
        return self.gpus is not None and any(failure["gpu"] is not None for failure in self.failures)

    def objection(self, is_strict: bool) -> str | None:
        """Why no job should start, in one line."""
        if not self.failures:
            return f"health is unknown: {self.unchecked}" if is_strict and self.unchecked else None
        first, *others = roots_of(self.failures)
        text = first["message"] if first["entity"] is None else f"{owner_of(first)}: {first['message']}"
        return f"{text} (and {len(others)} more)" if others else text


def on_job(client: Client, settings: Settings) -> Verdict:
    return _judge(client, settings, slurm_gpus.of_job, needs_gpus=True)


def on_node(client: Client, settings: Settings) -> Verdict:
    return _judge(client, settings, slurm_gpus.of_node, needs_gpus=False)


def _judge(client: Client, settings: Settings, find_gpus: FindGpus, needs_gpus: bool) -> Verdict:
    verdict = Verdict()
    try:
        health = _health_with_settings(client, SETTINGS_WAIT_S if needs_gpus else 0)
        driver = client.driver()
        known = client.gpus()
        verdict.failures = _failures_in(health)
        doubts = (each["message"] for each in health["incidents"] if each["rule"] in (BLIND, SETTINGS_PENDING))
        verdict.unchecked = next(doubts, None)
        if any(each["reason"] == "in_reset" for each in health["unchecked"]):
            verdict.unchecked = "the engine is resetting GPUs"
        if driver["state"] != "attached":
            if known or client.slots():  # A node that has no GPU needs no driver.
                verdict.unchecked = f"the driver is {driver['state']}: {driver['reason']}"
                verdict.why_no_gpus = verdict.unchecked
        else:
            _check_unwatched(client, known, health, verdict)
            # `slurmd -G` may load NVML, so a healthy node does not run it at every check.
            if needs_gpus or verdict.failures or any(gpu["state"] != "ok" for gpu in known):
                _keep_to(lambda: find_gpus(client, settings, known), known, verdict)
        repairs = [repair for repair in client.repairs() if not repair["dry_run"]]
        verdict.is_under_repair = any(repair["state"] in ("waiting", "running") for repair in repairs)
        verdict.is_held = verdict.is_under_repair or any(repair["holds_node"] for repair in repairs)
        verdict.awaits_test = any(map(_awaits_test, repairs))
        verdict.waits_for_breaker = any(repair["needs_person"] == "breaker" for repair in repairs)
    except ClientError as error:
        verdict.lose_engine(error)
    return verdict


def _health_with_settings(client: Client, wait_s: float) -> Health:
    """Waits while the engine is making the settings that its configuration file declares."""
    deadline = time.monotonic() + wait_s
    while True:
        health = client.node_health()
        if time.monotonic() >= deadline or all(each["rule"] != SETTINGS_PENDING for each in health["incidents"]):
            return health
        time.sleep(0.2)


def _failures_in(health: Health) -> list[Incident]:
    real = (each for each in health["incidents"] if not each["injected"] and each["rule"] != BLIND)
    return [each for each in real if each["severity"] == "failure"]


def _awaits_test(repair: Repair) -> bool:
    has_reboot = any(step["name"] == "reboot" and step["state"] != "cancelled" for step in repair["steps"])
    return has_reboot and repair["holds_node"] and repair["ended"] is None


def _check_unwatched(client: Client, known: list[Gpu], health: Health, verdict: Verdict) -> None:
    """Under --no-watch-health, a GPU is checked only while a group's watch covers it."""
    unwatched = {each["gpu"] for each in health["unchecked"] if each["reason"] == "not_watched"}
    ids = [gpu["id"] for gpu in known if gpu["id"] in unwatched and gpu["state"] != "detached"]
    if not ids:
        return
    group = client.create_group("slurm-health-check", ids)["id"]
    try:
        client.set_health_watch(group, ["all"])
        found = _failures_in(client.health(group))
    finally:
        client.delete_group(group)
    verdict.failures = list({each["id"]: each for each in [*verdict.failures, *found]}.values())


def _keep_to(find_gpus: Callable[[], list[Gpu]], known: list[Gpu], verdict: Verdict) -> None:
    """Drops the failures of other GPUs. Those of the node and of its other parts count against every job."""
    try:
        verdict.gpus = find_gpus()
    except slurm_gpus.CannotTell as error:
        verdict.why_no_gpus = str(error)
        unbound = [gpu["id"] for gpu in known if gpu["reason"] == "unbound"]  # An unbind hides a GPU's incidents.
        if isinstance(error, slurm_gpus.NotAttached):
            verdict.unchecked = str(error)
        elif unbound:
            verdict.unchecked = f"GPU {unbound[0]} is unbound"
        return
    ids = {gpu["id"] for gpu in verdict.gpus}
    verdict.failures = [each for each in verdict.failures if each["gpu"] is None or each["gpu"] in ids]

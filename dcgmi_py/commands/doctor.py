"""Find out why a GPU cannot be used. It needs no engine."""

import argparse
import os
from pathlib import Path

from dcgmi_py import Client
from dcgmi_py.arguments import require
from dcgmi_py.doctor import cgroups, diagnostics, fabric, slurm
from dcgmi_py.doctor.cards import PciCard
from dcgmi_py.doctor.compose import Compose
from dcgmi_py.doctor.findings import Conclusion, DoctorFinding, all_of
from dcgmi_py.doctor.gpus import Gpus
from dcgmi_py.doctor.host import HostFiles
from dcgmi_py.doctor.runtime import Runtimes
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import note, print_json, wrapped
from dcgmi_py.yaml_file import UnusableFile

EXAMPLE = "dcgmi_py doctor --compose compose.yaml"
UNHEALTHY = 1  # The only code that Docker defines for a failed health check.
UNSURE = 3
FAILED = 4
QUESTIONS = {
    "runtime_can_pass_gpu": "The runtime can pass a GPU",
    "gpu_can_be_scheduled": "A GPU can be scheduled",
    "compose_can_be_met": "The Compose file's requests can be met",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    compose = "also check its GPU requests. Repeat it as Compose's -f, or give the project's folder"
    add("--compose", metavar="FILE", type=Path, action="append", help=compose)
    add("--healthcheck", action="store_true", help="for a container: quiet and quick, and exits with 0 or 1")
    add("--host-root", metavar="DIR", default="/", help="where the host's sys/, proc/, dev/, etc/ and usr/ are")
    add("--format", choices=["text", "json"], default="text", help="json also has every card")
    add("-j", "--json", dest="format", action="store_const", const="json", help="the same as --format json")


def run(client: Client, arguments: argparse.Namespace) -> None:
    require(os.path.isdir(arguments.host_root), f"--host-root {arguments.host_root} is not a folder")
    host = HostFiles(arguments.host_root)
    if arguments.healthcheck:
        require(not arguments.compose and arguments.format == "text", "--healthcheck takes no --compose and no JSON")
        require(arguments.host in (None, os.environ.get("DCGMI_HOST")), "--healthcheck asks no engine: drop --host")
        _healthcheck(Gpus(host))
        return

    gpus = Gpus(host, client)
    runtimes = Runtimes(gpus)
    of_fabric = list(fabric.check(host))
    findings = [*gpus.findings(), *of_fabric, *(diagnostics.check(host) if gpus.vendor == "NVIDIA" else ())]
    findings += [*runtimes.findings(), *cgroups.check_containers(host), *slurm.check(host)]
    broken_fabric = _objections([finding for finding in of_fabric if finding.status == "failure"])
    schedulable = all_of(*broken_fabric, gpus.schedulable())
    conclusions = {"runtime_can_pass_gpu": runtimes.can_pass(), "gpu_can_be_scheduled": schedulable}
    if arguments.compose:
        try:
            requests = Compose(arguments.compose, gpus, runtimes).findings()
        except UnusableFile as error:
            raise Failure(Exit.BAD_USAGE, str(error)) from None
        findings += requests
        conclusions["compose_can_be_met"] = all_of(*_objections(requests), Conclusion(True, "no request is unmet"))

    if host.is_simulated:
        note("this machine is simulated.")
    if arguments.format == "json":
        document = {"simulated": host.is_simulated} | {
            key: conclusion._asdict() for key, conclusion in conclusions.items()
        }
        print_json(document | {"cards": list(map(_card, gpus.cards)), "findings": [f._asdict() for f in findings]})
    else:
        _print(findings, conclusions)
    _conclude(findings, conclusions)


def _conclude(findings: list[DoctorFinding], conclusions: dict[str, Conclusion]) -> None:
    # A node that runs no containers is not ill for lacking a runtime.
    outcome = all_of(*(conclusion for key, conclusion in conclusions.items() if key != "runtime_can_pass_gpu"))
    if failures := [finding.message for finding in findings if finding.status == "failure"]:
        raise Failure(FAILED, f"{failures[0]} (and {len(failures) - 1} more)" if failures[1:] else failures[0])
    if not outcome.answer:
        raise Failure(UNSURE if outcome.answer is None else FAILED, outcome.reason)


def _healthcheck(gpus: Gpus) -> None:
    """A card that is not this container's does not count, but each node that it was given does."""
    given = (gpus.usable(card) for card in gpus.indexed if card.node and gpus.host.has(card.node))
    conclusion = all_of(gpus.schedulable(), *given)
    if not conclusion.answer:
        raise Failure(UNHEALTHY, f"{conclusion.reason}. {conclusion.remedy}.")


def _objections(findings: list[DoctorFinding]) -> list[Conclusion]:
    answers = {"failure": False, "unknown": None}
    return [Conclusion(answers[f.status], f.message, f.remedy) for f in findings if f.status in answers]


def _card(card: PciCard) -> dict[str, object]:
    """With the reason for each value that it lacks."""
    facts = {key: value for key, value in card._asdict().items() if key != "bound"}
    if card.bound.answer:
        reason = "not_reported"
    elif card.driver == "nvidia":
        reason = "no_answer"
    else:
        reason = "not_bound"
    return facts | {"missing": {key: reason for key, value in facts.items() if value is None}}


def _print(findings: list[DoctorFinding], conclusions: dict[str, Conclusion]) -> None:
    for check in dict.fromkeys(finding.check for finding in findings):
        print(check)
        for finding in (finding for finding in findings if finding.check == check):
            lines = wrapped(finding.message, 68) + (wrapped(f"Remedy: {finding.remedy}.", 68) if finding.remedy else [])
            print(f"  {finding.status:<9}" + f"\n{'':11}".join(lines))
    print()
    for key, conclusion in conclusions.items():
        answer = {True: "yes", False: "no", None: "unknown"}[conclusion.answer]
        print(f"{QUESTIONS[key]}: {answer}", *wrapped(conclusion.reason, 76), sep="\n  ")

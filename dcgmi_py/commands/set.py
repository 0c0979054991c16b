"""Detach or attach the driver, and unbind, bind, reset or hand over a GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, require, whole_number
from dcgmi_py.client import OPERATION_S
from dcgmi_py.defaults import LEASE_WAIT_S
from dcgmi_py.output import note, note_leases, print_json
from dcgmi_py.restore_check import not_restored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Slot

EXAMPLE = "dcgmi_py set --reset 3"
OUTCOMES = {
    "unbind": "is unbound",
    "bind": "is bound",
    "reset": "is reset",
    "hand_over": "is on vfio-pci, ready for a virtual machine",
    "take_back": "is the host's",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--detach-driver", action="store_true", help="let go of the driver, until --attach-driver or a reboot")
    add("--attach-driver", action="store_true", help="load the installed driver, and find the GPUs again")
    waits_for = "for a multi-node diagnostic before going ahead, or for the holders of a GPU to hand over or take back"
    add("--wait", metavar="SECONDS", type=whole_number, default=LEASE_WAIT_S, help=f"{waits_for} (%(default)s)")
    add("--unbind", metavar="GPU", help="take the card from the driver, if nothing holds it")
    add("--bind", metavar="GPU", help="give the card to the driver, and wait until it reports")
    add("--reset", metavar="GPU", help="reset it, and put back the daemons, its settings and its groups")
    add("--whole-node", action="store_true", help="with --reset: all GPUs and NVSwitches together")
    add("--hand-over", metavar="GPU", help="wait for its holders, and bind it to vfio-pci for a virtual machine")
    add("--take-back", metavar="GPU", help="wait for the virtual machine, and put back its driver, settings and groups")
    add("--timeout", metavar="SECONDS", type=whole_number, default=OPERATION_S, help="for those five (%(default)s)")
    add("--force", action="store_true", help="go ahead although the engine cannot see every process")
    add(
        "--forget-slot",
        metavar="BUS_ID",
        help="acknowledge that a PCI slot has lost its card, links or lanes on purpose",
    )
    add(
        "--forget",
        metavar="ENTITY",
        help="the same for another entity, such as a port that is gone or slower",
    )
    add("-j", "--json", action="store_true", help=argparse.SUPPRESS)  # dcgmi takes it, to no effect.
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    verbs = [verb for verb in OUTCOMES if getattr(arguments, verb) is not None]
    forgets = [arguments.forget is not None, arguments.forget_slot is not None]
    count = sum(map(bool, [arguments.detach_driver, arguments.attach_driver, *forgets, *verbs]))
    flags = "--detach-driver, --attach-driver, --unbind, --bind, --reset, --hand-over, --take-back, --forget"
    require(count == 1, f"give one of {flags} and --forget-slot")
    require(verbs == ["reset"] or not arguments.whole_node, "--whole-node goes with --reset")
    if verbs:
        _operate(client, verbs[0], arguments)
    elif arguments.forget_slot is not None:
        client.forget_slot(arguments.forget_slot)
        print(f"Slot {arguments.forget_slot} is forgotten.")
    elif arguments.forget is not None:
        client.forget_entity(arguments.forget)
        print(f"{arguments.forget} is forgotten.")
    else:
        _switch_driver(client, arguments)


def _operate(client: Client, verb: str, arguments: argparse.Namespace) -> None:
    operations: dict[str, Callable[..., Slot]] = {
        "unbind": client.unbind,
        "bind": client.bind,
        "reset": partial(client.reset, whole_node=arguments.whole_node),
        "hand_over": partial(client.hand_over, wait_s=arguments.wait),
        "take_back": partial(client.take_back, wait_s=arguments.wait),
    }
    gpu = getattr(arguments, verb)
    if verb in ("hand_over", "take_back") and arguments.wait and sys.stderr.isatty():
        note(f"Waiting up to {arguments.wait} s for whatever holds the card. Ctrl-C ends the wait.")
    slot = operations[verb](gpu, timeout_s=arguments.timeout, force=arguments.force)
    if arguments.format == "json":
        print_json(slot)
    else:
        card = "The card" if slot["id"] is None else f"GPU {slot['id']}"
        print(f"{card} at {slot['pci_bus_id']} {OUTCOMES[verb]}.")
    if verb == "hand_over":
        return
    for trouble in not_restored(client, [slot["id"]]):
        note(trouble)


def _switch_driver(client: Client, arguments: argparse.Namespace) -> None:
    note_leases(client, arguments.wait)
    if arguments.detach_driver:
        driver = client.detach_driver(wait_s=arguments.wait)
    else:
        driver = client.attach_driver(wait_s=arguments.wait)
    if arguments.format == "json":
        print_json(driver)
    elif arguments.detach_driver:
        print("The driver is detached, until `dcgmi_py set --attach-driver` or a reboot.")
    else:
        gpus = client.gpus()
        reporting = sum(gpu["state"] == "ok" for gpu in gpus)
        print(f"Driver {driver['version']} is attached. GPUs that report: {reporting}.")
        for gpu in gpus:
            if gpu["state"] != "ok":
                print(f"GPU {gpu['id']} is {gpu['state']}: {gpu['reason']}.")

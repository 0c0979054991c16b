import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, require, whole_number
from dcgmi_py.client import LEASE_WAIT_S
from dcgmi_py.output import note, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--detach-driver", action="store_true", help="let go of the driver, until --attach-driver or a reboot")
    add("--attach-driver", action="store_true", help="load the installed driver, and find the GPUs again")
    wait = f"for a multi-node diagnostic to end, before going ahead all the same (default {LEASE_WAIT_S})"
    add("--wait", metavar="SECONDS", type=whole_number, default=LEASE_WAIT_S, help=wait)
    add("--forget-slot", metavar="BUS_ID", help="acknowledge that a PCI slot is empty on purpose")
    add("-j", "--json", action="store_true", help=argparse.SUPPRESS)  # dcgmi takes it, to no effect.
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    chosen = [arguments.detach_driver, arguments.attach_driver, arguments.forget_slot is not None]
    require(sum(chosen) == 1, "give one of --detach-driver, --attach-driver and --forget-slot")
    if arguments.forget_slot is not None:
        client.forget_slot(arguments.forget_slot)
        print(f"Slot {arguments.forget_slot} is forgotten.")
        return
    for lease in client.leases() if arguments.wait else ():
        held = f"multi-node diagnostic {lease['id']} of {lease['coordinator']}"
        note(f"waiting up to {arguments.wait} s for {held}. `--wait 0` goes ahead at once.")
    driver = (client.detach_driver if arguments.detach_driver else client.attach_driver)(wait_s=arguments.wait)
    if arguments.format == "json":
        print_json(driver)
    elif arguments.detach_driver:
        print("The driver is detached, until `dcgmi_py set --attach-driver` or a reboot.")
    else:
        gpus = client.gpus()
        print(f"Driver {driver['version']} is attached. GPUs that report: {sum(g['state'] == 'ok' for g in gpus)}.")
        for gpu in gpus:
            if gpu["state"] != "ok":
                print(f"GPU {gpu['id']} is {gpu['state']}: {gpu['reason']}.")

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, require
from dcgmi_py.output import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--detach-driver", action="store_true", help="let go of the driver, until --attach-driver or a reboot")
    add("--attach-driver", action="store_true", help="load the installed driver, and find the GPUs again")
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
    driver = client.detach_driver() if arguments.detach_driver else client.attach_driver()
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

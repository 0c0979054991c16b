"""Run a command on idle GPUs that are chosen and reserved for it."""

import argparse
import os
import signal
import sys

from dcgmi_py import Client, Refused, Unreachable
from dcgmi_py.arguments import add_command, command_of
from dcgmi_py.exits import not_started
from dcgmi_py.output import note, note_simulation
from dcgmi_py.selection import add_selectors, reserve, selectors

EXAMPLE = "dcgmi_py run -n 2 --wait -- python train.py"


def configure(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    use = parser.add_mutually_exclusive_group()
    use.add_argument("--idle", action="store_true", help="only GPUs that nobody uses (the default)")
    use.add_argument("--share", action="store_true", help="also take busy GPUs, and let others with --share join")
    parser.add_argument("--optional", action="store_true", help="run with no GPU if too few can be had")
    add_command(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    command = command_of(arguments)
    uuids = ""
    try:
        wanted = selectors(client, arguments, idle=not arguments.share, is_confined=True)
        uuids = ",".join(reserve(client, wanted, arguments.wait, shared=arguments.share)["uuids"])
    except (Refused, Unreachable) as error:
        has_too_few = isinstance(error, Refused) and error.code == "too_few_gpus"
        can_do_without = arguments.optional and (has_too_few or isinstance(error, Unreachable))
        if not can_do_without:
            if has_too_few and not arguments.share and _would_sharing_help(client, arguments):
                note("--share also takes a GPU that is busy, and --wait queues for a free one.")
            raise
        note(f"running without a GPU: {error}")
    if arguments.gpus and uuids and os.environ.get("CUDA_VISIBLE_DEVICES", uuids) != uuids:
        note("the inherited CUDA_VISIBLE_DEVICES is replaced by the GPUs of -i.")
    note_simulation(client)
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    variables = {"CUDA_VISIBLE_DEVICES": uuids, "NVIDIA_VISIBLE_DEVICES": uuids or "none"}
    try:  # The command replaces this process, and so has its reservation.
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise not_started(command[0], error) from None


def _would_sharing_help(client: Client, arguments: argparse.Namespace) -> bool:
    try:
        client.selection(**selectors(client, arguments, idle=False, is_confined=True))
    except (Refused, Unreachable):
        return False
    return True

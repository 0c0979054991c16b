"""Act as Slurm's prolog, epilog or health check."""

import argparse
import os
import re
import sys

from dcgmi_py import Client
from dcgmi_py.arguments import require
from dcgmi_py.slurm.hooks import Hooks
from dcgmi_py.slurm.settings import Settings

EXAMPLE = "dcgmi_py slurm check"
UNFIT = 4  # As `health --fail-on failure` has it. No error of the command itself has this code.


def configure(parser: argparse.ArgumentParser) -> None:
    help = "the prolog exits with 4 to refuse the job, and the check unless the node is known to have no failure"
    parser.add_argument("hook", choices=["prolog", "epilog", "check"], help=help)


def run(client: Client, arguments: argparse.Namespace) -> None:
    os.umask(0o022)
    settings = Settings()
    client.set_timeout(settings.timeout_s)
    if arguments.hook == "check":
        sys.exit(0 if Hooks(client, settings).check() else UNFIT)
    job = os.environ.get("SLURM_JOB_ID", "")
    require(re.fullmatch("[0-9]{1,10}", job), f"SLURM_JOB_ID is no job's id: Slurm sets it for its {arguments.hook}")
    uid = os.environ.get("SLURM_JOB_UID", "")
    hooks = Hooks(client, settings, job, int(uid) if re.fullmatch("[0-9]{1,10}", uid) else None)
    if arguments.hook == "epilog":
        hooks.epilog()
    elif not hooks.prolog():
        sys.exit(UNFIT)

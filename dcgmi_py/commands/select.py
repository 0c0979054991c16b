"""Choose healthy GPUs that can take work, and print them for a shell, Docker or Compose."""

import argparse
import json
import os

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, duration
from dcgmi_py.output import print_json
from dcgmi_py.selection import add_selectors, reserve, selectors

EXAMPLE = "dcgmi_py select -n 2 --capability 8.0 --format env"
WAITER_HOLD_S = 60  # Or the next in the queue would be given the same GPUs a second later.
COMPOSE = """\
deploy:
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: {}
          capabilities: [gpu]"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_selectors(parser)
    help = "only GPUs that nobody uses; the default with --hold or --wait, unless --min-free-memory is given"
    parser.add_argument("--idle", action="store_true", help=help)
    help = f"reserve them for this long, as in 90 or 10m (default: {WAITER_HOLD_S} s after a --wait for idle GPUs)"
    parser.add_argument("--hold", metavar="TIME", type=duration, help=help)
    add_format(parser, "env", "docker", "cdi", "compose")


def run(client: Client, arguments: argparse.Namespace) -> None:
    # Outside a job, CUDA_VISIBLE_DEVICES may be what an earlier `select` printed.
    is_confined = "SLURM_JOB_ID" in os.environ
    reserves = bool(arguments.hold or arguments.wait)
    idle = arguments.idle or (reserves and not arguments.min_free_memory)
    wanted = selectors(client, arguments, idle=idle, is_confined=is_confined)
    if reserves:
        hold_s = arguments.hold or (WAITER_HOLD_S if idle else None)
        chosen = reserve(client, wanted, arguments.wait, hold_s=hold_s, shared=not hold_s)["uuids"]
    else:
        chosen = [str(number) for number in client.selection(**wanted)["gpus"]]
    gpus = [client.gpu(name) for name in chosen]
    if arguments.format == "json":
        print_json(gpus)
        return
    uuids = [str(gpu["uuid"]) for gpu in gpus]
    forms = {
        "text": "\n".join(f"GPU {gpu['id']}  {gpu['uuid']}  {gpu['name']}" for gpu in gpus),
        "env": f"CUDA_VISIBLE_DEVICES={','.join(uuids)}",
        # Docker reads the value as CSV, so a list needs these quotes. They reach it as they are from `$(...)`.
        "docker": f'--gpus "device={",".join(uuids)}"',
        "cdi": "\n".join(f"nvidia.com/gpu={uuid}" for uuid in uuids),
        "compose": COMPOSE.format(json.dumps(uuids)),
    }
    print(forms[arguments.format])

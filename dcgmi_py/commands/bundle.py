"""Write one archive of evidence for a ticket or a return."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from contextlib import suppress

from dcgmi_py import Client, Refused, tokens
from dcgmi_py.arguments import require, whole_number
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import read_token
from dcgmi_py.output import print_columns

EXAMPLE = "dcgmi_py bundle -o node.tar.gz --mask-names"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="the .tar.gz to write, or - for stdout (default: HOST-TIME.tar.gz)")
    add("--mask-names", action="store_true", help="put labels in place of users, programs, jobs, pods and the host")
    add("--recordings", metavar="N", type=whole_number, default=50, help="at most so many, failures first (default 50)")


def run(client: Client, arguments: argparse.Namespace) -> None:
    from dcgmi_py.bundle import archive
    from dcgmi_py.bundle.contents import contents

    _check_output(arguments.output)
    files = contents(client, arguments.host, _tokens(arguments), arguments.recordings, arguments.mask_names)
    host = re.sub(r"[^A-Za-z0-9-]+", "_", files["node.json"]["hostname"])[:64].lstrip("-")
    name = f"{host}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    packed = archive.pack(name, files)
    if arguments.output == "-":
        sys.stdout.buffer.write(packed)
        return
    path = arguments.output or f"{name}.tar.gz"
    try:
        archive.write(path, packed)
    except OSError as error:
        raise Failure(Exit.GENERIC_ERROR, f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path} ({len(packed) / 1000:.0f} kB). Unpack it, and open {name}/summary.html.\n")
    returns = files["return-criteria.json"]
    rows = [["GPU", "Serial", "State", "NVIDIA's criteria for a return"]]
    for card in returns["cards"]:
        gpu = "-" if card["gpu"] is None else str(card["gpu"])
        rows.append([gpu, card["serial"] or "-", card["state"], card["verdict"]])
    print_columns(rows)
    print(f"\n{returns['caveat']}")
    for missing in files["manifest.json"]["missing"]:
        print(f"Not included: {missing['path']} ({missing['reason']})")


def _check_output(path: str | None) -> None:
    if path == "-":
        require(not sys.stdout.isatty(), "an archive is not for a terminal: redirect it, or give -o FILE")
    elif path:
        require(os.path.isdir(os.path.dirname(path) or "."), f"the folder of {path} does not exist")
        is_plain = os.path.isfile(path) and not os.path.islink(path)
        require(is_plain or not os.path.lexists(path), f"{path} is not a plain file, and is left alone")


def _tokens(arguments: argparse.Namespace) -> list[str]:
    known = [os.environ.get("DCGMI_TOKEN", "").strip()]
    with suppress(Refused):  # This machine has none.
        known += [token for token, _ in tokens.found()]
    if arguments.token_file and os.path.isfile(arguments.token_file):  # A pipe can be read only once.
        known.append(read_token(arguments.token_file))
    return known

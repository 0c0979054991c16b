"""Which nodes are meant, and the address by which each is reached."""

import argparse
import os
import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from dcgmi_py import captured
from dcgmi_py.arguments import require
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import API_PORT, is_loopback, split_address
from dcgmi_py.remote import NAME
from dcgmi_py.slurm import programs
from dcgmi_py.text import read_text

MOST_HOSTS = 20_000
KUBECTL_S = 30
ENGINE_PODS = "app.kubernetes.io/name=hostengine"
SCHEMES = {"ssh": "ssh://", "tls": "https://", "http": ""}

_IPV6 = r"\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]"
_HOST = re.compile(rf"([a-z]+://)?({NAME}@)?({NAME}|{_IPV6})(:[0-9]{{1,5}})?(/[\w./-]+)?|unix:///[\w./-]+", re.ASCII)
_ITEM = re.compile(r"(?:\[[^\]\s]*\]|[^,\s])+")  # Commas inside brackets do not divide.


class Host(NamedTuple):
    name: str
    address: str | None  # As --host takes it. None for a Kubernetes node without an engine's pod.


def chosen(arguments: argparse.Namespace) -> list[Host]:
    names = _names(arguments)
    excluded = set(expand(arguments.exclude or ""))
    unknown = excluded.difference(names)
    require(not unknown, f"--exclude names {fold(unknown)}, which is not among the hosts")
    names = [name for name in names if name not in excluded]
    require(names, "no host is chosen")
    via = arguments.via or ("kubectl" if arguments.selector is not None else None)
    if via == "kubectl":
        pods = _engine_pods(arguments.namespace)
        return [Host(name, pods.get(name)) for name in names]
    if not via and (arguments.ca_file or arguments.cert_file):
        via = "tls"
    return [Host(name, address_of(name, via)) for name in names]


def address_of(name: str, via: str | None) -> str:
    if "://" in name:
        return name
    if via:
        return SCHEMES[via] + name
    if "@" in name or "/" in name:
        return f"ssh://{name}"
    try:
        host, _ = split_address(name, API_PORT)
    except ValueError as error:
        raise Failure(Exit.BAD_USAGE, str(error)) from None
    if is_loopback(host):
        return name
    has_port = re.search(r":[0-9]+$", name)
    return f"https://{name}" if has_port else f"ssh://{name}"


def expand(text: str) -> list[str]:
    """In the order given, and each once."""
    names: dict[str, None] = {}
    for item in _ITEM.findall(text):
        for name in _expand_item(item):
            require(_HOST.fullmatch(name), f"{name!r} is not a host: write a list such as gpu[01-16],login")
            names[name] = None
        require(len(names) <= MOST_HOSTS, f"the limit is {MOST_HOSTS} hosts")
    return list(names)


def _expand_item(item: str) -> Iterable[str]:
    if "[" not in item or re.search(_IPV6, item):
        return [item]
    require(not re.search("[!&^*?]", item), f"{item!r} is not a list of hosts: --exclude leaves some out")
    count = 1
    for ranges in re.findall(r"\[(.*?)\]", item):  # The library would first build a list of any length.
        ends = re.findall("([0-9]{1,18})(?:-([0-9]{1,18}))?", ranges)
        count *= sum(abs(int(last or first) - int(first)) + 1 for first, last in ends)
    require(count <= MOST_HOSTS, f"the limit is {MOST_HOSTS} hosts")
    try:
        return list(NodeSet(item, resolver=RESOLVER_NOGROUP))
    except (NodeSetException, ValueError) as error:
        raise Failure(Exit.BAD_USAGE, f"{item!r} is not a list of hosts: {error}") from None


def fold(names: Iterable[str]) -> str:
    """As Slurm writes a list, which --hosts takes."""
    names = list(names)
    literal = [name for name in names if "[" in name]
    folded = NodeSet.fromlist([name for name in names if "[" not in name], resolver=RESOLVER_NOGROUP)
    return ",".join(filter(None, [str(folded), *literal]))


def _names(arguments: argparse.Namespace) -> list[str]:
    if arguments.hostfile is not None:
        return _read_file(arguments.hostfile)
    if arguments.partition is not None:
        return _partition(arguments.partition)
    if arguments.selector is not None:
        require(arguments.selector.strip(), "--selector needs a label, as an empty one would choose every node")
        return expand(_kubectl("nodes", f"--selector={arguments.selector}", "-ojsonpath={.items[*].metadata.name}"))
    text = os.environ.get("DCGMI_HOSTS") if arguments.hosts is None else arguments.hosts
    require(text, "give --hosts, --hostfile, --partition or --selector, or set $DCGMI_HOSTS")
    return expand(text or "")


def _read_file(path: str) -> list[str]:
    text = read_text(path, partial(Failure, Exit.BAD_USAGE), errors="replace", waits_for_pipe=True)
    names: dict[str, None] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            names |= dict.fromkeys(expand(line.partition("#")[0]))
            require(len(names) <= MOST_HOSTS, f"the limit is {MOST_HOSTS} hosts")
        except Failure as error:
            raise Failure(error.exit, f"{path}, line {number}: {error}") from None
    return list(names)


def _partition(name: str) -> list[str]:
    require(name, "--partition needs a name")
    try:
        listing = programs.run("sinfo", "--noheader", "--Node", f"--partition={name}", "--format=%N").stdout
    except programs.SlurmError as error:
        raise Failure(Exit.GENERIC_ERROR, str(error)) from None
    require(listing.strip(), f"Slurm has no node in a partition {name!r}")
    return expand(listing)


def _engine_pods(namespace: str) -> dict[str, str]:
    """By node. Only one namespace counts, since anyone can give the label to a pod of their own."""
    columns = '-ojsonpath={range .items[*]}{.spec.nodeName} {.metadata.name}{"\\n"}{end}'
    filters = [f"--namespace={namespace}", f"--selector={ENGINE_PODS}", "--field-selector=status.phase=Running"]
    rows = map(str.split, _kubectl("pods", *filters, columns).splitlines())
    return {node: f"kubectl://{namespace}/{pod}" for node, pod in rows}


def _kubectl(*words: str) -> str:
    try:
        done = captured.run(["kubectl", "get", *words], KUBECTL_S)
    except TimeoutError:
        raise Failure(Exit.TIMEOUT, f"kubectl did not answer in {KUBECTL_S} s") from None
    except OSError as error:
        raise Failure(Exit.GENERIC_ERROR, f"cannot run kubectl: {error.strerror}") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Failure(Exit.GENERIC_ERROR, f"kubectl exited with {done.returncode}: {last_line}")
    return done.stdout

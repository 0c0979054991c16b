"""Slurm's nodes as sinfo shows them. The engine and the hooks share this file, so they count alike."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from dcgmi_py.slurm.reason import Reason, parse

OUT = {"drain", "down", "fail"}
REBOOTING = {"reboot_requested", "reboot_issued"}
ABSENT = {"cloud", "powered_down"}
NOT_RESPONDING = "Not responding"
# These would filter an answer, change its form, or ask another cluster.
IGNORED_VARIABLES = ("SCONTROL_", "SINFO_", "SQUEUE_", "SLURM_CLUSTERS")

END_OF_ROW = "\x1e"  # A reason may have several lines.
NODE_FORMAT = f"NodeList:|,StateComplete:|,Gres:|,TimeStamp:|,Reason:{END_OF_ROW}"
NODE_ROW = re.compile(r"([^\s|]+)\|([a-z_+]+)\|([^|]*)\|(\d+|Unknown|None)\|(.*)", re.DOTALL)
SINFO = ("sinfo", "--local", "--all", "--Node", "--noheader", f"--Format={NODE_FORMAT}")


class Node(NamedTuple):
    name: str
    states: frozenset[str]  # The base state and its flags, such as idle and drain.
    has_gpus: bool
    reason: str
    reason_time: int  # By the controller's clock, or 0.


def environment() -> dict[str, str]:
    """For Slurm's commands."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(IGNORED_VARIABLES)}
    return kept | {"SLURM_TIME_FORMAT": "%s"}


def parse_nodes(output: str) -> dict[str, Node]:
    """By name, since sinfo lists a node once for each of its partitions. A ValueError has what cannot be read."""
    *rows, rest = output.split(f"{END_OF_ROW}\n")
    if rest:
        raise ValueError(rest)
    return {node.name: node for node in map(_parse_node, rows)}


def _parse_node(row: str) -> Node:
    match = NODE_ROW.fullmatch(row)
    if not match:
        raise ValueError(row)
    name, states, gres, time, reason = match.groups()
    return Node(
        name,
        frozenset(states.split("+")),
        has_gpus=any(resource.partition(":")[0] == "gpu" for resource in gres.split(",")),
        reason="" if reason == "none" else reason,
        reason_time=int(time) if time.isdigit() else 0,
    )


def is_out(node: Node) -> bool:
    if node.states & OUT == {"down"} and node.reason == NOT_RESPONDING:
        return False  # ReturnToService can end this at any moment, and Slurm's own drains replace it too.
    return bool(node.states & OUT)


def own_reason(node: Node) -> Reason | None:
    """None unless the engine has taken the node out. Slurm 22.05 turns DRAIN into DOWN when a reboot times out."""
    reason = parse(node.reason)
    if not reason or not node.states & {"drain", "down"}:
        return None
    return reason._replace(
        since=reason.since or node.reason_time, asks_reboot=reason.asks_reboot and bool(node.states & REBOOTING)
    )


def count(nodes: Collection[Node]) -> tuple[int, list[str]]:
    """How many have GPUs, or all if Slurm knows of no GPU. Then those that engines have taken out, earliest first."""
    drains = sorted((own.since, node.name) for node in nodes if (own := own_reason(node)))
    drained = [name for _, name in drains]
    present = [node for node in nodes if not node.states >= ABSENT]
    counted = [node for node in present if node.has_gpus] or present
    return len({node.name for node in counted}.union(drained)), drained

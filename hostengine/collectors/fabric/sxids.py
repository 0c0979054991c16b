"""What an SXID means. sxids.csv follows Fabric Manager's guide, and the open driver for the codes that it lacks."""

import csv
import pkgutil
import re
from typing import NamedTuple

from hostengine.core.entity import NVSWITCH, Entity
from hostengine.core.kernel_lines import LoggedFault, Weight, kernel_matcher
from hostengine.core.remedy import Remedy

SXID = "sxid"
LINK_WENT_DOWN = 20034

_LINE = re.compile(
    r"nvidia-nvswitch[0-9]*: SXid \(PCI:(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])\): "
    r"(?P<code>[0-9]{1,9}), (?P<text>.*)"
)
_FOLLOW_UPS = ("Severity ", "Data {", "NVSWITCH Temperature ", "SOE HALT data[")
_LINK = re.compile(r"\w[\w-]*, Link ([0-9]{1,3})\b")


class Impact(NamedTuple):
    weight: Weight
    remedy: Remedy
    text: str
    advice: str


_RESET_ALL = "reset all GPUs and switches together with `dcgmi_py set --reset 0 --whole-node`"
_COOLING = "Check the fans and the air flow"
IMPACTS = {
    "none": Impact(Weight.INFO, Remedy.NONE, "harmless", "Nothing"),
    "warning": Impact(
        Weight.WARNING,
        Remedy.NONE,
        "not fatal",
        "Read Fabric Manager's log. If jobs stall, reset the GPUs",
    ),
    "heat": Impact(Weight.WARNING, Remedy.SERVICE, "it may slow the links", _COOLING),
    "link": Impact(
        Weight.FAILURE,
        Remedy.RESET,
        "fatal to the GPU on that link, or to all if it joins two boards",
        f"Drain the node, and reset the GPU that Fabric Manager's log names. Or else {_RESET_ALL}",
    ),
    "fabric": Impact(Weight.FAILURE, Remedy.RESET, "fatal to the whole fabric", f"Drain the node, {_RESET_ALL}"),
    "shutdown": Impact(
        Weight.FAILURE, Remedy.SERVICE, "fatal to the whole fabric", f"{_COOLING}, and then power-cycle the node"
    ),
}


class Meaning(NamedTuple):
    name: str
    impact: str  # A key of IMPACTS.


def _read_table() -> dict[int, Meaning]:
    rows = csv.DictReader((pkgutil.get_data(__package__, "sxids.csv") or b"").decode().splitlines())
    return {int(code): Meaning(row["name"], row["impact"]) for row in rows for code in row["codes"].split()}


MEANINGS = _read_table()
_UNLISTED = Meaning("Unlisted error", "warning")


def meaning(code: int, text: str = "") -> Meaning:
    """The driver knows its own generation of switch, so its word counts, unless the code is always fatal."""
    listed = MEANINGS.get(code, _UNLISTED)
    word = text.partition(",")[0]
    if "Shutting Down" in text:  # One kind of shutdown has the code of a slowdown.
        return Meaning("Thermal shutdown", "shutdown")
    if listed.impact in ("fabric", "shutdown"):
        return listed
    if word == "Fatal":
        return listed._replace(impact="link" if listed.impact == "link" or _LINK.match(text) else "fabric")
    if word == "Non-fatal" and listed.impact == "link":
        return listed._replace(impact="warning")
    if word == "Correctable":
        return listed._replace(impact="none")
    return listed


@kernel_matcher("nvidia-nvswitch", systems=("nvlink",), names=(SXID,))
def read_sxid(line: str, time: float) -> LoggedFault | None:
    match = _LINE.match(line)
    if not match or match["text"].startswith(_FOLLOW_UPS):
        return None
    code = int(match["code"])
    about = meaning(code, match["text"])
    impact = IMPACTS[about.impact]
    evidence: dict[str, str | int] = {SXID: code, "impact": about.impact}
    message = f"SXID {code}, {about.name}"
    link = _LINK.match(match["text"])
    if link:
        evidence["link"] = int(link[1])
        message += f", on link {evidence['link']}"
    return LoggedFault(
        entity=Entity(NVSWITCH, match["address"].lower()),
        name=SXID,
        subject=str(code),
        system="nvlink",
        weight=impact.weight,
        remedy=impact.remedy,
        message=f"{message} ({impact.text})",
        advice=impact.advice,
        line=line,
        time=time,
        evidence=evidence,
        may_follow_reset=code == LINK_WENT_DOWN,
    )

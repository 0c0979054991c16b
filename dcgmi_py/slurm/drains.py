"""The hooks' own drain. Its reason has the engine's form, so a repair can take it over and the breaker counts it."""

import time

from dcgmi_py.slurm import nodes, programs
from dcgmi_py.slurm.nodes import REBOOTING, Node, is_out, own_reason
from dcgmi_py.slurm.reason import Reason, plain
from dcgmi_py.slurm.settings import Settings

PREFIX = "health check: "
RECOUNT_AFTER_S = 1.1  # Slurm stamps a drain in whole seconds, so until then another node can still come first.


def drain(settings: Settings, objection: str, is_breaker_open: bool, obeys_breaker: bool) -> bool:
    """Returns whether the node is out of service now. The breaker may be open by the engine's count, or by ours."""
    text = plain(PREFIX + objection)
    node = _read_own(settings)
    earlier = _hooks_reason(node)
    if earlier and earlier.text != text:
        _update(settings, "state=drain", f"reason={earlier._replace(text=text)}")
    if is_out(node):
        return True
    if obeys_breaker and (is_breaker_open or not _may_be_out(settings)):
        return False
    _update(settings, "state=drain", f"reason={Reason(text)}")
    if not obeys_breaker:
        return True
    # Nodes with one cause drain at the same moment, so each counts again.
    time.sleep(RECOUNT_AFTER_S)
    return _may_be_out(settings) or not resume(settings)


def resume(settings: Settings) -> bool:
    """Returns whether the node had the hooks' drain, and no longer has it."""
    node = _read_own(settings)
    if not _hooks_reason(node) or node.states & REBOOTING:
        return False
    # Slurm sets a drained node DOWN if it stops answering. Otherwise RESUME would undo more than the drain.
    _update(settings, "state=resume" if "down" in node.states else "state=undrain")
    return True


def _hooks_reason(node: Node) -> Reason | None:
    reason = own_reason(node)
    return reason if reason and reason.text.startswith(PREFIX) else None


def _may_be_out(settings: Settings) -> bool:
    """The first node may always go. So may any, if the cluster cannot be counted."""
    try:
        total, drained = nodes.count(_read().values())
    except programs.SlurmError:
        return True
    ahead = drained.index(settings.node) if settings.node in drained else len(drained)
    return ahead == 0 or 100 * ahead < settings.breaker_percent * total


def _read_own(settings: Settings) -> Node:
    found = _read(f"--nodes={settings.node}")
    if settings.node not in found:
        raise programs.SlurmError(f"no partition has a node named {settings.node!r}")
    return found[settings.node]


def _read(*filters: str) -> dict[str, Node]:
    try:
        return nodes.parse_nodes(programs.run(*nodes.SINFO, *filters).stdout)
    except ValueError as error:
        raise programs.SlurmError(f"the answer of sinfo cannot be read: {str(error)[:200]!r}") from None


def _update(settings: Settings, *changes: str) -> None:
    programs.run("scontrol", "update", f"nodename={settings.node}", *changes)

"""The condition that a repair gets no further without a person."""

from collections.abc import Callable

from dcgmi_py import types
from hostengine.core.node import Node
from hostengine.modules.policy.conditions import Condition
from hostengine.modules.policy.monitors import Monitor, PolicyViolation
from hostengine.modules.policy.stored import Episode
from hostengine.modules.policy.subjects import THE_NODE

CurrentRepair = Callable[[], types.Repair | None]  # The one that is open, or has ended and keeps something out.

APPROVE = "`dcgmi_py repair approve {id}`"
RETURN = (
    f"The node or its GPU stays out. {APPROVE} tries again, and `dcgmi_py repair cancel {{id}} --resume` returns it"
)
ADVICE = {
    "limit": f"This node has been repaired too often. Look into why, and let it go on with {APPROVE}",
    "breaker": f"Too many nodes are out, so this one still takes work. {APPROVE} takes it out anyway",
    "operator": f"Someone else has drained the node. End that drain, or go on with {APPROVE}",
    "level": "The remedy is beyond what --repair allows. Apply it yourself",
    "service": "No remedy of the engine's helps. Have the node serviced",
    "failed": RETURN,
    "cancelled": RETURN,
}


class RepairMonitor(Monitor):
    def __init__(self, node: Node, condition: Condition, current: CurrentRepair) -> None:
        super().__init__(node, THE_NODE, condition)
        self._current = current

    def violations(self, now: float) -> list[PolicyViolation]:
        repair = self._current()
        if not repair:
            return []
        reason = _reason(repair)
        if reason not in ADVICE:
            return []
        text = f"repair {repair['id']} needs a person ({reason}): {repair['summary']}"
        if not repair["needs_person"]:
            text += f". It ended with: {repair['reason']}"
        advice = f"{ADVICE[reason].format(id=repair['id'])}. `dcgmi_py repair explain` has its steps"
        details = {"repair": repair["id"]}
        return [PolicyViolation(None, text, rule=reason, is_failure=True, details=details, advice=advice)]

    def is_unknown(self, episode: Episode) -> bool:
        """A repair forgets its reason while it waits for a new engine's readings, or a detached GPU. That ends nothing.

        Nor does another reason that takes its place.
        """
        repair = self._current()
        return repair is not None and (_reason(repair) in ADVICE or repair["steps"][-1]["name"] in ("wait", "stop"))


def _reason(repair: types.Repair) -> str:
    return repair["needs_person"] or repair["state"]

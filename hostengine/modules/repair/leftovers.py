"""A drain of the engine's that nothing stored accounts for, as after a kill while the disk was full."""

import re

from hostengine.core.remedy import Remedy
from hostengine.modules.repair.stored import WHOLE_NODE, Cure, Fault
from hostengine.schedulers.scheduler import DrainedBy, NodeState

RULE = "earlier_drain"
# The reasons of work that was under way. What has failed is a person's, and Slurm's hooks end their own drain.
_UNDER_WAY = re.compile(r"(hostengine: )?(maintenance; )?(repair \d+: .*|maintenance( \[.*)?)", re.DOTALL)


def fault_of(state: NodeState) -> Fault | None:
    """It stands for whatever the drain was for, and asks for a test and no remedy."""
    if state.drained_by is not DrainedBy.ENGINE or not _UNDER_WAY.fullmatch(state.reason):
        return None
    return Fault(RULE, None, RULE, Cure(Remedy.NONE, WHOLE_NODE), f"an earlier engine's drain ({state.reason})")

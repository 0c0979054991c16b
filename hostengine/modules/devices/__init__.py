"""Who holds a GPU, and unbinding, binding, resetting and handing over one."""

from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.memberships import MembershipRestorer
from hostengine.modules.devices.operations import Operations
from hostengine.modules.devices.resets import Resets
from hostengine.modules.devices.stored import (
    AWAITED_MEMBERSHIPS,
    FABRIC_LACKS_RESET,
    HANDED_OVER,
    HANDOVERS,
    PODS_PAUSED,
    RESETS,
    STOPPED,
    is_persistence_paused,
    is_resetting,
)

TABLES = (RESETS, AWAITED_MEMBERSHIPS, STOPPED, PODS_PAUSED, FABRIC_LACKS_RESET, HANDED_OVER, HANDOVERS)

__all__ = [
    "RESETS",
    "TABLES",
    "Holders",
    "MembershipRestorer",
    "Operations",
    "Resets",
    "is_persistence_paused",
    "is_resetting",
]

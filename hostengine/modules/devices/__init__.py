"""Who holds a GPU, and unbinding, binding and resetting one."""

from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.operations import Operations

__all__ = ["Holders", "Operations"]

"""A maintenance: the engine gets out of the way of a client's command, and comes back when that is over."""

from hostengine.modules.maintenance.maintenances import Maintenances
from hostengine.modules.maintenance.steps import Peers
from hostengine.modules.maintenance.stored import MAINTENANCES

__all__ = ["MAINTENANCES", "Maintenances", "Peers"]

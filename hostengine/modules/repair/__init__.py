"""Takes a sick node out of its scheduler, repairs it, tests it and returns it.

The work is in `repairs`, which only an engine with a scheduler loads.
"""

from hostengine.modules.repair.history import abandon
from hostengine.modules.repair.peers import Peers
from hostengine.modules.repair.report import current, find, views
from hostengine.modules.repair.stored import DISMISSED, REPAIRS, Hindrance

TABLES = (REPAIRS, DISMISSED)

__all__ = ["REPAIRS", "TABLES", "Hindrance", "Peers", "abandon", "current", "find", "views"]

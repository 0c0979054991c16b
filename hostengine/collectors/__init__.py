"""The sources of entities and values. Importing a PolledCollector here starts it, and declares its fields and rules."""

from hostengine.collectors import checks as checks
from hostengine.collectors import fabric as fabric
from hostengine.collectors import host as host
from hostengine.collectors import pci as pci
from hostengine.collectors import pci_log as pci_log
from hostengine.collectors import ports as ports

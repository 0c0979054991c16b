"""What the file of --config holds. `config.py` reads it, and is loaded only where there is one."""

from collections.abc import Mapping
from typing import NamedTuple

from hostengine.core.site import Expected, Ignored
from hostengine.modules.config import entries
from hostengine.modules.repair.settings import RepairSettings
from hostengine.options.file_flags import FileFlag
from hostengine.services.declarations import Declarations


class Config(NamedTuple):
    flags: Mapping[str, FileFlag] = {}  # By the attribute that each sets.
    expected: Mapping[str, Expected] = {}
    thresholds: Mapping[str, Mapping[str, float]] = {}
    ignored: tuple[Ignored, ...] = ()
    declarations: Declarations = Declarations()
    repair: RepairSettings = RepairSettings()
    settings: tuple[entries.Entry, ...] = ()
    overridden: tuple[str, ...] = ()  # The keys that have no effect, as a flag or a variable wins.

    @property
    def notices(self) -> list[str]:
        if not self.overridden:
            return []
        keys = ", ".join(self.overridden)
        return [f"a flag or a variable overrides these keys of {self.declarations.file}: {keys}"]

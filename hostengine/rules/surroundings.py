"""What a GPU's own values cannot tell its rules: what its slot has had, and what the other GPUs have."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from hostengine.core.records import Link


class Slot(Protocol):
    """What is stored of a GPU's slot."""

    @property
    def best_pcie_width(self) -> int:
        """The widest link that this slot has had with this model, or 0."""

    @property
    def best_pcie_generation(self) -> int:
        """Likewise, the fastest."""

    @property
    def remembered_links(self) -> Mapping[int, str]:
        """The NVLinks that this slot has had up with this model, each with its far end."""


class Surroundings(Slot, Protocol):
    @property
    def is_booting(self) -> bool:
        """The node started so lately that its services may not be up."""

    @property
    def is_driver_new(self) -> bool:
        """Likewise, the driver was loaded or attached on request."""

    @property
    def is_on_switches(self) -> bool:
        """The GPUs of this model are joined by NVSwitches."""

    @property
    def links_of_model(self) -> Sequence[Sequence[Link]]:
        """The links of each attached GPU of this model, its own among them."""

    @property
    def has_absent_peers(self) -> bool:
        """Some slot's GPU cannot hold up its end of a direct link."""

    def is_peer_absent(self, far_end: str) -> bool:
        """The GPU at this end of a remembered link may be unable to hold it up."""

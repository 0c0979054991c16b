"""The entities that are no GPUs, for the commands that show them beside those."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import EntityEntry


def of_kind(entities: list[EntityEntry], kind: str) -> list[EntityEntry]:
    return [entity for entity in entities if entity["kind"] == kind]

"""PyYAML's loader, with limits on what a file holds once its aliases are written out."""

from typing import Any

from yaml import AliasEvent, Node, SafeLoader, ScalarEvent

MAX_VALUES = 100_000  # Keys, lists and mappings count too.
MAX_CHARACTERS = 8_000_000
MAX_DEPTH = 100


class OverLimit(Exception):
    def __init__(self, limit: str, event: Any) -> None:
        self.limit = limit
        self.line: int = event.start_mark.line + 1


class BoundedLoader(SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._characters = 0
        self._depth = 0
        self._anchored: dict[Node | None, tuple[int, int]] = {}  # The values and characters that an alias stands for.

    def compose_node(self, parent: Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth == MAX_DEPTH:
            raise OverLimit(f"{MAX_DEPTH} levels of nesting", event)
        values_before = self._values
        characters_before = self._characters
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1

        if isinstance(event, AliasEvent):
            values, characters = self._anchored.get(node, (1, 0))  # It is absent while the alias is inside it.
            self._count(values, characters, event)
            return node
        self._count(1, len(event.value) if isinstance(event, ScalarEvent) else 0, event)
        if event.anchor:
            self._anchored[node] = (self._values - values_before, self._characters - characters_before)
        return node

    def _count(self, values: int, characters: int, event: Any) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES:
            raise OverLimit(f"{MAX_VALUES:,} values, with its aliases written out", event)
        if self._characters > MAX_CHARACTERS:
            raise OverLimit(f"{MAX_CHARACTERS:,} characters, with its aliases written out", event)

"""The one YAML loader, for the engine and the client.

Every value stays text, or the PCI id 20e1 would be the number 200. Each knows its line, for error messages. Aliases
count as what they stand for, so a small file cannot expand into a huge one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dcgmi_py.text import BAD_BYTE, NOT_UTF8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from yaml import Node

NULL_TAGS = ("tag:yaml.org,2002:null", "!reset")  # The second is Compose's.


class UnusableFile(Exception):
    """It could not be read, so nothing is known of its content."""


class MalformedFile(UnusableFile):
    """It was read, and is wrong. The message starts with FILE:LINE."""


class YamlFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self._pairs: dict[Node, dict[str, Node]] = {}  # Or merges of merges would take exponential time.

    def value(self, name: str, node: Node) -> Value:
        place = f"{self.name}:{node.start_mark.line + 1}:{node.start_mark.column + 1}"
        return Value(place, self, name, None if node.tag in NULL_TAGS else node, node.tag)

    def pairs(self, mapping: Node) -> dict[str, Node]:
        """With those that it merges in by `<<`."""
        if mapping not in self._pairs:
            pairs = self._own_pairs(mapping)
            for source in self._merged_mappings(pairs.pop("<<", None)):
                pairs = self.pairs(source) | pairs
            self._pairs[mapping] = pairs
        return self._pairs[mapping]

    def _own_pairs(self, mapping: Node) -> dict[str, Node]:
        pairs = {}
        for key_node, node in mapping.value:
            key = key_node.value
            if not isinstance(key, str):
                raise self.value("a key", key_node).malformed("must be a single value")
            if key in pairs:
                raise self.value(_shown(key), key_node).malformed("is given twice")
            pairs[key] = node
        return pairs

    def _merged_mappings(self, node: Node | None) -> list[Node]:
        if node is None:
            return []
        value = self.value("<<", node)
        mappings = []
        for source in value.entries() if value.has_shape("sequence") else [value]:
            if not (source.node and source.has_shape("mapping")):
                raise source.malformed("must be a mapping")
            mappings.append(source.node)
        return mappings


class Value(NamedTuple):
    """A key that is absent or null has no node, and reads as empty. An absent one has its parent's place."""

    place: str
    file: YamlFile
    name: str
    node: Node | None
    tag: str = ""
    expand: Callable[[str], str] = str  # Puts in a Compose file's variables. It raises ValueError.

    def __bool__(self) -> bool:
        return self.node is not None

    def malformed(self, problem: str) -> MalformedFile:
        return MalformedFile(f"{self.place}: {self.name or 'the document'} {problem}")

    def has_shape(self, shape: str) -> bool:
        """The shapes are "scalar", "sequence" and "mapping"."""
        return getattr(self.node, "id", None) == shape

    def raw_text(self) -> str:
        if self.node and not self.has_shape("scalar"):
            raise self.malformed("must be a single value")
        return str(self.node.value) if self.node else ""

    def text(self) -> str:
        try:
            return self.expand(self.raw_text())
        except ValueError as error:
            raise self.malformed(str(error)) from None

    def with_text(self, text: str) -> Value:
        from yaml import ScalarNode

        return self._replace(node=ScalarNode("", text))

    def is_empty(self) -> bool:
        return not self.node or not self.node.value

    def required(self) -> Value:
        if self.is_empty():
            raise self.malformed("is missing or empty")
        return self

    def entries(self) -> list[Value]:
        if not self.node:
            return []
        if not self.has_shape("sequence"):
            raise self.malformed("must be a list")
        numbered = enumerate(self.node.value)
        return [self._child(f"{self.name}[{number}]", node) for number, node in numbered if node.tag != "!reset"]

    def members(self) -> dict[str, Value]:
        if not self.node:
            return {}
        if not self.has_shape("mapping"):
            raise self.malformed("must be a mapping")
        try:
            pairs = self.file.pairs(self.node)
        except RecursionError:
            raise self.malformed("merges itself") from None
        return {key: self._child(self._name_of(key), node) for key, node in pairs.items()}

    def get(self, key: str, *deeper: str) -> Value:
        absent = self._replace(name=self._name_of(key), node=None, tag="")
        value = self.members().get(key, absent)
        return value.get(*deeper) if deeper else value

    def to_python(self) -> object:
        """Dicts, lists and strings. A null is the empty string, and an alias is the same object as its anchor."""
        converted: dict[Node | None, object] = {}

        def convert(value: Value) -> object:
            if value.node in converted:
                return converted[value.node]
            if value.has_shape("mapping"):
                converted[value.node] = {key: convert(member) for key, member in value.members().items()}
            elif value.has_shape("sequence"):
                converted[value.node] = [convert(entry) for entry in value.entries()]
            else:
                converted[value.node] = value.text()
            return converted[value.node]

        try:
            return convert(self)
        except RecursionError:
            raise self.malformed("contains itself, or is nested too deeply") from None

    def _child(self, name: str, node: Node) -> Value:
        return self.file.value(name, node)._replace(expand=self.expand)

    def _name_of(self, key: str) -> str:
        return f"{self.name}.{_shown(key)}" if self.name else _shown(key)


def parse(text: str, file_name: str) -> Value:
    """One document, from text that was read with errors="replace". Only its comments may have had bad bytes."""
    import yaml

    document = only_document(parse_all(text, file_name))
    if BAD_BYTE in text:
        for token in yaml.scan(text, yaml.SafeLoader):
            if isinstance(token, yaml.ScalarToken) and BAD_BYTE in token.value:
                raise MalformedFile(f"{file_name}:{token.start_mark.line + 1}: {NOT_UTF8}")
    return document


def parse_all(text: str, file_name: str) -> list[Value]:
    """The documents that are not empty, or else one empty document."""
    import yaml

    from dcgmi_py.yaml_loader import BoundedLoader, OverLimit

    file = YamlFile(file_name)
    try:
        documents = [file.value("", node) for node in yaml.compose_all(text, BoundedLoader)]
    except OverLimit as error:  # Another program may well read it, so it is not malformed.
        raise UnusableFile(f"{file_name}:{error.line}: the file is over the limit of {error.limit}") from None
    except yaml.MarkedYAMLError as error:  # Its own text is not shown: it quotes the line, which may hold a secret.
        place = file_name
        if error.problem_mark:
            place += f":{error.problem_mark.line + 1}:{error.problem_mark.column + 1}"
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise MalformedFile(f"{place}: {error.problem}{context}{_no_break_space_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise MalformedFile(f"{file_name}:{line}: character {error.character:#x} is not allowed") from None
    except (ValueError, OverflowError):
        raise MalformedFile(f"{file_name}: it has an impossible escape") from None
    return [document for document in documents if document] or [Value(f"{file_name}:1:1", file, "", None)]


def only_document(documents: list[Value]) -> Value:
    if len(documents) > 1:
        raise documents[1].malformed("is a second one, and only one is read: give it its own file")
    return documents[0]


def _no_break_space_hint(text: str) -> str:
    """Text that is copied off a web page often has one, and no editor shows it."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    if not found:
        return ""
    line = before.count("\n") + 1
    return f". Line {line} has a no-break space, which YAML does not take for a space"


def _shown(key: str) -> str:
    """Short, and on one line, since it goes into messages."""
    return key[:80] if key.isprintable() else ascii(key[:80])

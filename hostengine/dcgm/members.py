"""Reads and fills the members of a struct. Nothing in a request is trusted."""

from collections.abc import Sequence
from typing import Any

from hostengine.dcgm.layouts import Struct, version_word
from hostengine.dcgm.status import Failure, Status


def require_version(struct: Struct, number: int) -> None:
    """For a struct that has a version of its own, inside a message."""
    if struct.version != version_word(type(struct).__name__, number):
        raise Failure(Status.VER_MISMATCH)


def counted(array: Struct, count: int) -> list[Any]:
    """The part of an array that the client says it has used."""
    if not 0 <= count <= len(array):
        raise Failure(Status.BADPARAM)
    return list(array[:count])


def fill(array: Struct, items: Sequence[object]) -> int:
    """Returns their count. A tuple fills a struct. If some do not fit the command fails, as one may be a failure."""
    if len(items) > len(array):
        raise Failure(Status.INSUFFICIENT_SIZE)
    array[: len(items)] = items
    return len(items)


def read_text(struct: Struct, member: str) -> str:
    text: bytes = getattr(struct, member)
    if len(text) == _size(struct, member):  # It has no NUL.
        raise Failure(Status.BADPARAM)
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise Failure(Status.BADPARAM) from None


def write_text(struct: Struct, member: str, text: str) -> None:
    setattr(struct, member, cut(text, _size(struct, member)))


def cut(text: str, size: int) -> bytes:
    """As many whole characters as leave room for a NUL in `size` bytes."""
    return text.encode(errors="replace")[: size - 1].decode(errors="ignore").encode()


def _size(struct: Struct, member: str) -> int:
    size: int = getattr(type(struct), member).size
    return size

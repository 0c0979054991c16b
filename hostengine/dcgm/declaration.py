"""How a command is declared."""

from collections.abc import Awaitable, Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from hostengine.dcgm.layouts import Struct, version_word
from hostengine.dcgm.session import Session


class DcgmModule(IntEnum):
    CORE = 0
    NVSWITCH = 1
    VGPU = 2
    INTROSPECT = 3
    HEALTH = 4
    POLICY = 5
    CONFIG = 6
    DIAG = 7
    PROFILING = 8
    SYSMON = 9
    MNDIAG = 10


class Request(NamedTuple):
    id: int
    version: int  # The number of the message's struct.
    message: Struct  # The handler fills it in, and it is the reply.


# One with `has_buffer` returns the used part of that.
Handler = Callable[[Session, Request], Awaitable[bytes | None]]


class Command(NamedTuple):
    handler: Handler
    struct: str
    version: int
    result: str | None
    has_buffer: bool


COMMANDS: dict[tuple[int, int], dict[int, Command]] = {}  # By module and subcommand, and then by version word.


def command(
    module: DcgmModule, subcommand: int, structs: Mapping[str, int], result: str | None = None, has_buffer: bool = False
) -> Callable[[Handler], Handler]:
    """`structs` has each struct's version number.

    `result` is the member that gets the return code, such as `info.cmdRet`. Without one the header gets it.
    With `has_buffer`, the message lacks its last member.
    """

    def declare(handler: Handler) -> Handler:
        versions = COMMANDS.setdefault((module, subcommand), {})
        for name, number in structs.items():
            versions[version_word(name, number)] = Command(handler, name, number, result, has_buffer)
        return handler

    return declare


def served_modules() -> set[int]:
    return {module for module, _ in COMMANDS}

"""From the commands of DCGM's protocol that are declared."""

from collections.abc import Iterator

from hostengine.dcgm.declaration import COMMANDS
from hostengine.dcgm.dispatch import why_unserved
from hostengine.dcgm.names import NAMES
from tools.reference.markdown import code, table

INTRODUCTION = """\
# The commands of DCGM's protocol

[DCGM's protocol](../dcgm-protocol.md) says what they do here. The names are those of DCGM 4.6's subcommands, and the
label `command` of `hostengine_dcgm_refusals_total`."""


def blocks() -> Iterator[str]:
    yield INTRODUCTION
    yield "## Served"
    yield "Any other version gets `DCGM_ST_VER_MISMATCH`. `@3.3` marks a struct as that release has it."
    yield table(["Module", "Subcommand", "Name", "Versions"], map(_served_row, sorted(COMMANDS)))
    yield "## Not served"
    yield "Many of these pass only between the parts of DCGM's engine, or serve its tests."
    yield table(["Module", "Subcommand", "Name", "Answer"], map(_unserved_row, sorted(NAMES.keys() - COMMANDS.keys())))


def _served_row(key: tuple[int, int]) -> list[str]:
    versions = sorted((each.version, each.struct) for each in COMMANDS[key].values())
    return [*map(str, key), code(NAMES[key]), "<br>".join(f"{number}: {code(struct)}" for number, struct in versions)]


def _unserved_row(key: tuple[int, int]) -> list[str]:
    return [*map(str, key), code(NAMES[key]), code(f"DCGM_ST_{why_unserved(*key).name}")]

"""From `dcgmRunDiag`, in any of its versions, to what the service takes. Its texts are those of dcgmi's flags."""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from dcgmi_py import exits
from dcgmi_py.arguments import comma_list
from dcgmi_py.diagnostics import parameters
from dcgmi_py.diagnostics.models import parse_models
from dcgmi_py.yaml_file import UnusableFile
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.entities import our_group
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import read_text
from hostengine.dcgm.session import Session
from hostengine.services.diagnostics import NewDiagnostic

FAIL_EARLY = 0x10
HEARTBEATS = 0x20
NO_GROUP = 0x7FFFFFFA
WHOLE_NODE = "*,cpu:*"  # What dcgmi sends without `-i`, also beside a group.


async def read_request(session: Session, run: Struct) -> NewDiagnostic:
    if read_text(run, "fakeGpuList"):
        raise Refusal(Code.INVALID, "there are no fake GPUs here: `hostengine --simulate` has simulated ones")
    with _as_refusal():
        if expected := _optional_text(run, "expectedNumEntities"):
            parameters.require_count(expected, await session.services.node.list_gpus(session.caller))
        configuration = read_text(run, "configFileContents")
        models = await asyncio.to_thread(parse_models, configuration, "the configuration") if configuration else {}
        clock_events = read_text(run, "clocksEventMask")
        return NewDiagnostic.of(
            **_tests(run),
            **_gpus(run),
            parameters=parameters.parse(_texts(run.testParms)),
            models=models,
            fail_early=bool(run.flags & FAIL_EARLY),
            timeout_s=run.timeoutSeconds or None,
            ignored_errors=parameters.ignored_errors(_optional_text(run, "ignoreErrorCodes")),
            ignored_clock_events=parameters.clock_events(clock_events) if clock_events else 0,
        )


def _tests(run: Struct) -> dict[str, object]:
    """As in DCGM, names stand in place of the level."""
    names = _texts(run.testNames)
    if not names:
        return {"level": run.validate}
    level = parameters.level_of(names)
    return {"tests": names} if level is None else {"level": level}


def _gpus(run: Struct) -> dict[str, object]:
    listed = _optional_text(run, "entityIds") or _optional_text(run, "gpuList")
    if listed and listed != WHOLE_NODE:
        return {"entities": parameters.without_cpus(comma_list(listed))}
    if run.groupId != NO_GROUP:
        return {"group": our_group(run.groupId)}
    if not listed:
        raise Refusal(Code.INVALID, "give either entities or a group")
    return {}


def _optional_text(run: Struct, member: str) -> str:
    """For a member that only some versions have."""
    return read_text(run, member) if hasattr(run, member) else ""


def _texts(array: Struct) -> list[str]:
    """The list ends at its first empty text."""
    texts = list(takewhile(bool, (each.value for each in array)))
    if any(len(text) == len(array[0]) for text in texts):
        raise Refusal(Code.INVALID, "a test's name or a parameter is too long")
    return [text.decode(errors="replace") for text in texts]


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (exits.Failure, argparse.ArgumentTypeError, UnusableFile) as error:
        raise Refusal(Code.INVALID, str(error)) from None

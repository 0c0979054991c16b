"""The fields of the node in which DCGM tells how diagnostics are going. Each gets a sample when a test ends."""

from typing import NamedTuple

from hostengine.dcgm.layouts import layout, version_word
from hostengine.dcgm.members import write_text
from hostengine.dcgm.session import Session
from hostengine.services.diagnostics import EndedTest

PROGRESS = 362
TEST_OF_FIELD = {
    350: "memory",
    351: "diagnostic",
    352: "pcie",
    353: "targeted_stress",
    354: "targeted_power",
    355: "memory_bandwidth",
    356: "memtest",
    357: "pulse_test",
    360: "software",
}
STATUS_FIELDS = frozenset((PROGRESS, *TEST_OF_FIELD))


class StatusSample(NamedTuple):
    time: float
    value: int | bytes


async def status_samples(session: Session, field: int) -> list[StatusSample]:
    """Oldest first."""
    tests = await session.services.diagnostics.list_ended_tests(session.caller)
    if field == PROGRESS:
        return [StatusSample(test.time, _progress(test)) for test in tests]
    return [StatusSample(test.time, test.error_id) for test in tests if test.name == TEST_OF_FIELD[field]]


def _progress(test: EndedTest) -> bytes:
    status = layout("dcgmDiagStatus_v1")(version_word("dcgmDiagStatus_v1", 1), test.total, test.number)
    write_text(status, "testName", test.name)
    status.errorCode = test.error_id
    return bytes(status)

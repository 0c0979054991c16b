"""What the counting of XIDs keeps in memory."""

import gc

import pytest

from hostengine.core.xid_counter import LATE_LOG_S, TrackedXid
from tests.core.bench import Bench


def count_tracked():
    gc.collect()
    return sum(type(each) is TrackedXid for each in gc.get_objects())


@pytest.mark.parametrize(("source", "kept_s"), [("kernel_log", 0), ("nvml", LATE_LOG_S)])
def test_xids_that_the_other_source_never_tells_of_are_forgotten(source, kept_s):
    bench = Bench(gpus=1).run(3)
    before = count_tracked()
    for _ in range(20):
        bench.xid(0, 13, source)
    assert count_tracked() == before + 20
    for _ in range(kept_s // 2 + 10):
        bench.tick(2)
    assert count_tracked() == before

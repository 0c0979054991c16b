"""What lets an engine at rest sleep between two heartbeats."""

import asyncio

import pytest

from hostengine.core.notices import Notice
from hostengine.core.parts import Parts
from hostengine.engine.poll_thread import PollThread
from hostengine.hotplug.kernel_log import READS_PER_POLL, KernelLog
from hostengine.hotplug.kmsg import RECORD_BYTES
from tests.core.bench import Bench


@pytest.mark.parametrize("last", [lambda: True, lambda: 1 / 0])
def test_the_loop_is_woken_only_for_news_or_an_exception(last):
    answers = [lambda: False, lambda: False, last]

    async def woken_with():
        left = asyncio.get_running_loop().create_future()
        thread = PollThread("test", 0.01, lambda: answers and answers.pop(0)(), lambda: left.set_result(len(answers)))
        try:
            return await asyncio.wait_for(left, 30)
        finally:
            thread.stop()

    assert asyncio.run(woken_with()) == 0


def test_the_kernel_log_has_news_until_all_of_it_is_read(tmp_path):
    path = tmp_path / "dev/kmsg"
    log = KernelLog(tmp_path, Parts([]))
    log.poll()
    assert not log.has_news()  # Both readers know that it is missing.

    path.parent.mkdir()
    path.write_text("")
    log = KernelLog(tmp_path, Parts([]))
    log.poll()
    assert not log.has_news()
    count = READS_PER_POLL * 3 // 2
    filler = "".join(f"6,{number},5,-;{'x' * (RECORD_BYTES - 20)}\n" for number in range(count))
    path.write_text(f"{filler}4,{count},5,-;NVRM: Xid (PCI:0000:1a:00): 79, fallen off\n")
    codes = []
    while log.has_news():
        codes += [sighting.code for sighting in log.poll()]
    assert codes == [79]


def test_a_node_is_at_rest_only_while_nothing_is_under_way():
    bench = Bench(gpus=2)
    assert not bench.node.is_at_rest
    assert bench.run(3).node.is_at_rest
    bench.node.notices.append(Notice("part_failed", "after the step"))
    bench.node.take_notices(bench.now + 0.01)
    assert not bench.node.is_at_rest  # The modules have yet to evaluate it.
    assert bench.run(1).node.is_at_rest
    bench.node.refresh()
    assert not bench.node.is_at_rest
    bench.cards[1].fault = "lost"
    assert not bench.run(3).node.is_at_rest
    bench.cards[1].fault = None
    assert bench.run(20).node.is_at_rest
    bench.unbind(1, blocked=True)
    assert not bench.run(5).node.is_at_rest

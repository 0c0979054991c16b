"""The engine's loop with collectors, and without the driver."""

import asyncio
import threading
import time

import pytest

from hostengine.collectors import pci, polled
from hostengine.collectors.start import add_collectors
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing
from hostengine.core.node import BASIC_WATCH
from hostengine.core.plan import LiveWatch
from hostengine.engine import About, Engine, reader_thread
from hostengine.hotplug.sysfs import Sysfs
from hostengine.modules import TABLES
from hostengine.sim.tree import DEVICES, GPU_CLASS, SWITCH_CLASS, Tree
from hostengine.store.database import Database

CARD = Entity("pci", "0000:1a:00.0")
PART = "collector/pci"


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "host")
    tree.add_device(CARD.key, 0x2330, GPU_CLASS)
    return tree


@pytest.fixture
def run(tmp_path, tree):
    """Runs a coroutine beside an engine that watches the PCI collector's fields."""

    async def beside_engine(scenario):
        sysfs = Sysfs(tree.root)
        engine = Engine(About("node", 0, False), Database(tmp_path, TABLES), sysfs, 0)
        add_collectors(engine, sysfs, [])
        engine.node.live = [BASIC_WATCH, LiveWatch(tuple(pci.COUNTERS), 0.5)]
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            await engine.started()
            await scenario(engine)
            running.cancel()

    return lambda scenario: asyncio.run(beside_engine(scenario))


async def until(engine, condition):
    assert await engine.until(condition, 30)


def fatal(engine):
    return engine.node.latest(CARD, pci.FATAL, time.monotonic())


def test_it_finds_gpus_and_switches_and_follows_the_bus(run, tree):
    tree.add_device("0000:1a:00.1", 0x22BA, 0x040300)  # The card's audio function.
    tree.add_device("0000:00:00.0", 0x22B2, 0x060400)  # A root port of a Grace CPU.
    tree.add_device("0000:1a:00.4", 0x2330, GPU_CLASS)
    tree.write(f"{DEVICES}/0000:1a:00.4/physfn", "")
    tree.add_device("0000:03:00.0", 0x2000, 0x030000)
    tree.write(f"{DEVICES}/0000:03:00.0/vendor", "0x1a03")

    async def scenario(engine):
        await until(engine, lambda: engine.node.present == [CARD])
        tree.add_device("0000:c1:00.0", 0x22A3, SWITCH_CLASS)
        await until(engine, lambda: engine.node.present == [CARD, Entity("pci", "0000:c1:00.0")])
        (tree.root / DEVICES / CARD.key).rename(tree.root / "gone")
        await until(engine, lambda: CARD not in engine.node.present)
        assert not engine.node.cache.of(CARD)

    run(scenario)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Undefined 0\nDLP 2\nTLP 2\nTOTAL_ERR_FATAL 3", 3),
        ("Data Link Protocol 1\nSurprise Down Error 0\nTOTAL_ERR_FATAL 1", 1),
        ("DLP 2", Missing.FAILED),
        ("TOTAL_ERR_FATAL -1", Missing.OUT_OF_RANGE),
        (None, Missing.NOT_SUPPORTED),
    ],
)
def test_a_counter_has_its_total_or_a_reason(run, tree, text, value):
    if text:
        tree.write(f"{DEVICES}/{CARD.key}/aer_dev_fatal", text)

    async def scenario(engine):
        await until(engine, lambda: fatal(engine) == value)

    run(scenario)


@pytest.mark.parametrize("method", ["find", "read", "step", "poll"])
def test_one_that_raises_is_logged_once_and_tried_again(run, monkeypatch, caplog, method):
    monkeypatch.setattr("hostengine.core.parts.RECOVERY_S", 1)

    async def scenario(engine):
        with monkeypatch.context() as patch:
            patch.setattr(pci.PciCollector, method, lambda *arguments: {}["secret"])
            await until(engine, lambda: list(engine.node.parts.failures) == [PART])
        await until(engine, lambda: not engine.node.parts.failures)
        events = [event for event in engine.journal.since(0) if event["kind"].startswith("part_")]
        assert [event["kind"] for event in events] == ["part_failed", "part_recovered"]
        assert "secret" not in str(events)
        assert caplog.text.count("KeyError: 'secret'") == 1

    run(scenario)


def test_one_that_cannot_be_created_is_tried_again(run, monkeypatch):
    monkeypatch.setattr(pci.PciCollector, "__init__", lambda *arguments: 1 / 0)

    async def scenario(engine):
        assert list(engine.node.parts.failures) == [PART]
        monkeypatch.undo()
        await until(engine, lambda: CARD in engine.node.present)

    run(scenario)


def test_one_that_stalls_has_one_read_outstanding_and_holds_up_no_other(run, tree, monkeypatch):
    monkeypatch.setattr(reader_thread, "STALL_S", 1)
    released = threading.Event()
    calls = []

    def stall(collector):
        calls.append(threading.current_thread())
        released.wait()
        return [polled.Found(CARD)]

    async def scenario(engine):
        monkeypatch.setattr(pci.PciCollector, "find", stall)
        await until(engine, lambda: PART in engine.node.parts.failures)
        tree.write("sys/module/nvidia/version", "580.1")
        await until(engine, lambda: engine.node.host.module_version == "580.1")
        assert len(calls) == 1
        assert calls[0] is not threading.main_thread()
        released.set()
        await until(engine, lambda: len(calls) > 1)

    run(scenario)


def test_sysfs_is_not_read_on_the_loop(run, monkeypatch):
    async def scenario(engine):
        threads = []
        poll = Sysfs.poll
        monkeypatch.setattr(Sysfs, "poll", lambda *given: threads.append(threading.current_thread()) or poll(*given))
        await engine.rescan()
        assert threads
        assert threading.main_thread() not in threads

    run(scenario)


def test_an_engine_whose_core_cannot_step_ends_and_does_not_go_on_looking_well(run):
    async def scenario(engine):
        engine.node.inventory = None
        engine.refresh()
        await asyncio.sleep(30)

    with pytest.raises(ExceptionGroup) as caught:
        run(scenario)
    assert caught.group_contains(AttributeError)


def test_a_poll_of_sysfs_that_stalls_is_reported(run, monkeypatch):
    monkeypatch.setattr(reader_thread, "STALL_S", 1)
    released = threading.Event()
    poll = Sysfs.poll

    async def scenario(engine):
        monkeypatch.setattr(Sysfs, "poll", lambda *given: released.wait() and poll(*given))
        await until(engine, lambda: "collector/nvml" in engine.node.parts.failures)
        released.set()

    run(scenario)


def test_a_failed_read_of_the_kernel_log_is_tried_again_though_the_log_is_quiet(run, monkeypatch):
    monkeypatch.setattr("hostengine.core.parts.RECOVERY_S", 1)

    async def scenario(engine):
        with monkeypatch.context() as patch:
            patch.setattr(engine.kernel_log, "poll", lambda: 1 / 0)
            engine.read_kernel_log()
        assert list(engine.node.parts.failures) == ["collector/kernel_log"]
        await until(engine, lambda: not engine.node.parts.failures)

    run(scenario)

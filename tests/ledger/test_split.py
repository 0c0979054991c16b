"""The rule, and that nothing is lost or charged twice on the way from a card's readings to a report."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostengine.modules.ledger.accounts import KEYS, Account, Entry, gap, stored_name
from hostengine.modules.ledger.file import Batch, LedgerFile
from hostengine.modules.ledger.meter import Mark, Reading, charge
from hostengine.modules.ledger.report import Question
from hostengine.modules.ledger.split import IDLE_ACCOUNT, Partition, split

ANN, BOB, CAT = (Account(name, job=name[0], uid=uid) for uid, name in enumerate(("ann", "bob", "cat"), 1000))
START = 1_790_000_000.0


def figures(usages):
    return {
        account: pytest.approx((each.seconds, each.busy_seconds, each.energy_j)) for account, each in usages.items()
    }


def test_time_held_is_split_equally_and_time_busy_by_load():
    usages = split([Partition(1, 0.8, {ANN: 60, BOB: 20, CAT: 0})], 30, 3000)
    assert figures(usages) == {ANN: (10, 18, 2000), BOB: (10, 6, 800), CAT: (10, 0, 200)}


def test_a_mig_instance_is_its_share_of_the_card():
    partitions = [Partition(3 / 7, "not_supported", {ANN: 1}), Partition(1 / 7, "not_supported", {})]
    usages = split(partitions, 7, 700)
    assert figures(usages) == {ANN: (3, 0, 300), IDLE_ACCOUNT: (4, 0, 400)}
    assert (usages[ANN].measured_busy_seconds, usages[ANN].busy_reason) == (None, "not_supported")


def charges_for(*counters, binding="a"):
    mark = None
    for number, counter in enumerate(counters):
        reading = Reading("a" if number == 0 else binding, counter, [Partition(1, 1, {ANN: 1})])
        _, usages, mark = charge(mark, Mark("run", "boot", 5 * number, START), reading)
    return usages


def test_energy_that_was_not_measured_has_a_reason_and_is_not_zero():
    assert charges_for(1000, 9000)[ANN].measured_energy_j == 8
    for usages, reason in (
        (charges_for("not_supported", "not_supported"), "not_supported"),
        (charges_for(9000, 1000), "counter_reset"),
        (charges_for(0, 10**12), "counter_reset"),
        (charges_for(1000, 9000, binding="b"), "counter_reset"),
    ):
        assert (usages[ANN].seconds, usages[ANN].measured_energy_j, usages[ANN].energy_reason) == (5, None, reason)


def test_the_energy_of_a_time_without_readings_is_not_the_next_tenants():
    usages = charges_for(1000, "failed", 9000)
    assert (usages[ANN].measured_energy_j, usages[gap("no_sample")].energy_j) == (None, 8)


def test_no_name_passes_for_another_or_for_a_row_of_the_ledger():
    names = ["(idle)", "\\(idle)", "a\nb", "a\\nb", "\udcff", "é" * 500, "é" * 501]
    stored = {stored_name(name) for name in names}
    assert len(stored) == len(names)
    assert all(name.isprintable() and name[0] != "(" and len(name.encode()) <= 160 for name in stored)


loads = st.dictionaries(st.sampled_from([ANN, BOB, CAT]), st.integers(0, 100))  # Time-slicing and MPS look alike.
busy = st.integers(0, 100).map(lambda percent: percent / 100) | st.just("not_supported")
unmatched = st.frozensets(st.sampled_from([ANN, BOB]))
instances = st.lists(st.builds(Partition, st.sampled_from([1 / 7, 2 / 7]), busy, loads, unmatched), max_size=3)
layouts = st.builds(Partition, st.just(1), busy, loads, unmatched).map(lambda whole: [whole]) | instances
EVENTS = ("detach", "unreadable", "reset", "rebind", "clock", "pause", "stop", "kill", "reboot", "save", "retry")
steps = st.tuples(layouts, st.integers(0, 700), st.sampled_from(EVENTS) | st.none(), st.integers(-(10**6), 10**6))


class Card:
    """A card, its engine and its file. It keeps its own count of the time and the energy."""

    def __init__(self, folder):
        self.file = LedgerFile(Path(folder, "ledger.db"))
        self.now = Mark("0", "0", 0.0, START)
        self.binding = "0"
        self.counter_j = 10**9
        self.seconds = 0
        self.energy_j = 0
        self.has_reset = False
        self.mark = None
        self.entries = []
        self.batch = None
        self.look([])
        self.save()

    def run(self, seconds, watts):
        self.now = self.now._replace(monotonic=self.now.monotonic + seconds, unix=self.now.unix + seconds)
        self.seconds += seconds
        self.counter_j += seconds * watts
        self.energy_j += seconds * watts

    def look(self, partitions, counter=None):
        reading = Reading(self.binding, counter or self.counter_j * 1000, partitions)
        seconds, usages, self.mark = charge(self.mark, self.now, reading)
        assert all(min(each.seconds, each.busy_seconds, each.energy_j) >= 0 for each in usages.values())
        assert sum(each.busy_seconds for each in usages.values()) <= seconds + 1e-9
        self.entries += [(key, Entry(self.now.unix - seconds, self.now.unix, each)) for key, each in usages.items()]

    def save(self):
        self.batch = Batch(str(self.seconds) + str(len(self.entries)), self.entries, {"gpu": self.mark})
        self.file.save(self.batch)
        self.entries = []

    def restart(self):
        self.now = self.now._replace(run=self.now.run + "+")
        self.entries = []
        self.mark = self.file.marks()["gpu"]

    def reset(self):
        self.counter_j = 0
        self.has_reset = True

    def step(self, partitions, watts, event, number):
        self.run(5, watts)
        if event == "detach":
            self.look("detached", "no_sample")
            return
        if event in ("reset", "rebind"):
            self.reset()
            self.binding += "+" if event == "rebind" else ""
        elif event == "clock":
            self.now = self.now._replace(unix=self.now.unix + number)
        elif event == "pause":
            self.run(abs(number), watts)
        elif event == "kill":
            self.restart()
        self.look(partitions, "failed" if event == "unreadable" else None)
        if event in ("save", "stop", "reboot"):
            self.save()
        if event in ("stop", "reboot"):
            self.restart()
            self.run(abs(number), watts)
        if event == "reboot":
            self.reset()
            self.binding += "+"
            self.now = self.now._replace(boot_id=self.now.boot_id + "+", monotonic=1.0)
            self.run(5, watts)
            self.look(partitions)
            self.save()
        if event == "retry":
            self.file.save(self.batch)


@settings(max_examples=60, deadline=None)
@given(st.lists(steps, max_size=15), st.integers(0, 100))
def test_tenants_idle_time_and_gaps_add_up_to_the_cards_own_time_and_energy(history, cut_s):
    with tempfile.TemporaryDirectory() as folder:
        card = Card(folder)
        for step in [*history, ([], 100, "save", 0)]:
            card.step(*step)
        card.file.tidy(card.now.unix)
        cut = START + cut_s
        for by in KEYS:
            rows = card.file.report(Question(by, until=cut), []) + card.file.report(Question(by, since=cut), [])
            assert sum(row["gpu_seconds"] for row in rows) == pytest.approx(card.seconds, abs=0.02)
            energy_j = sum(row["energy_j"] or 0 for row in rows)
            if card.has_reset:  # What the counter forgot is said to be missing.
                assert energy_j <= card.energy_j + 0.02
                is_whole = energy_j == pytest.approx(card.energy_j, abs=0.02)
                assert is_whole or any("energy_j" in row["missing"] for row in rows)
            else:
                assert energy_j == pytest.approx(card.energy_j, abs=0.02)

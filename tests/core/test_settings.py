"""What the file's entries come to for one GPU, and how a setting is judged."""

import pytest

from hostengine.core import occupancy
from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.core.messages import Identity
from hostengine.core.site import SETTING_NAMES
from hostengine.modules.config.declared import Setting
from hostengine.modules.config.entries import Entry, Wanted, unmatched, wanted_of
from hostengine.modules.config.settings import PERSISTENCE, SETTINGS, check
from hostengine.modules.config.unmet import SM_CLOCK, Unmet, judge

BUS_ID = "00000000:1A:00.0"
GPU = Gpu(0, Binding(BUS_ID, 1), Identity("GPU-a", "NVIDIA A100-SXM4-80GB", 0, 0))


def limit(watts, **more):
    return Entry({"power_limit_w": watts}, **more)


def test_the_most_specific_entry_wins_and_of_equals_the_last():
    entries = [limit(1, gpus=("GPU-a",)), limit(2, gpus=(BUS_ID,)), limit(3, model="a100"), limit(5), limit(4)]
    assert [wanted_of(entries[first:], GPU)["power_limit_w"].value for first in range(4)] == [1, 2, 3, 4]


def test_an_entry_takes_its_options_only_from_those_for_the_same_setting():
    entries = [limit(4, on_drift="undo", is_required=True), limit(3, model="A100", is_required=False)]
    found = wanted_of([*entries, Entry({"ecc_mode": True})], GPU)
    assert found == {"power_limit_w": Wanted(3, "undo", False), "ecc_mode": Wanted(True, "report", False)}


def test_a_model_matches_by_whole_words():
    entries = [limit(1, model=model) for model in ("A10", "A100 40GB", "a100 80gb")] + [limit(2, gpus=("GPU-b",))]
    assert list(unmatched(entries, [GPU])) == ["A10", "A100 40GB", "GPU-b"]
    assert wanted_of(entries[:2], GPU) == {}


def test_every_setting_can_be_ignored():
    assert tuple(SETTINGS) == SETTING_NAMES


def test_the_pause_doubles_up_to_a_limit_and_starts_anew_after_a_calm():
    setting = Setting(Wanted(1))
    pauses = []
    for _ in range(8):
        setting.back_off(max(0, setting.retry_at))
        pauses.append(setting.pause_s)
    setting.back_off(setting.retry_at + 601)
    assert [*pauses, setting.pause_s] == [10, 20, 40, 80, 160, 320, 600, 600, 10]


def test_only_a_clock_well_above_its_lock_is_drift_and_a_low_one_does_not_end_it():
    def judged(clock, before=None):
        return judge("locked_clocks_mhz", (900, 1000), {SM_CLOCK: clock}, before)

    assert [judged(clock) for clock in (210, 1005, Missing.NOT_SUPPORTED)] == [None] * 3
    assert judged(210, judged(1410)).rule == "setting_drift"


def test_a_value_that_cannot_be_read_is_no_pass_and_ends_no_drift():
    def judged(value, before=None):
        return judge("persistence_mode", True, {PERSISTENCE: value}, before)

    assert [judged(1), judged(Missing.NO_SAMPLE), judged(1, judged(0))] == [None] * 3
    assert judged(Missing.NO_PERMISSION).rule == "setting_unread"
    assert judged(Missing.NO_PERMISSION, judged(0)) == Unmet("setting_drift", "off")


@pytest.mark.parametrize(("mode", "links", "words"), [(Missing.NO_PERMISSION, 0, "socket"), (1, 10, "must stay on")])
def test_persistence_mode_is_not_changed_where_that_is_unsafe(mode, links, words):
    check(GPU, "persistence_mode", False, {PERSISTENCE: 1, occupancy.CPU_LINKS: 0, occupancy.SHARED: 0})
    with pytest.raises(Refusal, match=words):
        check(GPU, "persistence_mode", False, {PERSISTENCE: mode, occupancy.CPU_LINKS: links, occupancy.SHARED: 0})

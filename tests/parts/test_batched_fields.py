"""The fields that NVML serves many to a call. The ids and packed words are nvml.h's."""

from types import SimpleNamespace

import pytest

from hostengine.core.fields import Missing
from hostengine.core.records import LINKS, THERMAL_LIMITS, Link, ThermalLimits
from hostengine.driver.bounds import Bounds
from hostengine.driver.device import Device
from hostengine.driver.rounds import Rounds
from tests.parts.nvml_mock import INVALID, LINK_COUNT, NOT_SUPPORTED, UNKNOWN, MockLibrary, Status, read, reader_of

ECC_MODE, CORRECTED, UNCORRECTED, MEMORY_TEMP, ENERGY = 1, 3, 4, 82, 83
LINK_STATE, RX_ERRORS, EFFECTIVE_BER, SYMBOL_BER = 165, 208, 220, 222
SENT, RECEIVED = 138, 139
CLEAN = 0xFFF


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    return MockLibrary(monkeypatch, tmp_path)


def mixing(first, second, status):
    return lambda entries: status if {first, second} <= {field for field, _ in entries} else 0


def test_ecc_and_link_counters_never_share_a_call(nvml):
    nvml.links([1, 1])
    nvml.fields |= {UNCORRECTED: 2, MEMORY_TEMP: 50, RX_ERRORS: [3, 4], EFFECTIVE_BER: [CLEAN, CLEAN]}
    reader = reader_of(311, 1206, 140, 1218)
    assert reader.read() == {311: 2, 1206: 7, 140: 50, 1218: 0}
    nvml.batches.clear()
    reader.read()
    asked = [{field for field, _ in entries} for entries in nvml.batches]
    assert asked == [{UNCORRECTED, MEMORY_TEMP}, {RX_ERRORS, EFFECTIVE_BER}]


@pytest.mark.parametrize("status", [NOT_SUPPORTED, INVALID, UNKNOWN])
@pytest.mark.parametrize("way", ["spoil", "spoil_entries"])
def test_fields_that_fail_together_are_read_and_then_kept_apart(nvml, way, status):
    nvml.fields |= {CORRECTED: 1, UNCORRECTED: 2, 5: 3, 6: 4, MEMORY_TEMP: 50, ENERGY: 9}
    setattr(nvml, way, mixing(CORRECTED, UNCORRECTED, status))
    reader = reader_of(310, 311, 312, 313, 140, 156)
    for _ in range(4):
        nvml.batches.clear()
        assert reader.read() == {310: 1, 311: 2, 312: 3, 313: 4, 140: 50, 156: 9}
    assert len(nvml.batches) == 3


def test_a_field_that_fails_every_call_that_it_is_in_costs_one_more_call(nvml):
    nvml.fields |= {CORRECTED: 1, UNCORRECTED: 2, ENERGY: 9}
    nvml.spoil = mixing(MEMORY_TEMP, MEMORY_TEMP, UNKNOWN)
    reader = reader_of(310, 140, 311, 156)
    for _ in range(2):
        nvml.batches.clear()
        assert reader.read() == {310: 1, 311: 2, 140: Missing.FAILED, 156: 9}
    assert len(nvml.batches) == 2


def test_the_two_directions_of_traffic_are_also_tried_apart(nvml):
    nvml.fields |= {138: 5, 139: 6}
    nvml.spoil = mixing(138, 139, INVALID)
    reader = reader_of(449)
    reader.read()
    assert reader.read() == {449: 0}


def test_plain_calls_give_what_the_batch_lacks(nvml):
    nvml.links([1, 1])
    nvml.give("nvmlDeviceGetTotalEccErrors", 7)
    nvml.give("nvmlDeviceGetRemappedRows", 1, 2, 0, 1)
    nvml.give("nvmlDeviceGetNvLinkErrorCounter", 4)
    nvml.give_struct("nvmlDeviceGetViolationStatus", "QQ", 99, 12)
    assert read(311, 394, 393, 396, 395, 409, 241) == [7, 1, 2, 0, 1, 8, 12]


def test_a_plain_call_that_fails_is_not_called_unsupported(nvml):
    nvml.give("nvmlDeviceGetTotalEccErrors", Status(UNKNOWN))
    assert read(311, 395) == [Missing.FAILED, Missing.NOT_SUPPORTED]


@pytest.mark.parametrize(("mode", "value"), [(0, Missing.NOT_SUPPORTED), (1, Missing.FAILED)])
@pytest.mark.parametrize("is_mode_untouched", [False, True])
def test_untouched_ecc_entries_are_unsupported_only_with_ecc_off(nvml, mode, value, is_mode_untouched):
    nvml.fields |= {ECC_MODE: None if is_mode_untouched else mode, UNCORRECTED: None, 31: None, 145: None}
    nvml.fields[MEMORY_TEMP] = None
    nvml.give("nvmlDeviceGetEccMode", mode, mode)
    nvml.give("nvmlDeviceGetTotalEccErrors", Status(NOT_SUPPORTED))
    assert read(300, 311, 392, 395, 140) == [mode, value, value, value, Missing.FAILED]


@pytest.mark.parametrize(
    ("words", "packed", "ratio"),
    [
        ([CLEAN] * 18, CLEAN, 0),
        ([0x314] * 18, 0x314, 3e-20),
        ([*[CLEAN] * 16, 0x306, 0x914], 0x306, 3e-6),
        ([0x10C, 0xA0D], 0x10C, 1e-12),
    ],
)
def test_error_ratios_are_the_worst_links(nvml, words, packed, ratio):
    nvml.links([1] * len(words))
    nvml.fields |= {EFFECTIVE_BER: words, SYMBOL_BER: words}
    assert read(1215, 1216, 1217, 1218) == [packed, ratio, packed, ratio]


@pytest.mark.parametrize("answer", [Status(NOT_SUPPORTED), Status(UNKNOWN), None, 0x101])
def test_a_link_that_is_down_spoils_no_other(nvml, answer):
    nvml.links([0, 1, 1])
    nvml.fields |= {EFFECTIVE_BER: [answer, 0x306, CLEAN], RX_ERRORS: [Status(UNKNOWN), 3, 4]}
    assert read(1218, 1206) == [3e-6, 7]


def test_a_link_that_is_up_and_cannot_be_read_is_not_left_out(nvml):
    nvml.links([1, 1])
    nvml.fields |= {EFFECTIVE_BER: [Status(UNKNOWN), CLEAN], RX_ERRORS: [3, None]}
    assert read(1218, 1206) == [Missing.FAILED, Missing.FAILED]


def test_links_without_counters_are_not_asked_for_singly_again(nvml):
    nvml.links([1] * 4)
    nvml.fields[RX_ERRORS] = [1, Status(NOT_SUPPORTED), Status(NOT_SUPPORTED), 2]
    reader = reader_of(1206)
    reader.read()
    nvml.batches.clear()
    assert (reader.read(), len(nvml.batches)) == ({1206: 3}, 1)


@pytest.mark.parametrize(
    ("version", "ids"),
    [
        ("550.127.05", [None, None, None, None]),
        ("570.172.08", [None, None, 252, 268]),
        ("575.51.03", [251, 253, 257, 273]),
        ("580.65.06", [251, 253, 257, 273]),
        ("580.82.07", [269, 271, 252, 268]),
        ("580.105.08", [269, 271, 252, 268]),
    ],
)
def test_ids_follow_the_drivers_version(nvml, version, ids):
    nvml.version(version)
    nvml.fields |= {number: number for number in range(251, 274)}
    assert read(1422, 1424, 1426, 1442) == [number or Missing.NOT_SUPPORTED for number in ids]


def test_thermal_limits_keep_their_sign_and_their_order(nvml):
    assert read(THERMAL_LIMITS.id) == [Missing.NOT_SUPPORTED]
    nvml.fields |= {193: -8, 194: -2, 196: 0}
    assert read(THERMAL_LIMITS.id) == [ThermalLimits(shutdown=-8, slowdown=-2, gpu_max=0, memory_max=None)]
    nvml.fields[195] = Status(UNKNOWN)
    assert read(THERMAL_LIMITS.id) == [Missing.FAILED]


def test_a_sleeping_link_is_up(nvml):
    nvml.links([0, 0, 1, Status(UNKNOWN)])
    nvml.fields[LINK_STATE] = [2, 0, 1, Status(UNKNOWN)]
    assert read(LINKS.id) == [(Link(0, True), Link(1, False), Link(2, True), Link(3, None))]


@pytest.mark.parametrize("count", [2, 3, Status(NOT_SUPPORTED)])
def test_links_are_found_behind_one_that_is_not_supported(nvml, count):
    nvml.links([1, Status(NOT_SUPPORTED), 0])
    nvml.fields[LINK_COUNT] = count
    assert read(LINKS.id) == [(Link(0, True), Link(2, False))]


@pytest.mark.parametrize(
    ("count", "links"), [(0, ()), (Status(NOT_SUPPORTED), Missing.NOT_SUPPORTED), (Status(UNKNOWN), Missing.FAILED)]
)
def test_no_links_differ_from_links_that_cannot_be_counted(nvml, count, links):
    nvml.fields[LINK_COUNT] = count
    assert read(LINKS.id) == [links]


def test_the_errors_of_links_that_the_driver_lists_later_are_counted_once_it_is_asked_again(nvml):
    nvml.links([1, 1])
    nvml.fields[RX_ERRORS] = [0, 0, 5, 2]
    device = Device("00000000:18:00.0")
    rounds = Rounds(device, Bounds(device), {1206: 1e-6}, delay_s=0)
    assert rounds.read().values == {1206: 0}
    nvml.links([1, 1, 1, 1])
    rounds.ask_again_at = 0
    assert rounds.read().values == {1206: 7}


def test_a_rate_is_timed_by_its_own_call_however_long_a_later_one_takes(nvml, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr("hostengine.driver.reader.time", SimpleNamespace(monotonic=lambda: clock[0]))
    nvml.fields |= {SENT: 0, RECEIVED: 0, MEMORY_TEMP: 50}
    reader = reader_of(449, 140)
    reader.read()

    def wait_for_the_lock(entries):
        clock[0] += (MEMORY_TEMP, 0) in entries
        return 0

    nvml.spoil = wait_for_the_lock
    clock[0] += 1
    nvml.fields[SENT] = 8000
    assert reader.read()[449] == 8

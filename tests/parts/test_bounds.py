"""No reading or rise beyond what the card can do is served, and every true one is."""

import struct
from math import nan
from types import SimpleNamespace

import pytest

from hostengine.core.fields import FIELDS, Missing
from hostengine.core.messages import Request
from hostengine.core.records import PROCESSES
from hostengine.driver.bounds import Bounds
from hostengine.driver.ceilings import CEILINGS
from hostengine.driver.device import Device
from hostengine.driver.reader import Reader
from hostengine.driver.requests import carry_out
from tests.parts.nvml_mock import UNKNOWN, MockLibrary, Status, read, reader_of

DROPPED = Missing.OUT_OF_RANGE
NVML_ENERGY, NVML_THERMAL, NVML_INSTANT_POWER = 83, 75, 186
GIB = 2**30
START = 5 * 10**9
JUMP = 10**12
SECOND = 700_000  # In millijoules, at the limit.


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    library = MockLibrary(monkeypatch, tmp_path)
    library.give("nvmlDeviceGetPowerManagementLimitConstraints", 200_000, 700_000)
    library.give("nvmlDeviceGetEnforcedPowerLimit", 200_000)
    return library


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, sleep=lambda seconds: None)
    for module in ("bounds", "reader", "requests"):
        monkeypatch.setattr(f"hostengine.driver.{module}.time", clock)
    return clock


def served(nvml, clock, field, source, totals, interval_s=1):
    reader = reader_of(field)
    values = []
    for total in totals:
        nvml.fields[source] = total
        values.append(reader.read().get(field))
        clock.now += interval_s
    return values


def test_without_a_ceiling_a_converter_gives_what_the_field_does(monkeypatch, tmp_path):
    MockLibrary(monkeypatch, tmp_path)
    bounds = Bounds(Device("00000000:18:00.0"))
    for field in (field for field in FIELDS.values() if field.is_numeric and field.ceiling != "time"):
        convert = bounds.add_converter(field)
        edges = [edge * field.divisor // field.multiplier for edge in (field.low, field.high)]
        for raw in (*(edge + step for edge in edges for step in (-1, 0, 1)), 42, 42.5, nan, Missing.FAILED):
            assert repr(convert(raw, 0)) == repr(field.convert(raw)), field.name


def test_a_ceiling_that_changes_counts_after_a_refresh(nvml):
    device = Device("00000000:18:00.0")
    bounds = Bounds(device)
    reader = Reader(device, bounds=bounds)
    nvml.give("nvmlDeviceGetPowerUsage", 1_500_000)
    reader.select([FIELDS[155]])
    assert reader.read() == {155: DROPPED}
    nvml.give("nvmlDeviceGetPowerManagementLimitConstraints", 200_000, 1_000_000)
    bounds.refresh_ceilings()
    assert reader.read() == {155: 1500}


def test_every_ceiling_in_the_table_exists():
    assert {field.ceiling for field in FIELDS.values()} == {"", *CEILINGS}


@pytest.mark.parametrize(("watts", "value"), [(740, 740), (1100, 1100), (1500, DROPPED), (3700, DROPPED)])
def test_power_is_held_against_the_highest_limit_and_not_the_cap(nvml, watts, value):
    nvml.give("nvmlDeviceGetPowerUsage", 1000 * watts)
    nvml.fields[NVML_INSTANT_POWER] = 1000 * watts
    assert read(155, 157) == [value, value]


@pytest.mark.parametrize("limits", [(0, 0), (Status(UNKNOWN),)])
def test_a_card_whose_limit_is_unknown_keeps_its_readings(nvml, limits):
    nvml.give("nvmlDeviceGetPowerManagementLimitConstraints", *limits)
    nvml.give("nvmlDeviceGetPowerUsage", 900_000)
    assert read(155) == [900]


@pytest.mark.parametrize(("mhz", "value"), [(1755, 1755), (9000, DROPPED)])
def test_clocks(nvml, mhz, value):
    nvml.give("nvmlDeviceGetMaxClockInfo", 1545)
    nvml.give("nvmlDeviceGetClockInfo", mhz)
    assert read(100, 101, 102) == [value] * 3


def test_more_memory_than_the_card_has(nvml):
    def running(handle, count, entries):
        count._obj.value = 1
        if entries is None:
            return 7
        struct.pack_into("IQII", entries, 0, 4242, 900 * GIB, 2**32 - 1, 2**32 - 1)
        return 0

    nvml.functions["nvmlDeviceGetComputeRunningProcesses_v3"] = running
    nvml.give_struct("nvmlDeviceGetMemoryInfo_v2", "IQQQQ", 0, 80 * GIB, GIB, GIB, 900 * GIB)
    *sizes, (process,) = read(250, 251, 252, 254, PROCESSES.id)
    assert sizes == [81920, 1024, DROPPED, DROPPED]
    assert (process.pid, process.memory_bytes) == (4242, None)


def test_heat_and_errors_have_no_ceiling(nvml, clock):
    nvml.give("nvmlDeviceGetTemperature", 140)
    assert read(150) == [140]
    assert served(nvml, clock, 310, 3, [0, 10**12]) == [0, 10**12]


@pytest.mark.parametrize(
    ("totals", "values"),
    [
        pytest.param([0, SECOND, 2 * SECOND], [0, SECOND, 2 * SECOND], id="steady"),
        pytest.param([0, JUMP, JUMP + SECOND, JUMP + 2 * SECOND], [0, None, SECOND, 2 * SECOND], id="jump"),
        pytest.param([0, JUMP, 2 * SECOND, 3 * SECOND], [0, None, 2 * SECOND, 3 * SECOND], id="spike"),
        pytest.param([0, -(10**9), 2 * SECOND], [0, None, 2 * SECOND], id="dip"),
        pytest.param([0, 5 - START, 9 - START], [0, 5 - START, 9 - START], id="restart"),
    ],
)
def test_energy_goes_on_without_its_impossible_steps(nvml, clock, totals, values):
    found = served(nvml, clock, 156, NVML_ENERGY, [START + total for total in totals])
    assert found == [DROPPED if value is None else START + value for value in values]


@pytest.mark.parametrize("interval_s", [0.1, 1, 30])
def test_energy_that_keeps_rising_too_fast_is_dropped_at_any_interval(nvml, clock, interval_s):
    totals = [START + round(3_700_000 * interval_s * step) for step in range(30)]
    assert set(served(nvml, clock, 156, NVML_ENERGY, totals, interval_s)[10:]) == {DROPPED}


def test_a_total_that_is_updated_less_often_than_it_is_read_stays(nvml, clock):
    totals = [START + SECOND * (step // 10) for step in range(50)]
    assert served(nvml, clock, 156, NVML_ENERGY, totals, interval_s=0.1) == totals


def test_a_time_counter_cannot_outrun_the_clock(nvml, clock):
    seconds = [0, 1, 2, 3600, 3601]
    found = served(nvml, clock, 241, NVML_THERMAL, [each * 10**9 for each in seconds])
    assert found == [0, 10**9, 2 * 10**9, DROPPED, 3 * 10**9]


def test_a_single_read_agrees_with_the_watched_total(nvml, clock):
    device = Device("00000000:18:00.0")
    bounds = Bounds(device)
    reader = Reader(device, bounds=bounds)
    reader.select([FIELDS[156]])
    for total in (START, START + JUMP):
        nvml.fields[NVML_ENERGY] = total
        reader.read()
    request = Request(number=1, bus_id=device.bus_id, fields=(156,), setting=None, expires=0)
    assert carry_out(device, bounds, request, {}).values == {156: START}


def test_traffic_beyond_the_links(nvml, clock):
    nvml.links([1] * 18)
    nvml.give("nvmlDeviceGetCudaComputeCapability", 9, 0)
    full = 450 * 10**6
    assert served(nvml, clock, 843, 138, [0, full, JUMP, JUMP + full]) == [None, 450_000, DROPPED, 450_000]


@pytest.mark.parametrize(("kilobytes_s", "value"), [(63_000_000, 63_000_000), (900_000_000, DROPPED)])
def test_traffic_beyond_the_slot(nvml, kilobytes_s, value):
    nvml.give("nvmlDeviceGetMaxPcieLinkGeneration", 5)
    nvml.give("nvmlDeviceGetPcieThroughput", kilobytes_s)
    assert read(200) == [value]

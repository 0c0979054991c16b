"""The driver process's reading of fields, through the real pynvml on the simulated library."""

import ctypes
import struct
import threading
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from math import inf
from unittest.mock import patch

import pynvml
import pytest

from hostengine.core.fields import FIELDS, PUBLIC_FIELDS, Kind, Missing, find_field
from hostengine.core.messages import Lost, Readings
from hostengine.core.records import LINKS, Link
from hostengine.driver.batch import read_batch
from hostengine.driver.device import Device, GpuLost, attempt
from hostengine.driver.prepared import STAND_INS, prepare
from hostengine.driver.reader import Reader
from hostengine.driver.sampler import Sampler
from hostengine.sim.machine import Machine
from hostengine.sim.nvml.library import Library
from tests.harness import POWER, TEMP, until

H100, RTX = "00000000:18:00.0", "00000000:1F:00.0"
READABLE = [field for field in PUBLIC_FIELDS if field.kind is not Kind.EVENT]


class Spy:
    """Counts the calls that reach the library, and lets a test answer in its place."""

    def __init__(self, library):
        self.library, self.calls, self.answers = library, Counter(), {}

    def __getattr__(self, name):
        function = getattr(self.library, name)

        def call(*arguments):
            self.calls[name] += 1
            return self.answers.get(name, self.answers.get("*", function))(*arguments)

        return call


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    spy = Spy(Library(Machine.build(tmp_path, ["h100", "rtx4090"]).root))
    monkeypatch.setattr(pynvml, "nvmlLib", spy)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(Device, "answering", {})
    pynvml.nvmlInitWithFlags(0)
    return spy


@pytest.fixture
def sample(nvml, monkeypatch):
    """Starts a sampler on the H100. It is ended by losing the GPU, as nothing else ends one."""
    monkeypatch.setattr("hostengine.driver.sampler.listen_for_xids", lambda device, send: None)
    samplers = []

    def start(intervals, **options):
        messages = []
        send = lambda message, can_wait=False: messages.append(message)  # noqa: E731
        samplers.append(Sampler(H100, intervals, send, nullcontext, **options))
        samplers[-1].start()
        return samplers[-1], messages

    yield start
    nvml.answers = {"*": lambda *arguments: pynvml.NVML_ERROR_GPU_IS_LOST}
    for sampler in samplers:
        sampler.order({237: 0.01})
        sampler.join(10)


def reader_for(bus_id, fields):
    device = Device(bus_id)
    device.open()
    reader = Reader(device)
    reader.select(fields)
    return reader


def read_all(bus_id):
    """The clock stands still in a read, since a pause between a counter and its time would bend the rate."""
    reader, values = reader_for(bus_id, READABLE), {}
    start = time.monotonic()
    for now in (start, start + 1):
        with patch("time.monotonic", lambda now=now: now):
            values |= reader.read()
    assert len(values) == len(READABLE)
    return values


def readings(messages):
    return [message.values for message in list(messages) if isinstance(message, Readings)]


@pytest.mark.parametrize("bus_id", [H100, RTX])
def test_every_row_of_the_table_gives_its_type_or_says_not_supported(nvml, bus_id):
    read_all(H100 if bus_id == RTX else RTX)  # Some fields are about a peer.
    for field, value in read_all(bus_id).items():
        assert value is Missing.NOT_SUPPORTED or type(value).__name__ == FIELDS[field].type, FIELDS[field].name


def test_units_and_gaps(nvml):
    h100, rtx = read_all(H100), read_all(RTX)
    expected = {"FB_TOTAL": 81559, "POWER_MGMT_LIMIT": 700, "BRAND": "NVIDIA", "CUDA_COMPUTE_CAPABILITY": 9 << 16}
    assert {name: h100[find_field(f"DCGM_FI_DEV_{name}").id] for name in expected} == expected
    assert 0.05 < h100[1001] < 1
    assert 10_000 < h100[449] < 200_000
    assert {rtx[field] for field in (53, 140, 310, 395, 449, 1001)} == {Missing.NOT_SUPPORTED}


def test_a_prepared_call_gives_what_pynvmls_wrapper_gives(nvml):
    handle = pynvml.nvmlDeviceGetHandleByPciBusId(H100)
    for name in STAND_INS:
        wrapper = getattr(pynvml, name)
        inputs = [0] * (wrapper.__code__.co_argcount - 1)
        call = prepare(name, *inputs)
        for status in (0, pynvml.NVML_ERROR_NO_PERMISSION, 0):
            seen = []
            nvml.answers[name] = partial(numbered_outputs, status, seen)
            assert plain(attempt(call, handle)) == plain(attempt(wrapper, handle, *inputs)), name
            assert seen[0] == seen[1], name


def numbered_outputs(status, seen, handle, *arguments):
    """Fills each output with bytes of its own, and notes each input's value and each output's size."""
    seen.append([ctypes.sizeof(a._obj) if hasattr(a, "_obj") else getattr(a, "value", a) for a in arguments])
    for position, argument in enumerate(arguments):
        if hasattr(argument, "_obj"):
            size = ctypes.sizeof(argument._obj)
            ctypes.memmove(argument, bytes(range(0x80 + position, 0x80 + position + size)), size)
    return status


def plain(answer):
    return {name: getattr(answer, name) for name, _ in answer._fields_} if hasattr(answer, "_fields_") else answer


def test_fields_share_their_calls(nvml):
    reader = reader_for(H100, [FIELDS[field] for field in (203, 204, 250, 251, 252, 140, 156, 310, 395)])
    reader.read()  # The first read also asks what the card can do.
    nvml.calls.clear()
    assert len(reader.read()) == 9
    assert sum(nvml.calls.values()) == 3


@pytest.mark.parametrize(
    ("code", "reason"),
    [("NO_PERMISSION", Missing.NO_PERMISSION), ("TIMEOUT", Missing.TIMED_OUT), ("UNKNOWN", Missing.FAILED)],
)
def test_an_error_costs_one_field(nvml, code, reason):
    nvml.answers["nvmlDeviceGetTemperature"] = lambda *arguments: getattr(pynvml, f"NVML_ERROR_{code}")
    values = reader_for(H100, [FIELDS[TEMP], FIELDS[POWER]]).read()
    assert (values[TEMP], type(values[POWER])) == (reason, float)


def test_a_gpu_that_needs_a_reset_is_lost(nvml):
    nvml.answers["nvmlDeviceGetTemperature"] = lambda *arguments: pynvml.NVML_ERROR_RESET_REQUIRED
    with pytest.raises(GpuLost, match="reset"):
        reader_for(H100, [FIELDS[TEMP]]).read()


@pytest.mark.parametrize(
    ("kind", "bits", "timestamp", "value"),
    [
        (0, 48, 1, 48),
        (0, struct.unpack("Q", struct.pack("d", 48.5))[0], 1, 48.5),
        (1, 0xBAD << 32 | 7, 1, 7),
        (1, 2**32 - 1, 1, Missing.OUT_OF_RANGE),
        (3, 0, 0, Missing.FAILED),
        (99, 1, 1, Missing.FAILED),
    ],
)
def test_the_quirks_of_a_batch_entry(nvml, kind, bits, timestamp, value):
    def answer(handle, count, entries):
        entry = entries._obj[0]
        entry.valueType, entry.value.ullVal, entry.timestamp = kind, bits, timestamp
        return 0

    nvml.answers["nvmlDeviceGetFieldValues"] = answer
    assert read_batch(None, [(1, 0)]) == [value]


def test_static_and_unsupported_fields_are_asked_for_once_and_sent_again_with_new_orders(nvml, sample):
    orders = {TEMP: 0.01, 85: 0.01, 191: 0.01}
    sampler, messages = sample(orders)
    until(lambda: len(readings(messages)) > 5)
    sampler.order(orders | {POWER: 0.01})
    again = until(lambda: [values for values in readings(messages) if POWER in values])[0]
    assert (again[85], again[191]) == ("96.00.74.00.01", Missing.NOT_SUPPORTED)
    assert nvml.calls["nvmlDeviceGetVbiosVersion"] == nvml.calls["nvmlDeviceGetFanSpeed"] == 1


def test_a_rate_has_a_value_long_before_its_interval_is_over(sample):
    _, messages = sample({449: 86_400, 1001: 86_400})
    until(lambda: {field for values in readings(messages) for field in values}, {449, 1001})
    assert [(bool(message.values), message.is_warm) for message in messages[1:3]] == [(False, False), (True, True)]


def test_a_gpu_on_which_everything_fails_is_lost(nvml, sample):
    _, messages = sample({TEMP: 0.01, POWER: 0.02})
    until(lambda: readings(messages))
    nvml.answers["*"] = lambda *arguments: pynvml.NVML_ERROR_UNKNOWN
    until(lambda: messages[-1], Lost(H100, "every NVML call on it fails"))


def test_an_unsupported_field_is_asked_for_again_after_a_while(nvml, sample, monkeypatch):
    monkeypatch.setattr("hostengine.driver.rounds.ASK_AGAIN_S", 0.1)
    nvml.answers["nvmlDeviceGetPowerUsage"] = lambda *arguments: pynvml.NVML_ERROR_NOT_SUPPORTED
    _, messages = sample({POWER: 0.01})
    assert until(lambda: readings(messages))[0] == {POWER: Missing.NOT_SUPPORTED}
    nvml.answers.clear()
    until(lambda: isinstance(readings(messages)[-1].get(POWER), float))


def test_asking_again_leaves_the_other_fields_to_their_interval(nvml, sample, monkeypatch):
    monkeypatch.setattr("hostengine.driver.rounds.ASK_AGAIN_S", 0.1)
    _, messages = sample({191: 10**9, POWER: 10**9})
    until(lambda: len(readings(messages)) > 1)
    assert readings(messages)[1] == {191: Missing.NOT_SUPPORTED}
    assert nvml.calls["nvmlDeviceGetFanSpeed"] > 1
    assert nvml.calls["nvmlDeviceGetPowerUsage"] == 1


def threads_that_read(nvml):
    """Gives the set of the names of those that read the temperature from now on."""
    names = set()

    def temperature(*arguments):
        names.add(threading.current_thread().name)
        return nvml.library.nvmlDeviceGetTemperature(*arguments)

    nvml.answers["nvmlDeviceGetTemperature"] = temperature
    return names


@pytest.mark.parametrize(
    ("call", "thread"), [(Sampler.read_if_due, "MainThread"), (Sampler.wake_if_late, H100)], ids=["shared", "late"]
)
def test_a_whole_second_is_read_by_the_shared_thread_or_else_by_the_gpus_own(nvml, sample, call, thread):
    sampler, messages = sample({TEMP: 1}, has_shared_thread=True)
    until(lambda: readings(messages))
    names = threads_that_read(nvml)
    until(lambda: call(sampler, time.monotonic()) or thread in names)


def test_the_shared_thread_leaves_other_intervals_alone(nvml, sample):
    names = threads_that_read(nvml)
    sampler, messages = sample({TEMP: 0.05}, has_shared_thread=True)
    until(lambda: sampler.read_if_due(inf) or len(readings(messages)) > 3)
    assert names == {H100}


def test_a_loss_that_the_shared_thread_finds_is_reported_once_and_ends_the_gpus_own(nvml, sample):
    sampler, messages = sample({TEMP: 1}, has_shared_thread=True)
    until(lambda: readings(messages))
    nvml.answers["*"] = lambda *arguments: pynvml.NVML_ERROR_GPU_IS_LOST
    until(lambda: sampler.read_if_due(time.monotonic()) or not sampler.is_alive())
    sampler.read_if_due(inf)
    assert [type(message) for message in messages].count(Lost) == 1


def test_sources_that_are_decoded(nvml):
    def platform(handle, reference):
        raw = struct.pack("=Q8x16s5B", 0xABC, b"SN-7", 255, 3, 1, 0, 200)
        ctypes.memmove(ctypes.addressof(reference._obj) + 4, raw, len(raw))
        return 0

    def batch(handle, count, entries):
        for entry in entries._obj:
            is_count = entry.fieldId == pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT
            entry.valueType, entry.timestamp, entry.value.ullVal = 3, 1, 3 if is_count else 0x30C
        return 0

    nvml.library.nvmlDeviceGetPlatformInfo = platform
    nvml.answers["nvmlDeviceGetFieldValues"] = batch
    values = reader_for(H100, [FIELDS[field] for field in (*range(571, 578), 497, 1218, 170, 171, 172, 70)]).read()
    assert [values[field] for field in range(571, 578)] == ["0x0000000000000abc", "SN-7", "not_supported", 3, 1, 0, 200]
    assert (values[497], values[1218]) == (3 * 0x30C, pytest.approx(3e-12, abs=0))
    assert [values[field] for field in (170, 171, 172, 70)] == [3, 0, "00000000-0000-0000-0000-000000000000", 0xFFFF]


def test_a_direct_nvlink_names_its_far_end(nvml):
    def remote(handle, link, reference):
        reference._obj.busId = "00000000:1f:00.0"
        return 0

    nvml.library.nvmlDeviceGetNvLinkRemotePciInfo_v2 = remote
    nvml.answers["nvmlDeviceGetNvLinkRemoteDeviceType"] = lambda *arguments: 0
    assert reader_for(H100, [FIELDS[LINKS.id]]).read()[LINKS.id][0] == Link(0, True, RTX)


def test_a_profiling_metric_that_the_driver_does_not_know_costs_no_other(nvml):
    def metrics(reference):
        asked = [metric.metricId for metric in reference._obj.metrics[: reference._obj.numMetrics]]
        return pynvml.NVML_ERROR_INVALID_ARGUMENT if max(asked) > 97 else nvml.library.nvmlGpmMetricsGet(reference)

    nvml.answers["nvmlGpmMetricsGet"] = metrics
    values = until(reader_for(H100, [FIELDS[1001], FIELDS[1084]]).read)
    assert (type(values[1001]), values[1084]) == (float, Missing.NOT_SUPPORTED)

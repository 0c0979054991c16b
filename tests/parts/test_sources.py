"""Fields whose plain call needs care: by the driver's version, the kind of chip, or the place where the engine runs."""

import struct

import pytest

from hostengine.core.fields import Missing
from hostengine.core.records import CC_READY, LICENSED, LINKS, PROCESSES, NvmlProcess
from hostengine.driver import persistence
from tests.parts.nvml_mock import NOT_SUPPORTED, UNKNOWN, MockLibrary, Status, read, reader_of

GIB = 2**30
SHARED = 8004
MEMINFO = "MemTotal:       125829120 kB\nMemFree:         1048576 kB\nMemAvailable:   104857600 kB\n"
PCIE = (202, 235, 236, 237, 238)


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    return MockLibrary(monkeypatch, tmp_path)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def give_licence(nvml, is_supported, *features):
    members = [number for code, state in features for number in (code, state)]
    layout = "iI" + "II276x" * len(features)
    nvml.give_struct("nvmlDeviceGetGridLicensableFeatures_v4", layout, is_supported, len(features), *members)


@pytest.mark.parametrize(
    ("features", "is_licensed"), [([(1, 1)], True), ([(2, 1)], True), ([(2, 0), (4, 1)], True), ([(4, 0)], False)]
)
def test_any_licensed_feature_counts(nvml, features, is_licensed):
    nvml.give("nvmlDeviceGetVirtualizationMode", 2)
    give_licence(nvml, 1, *features)
    assert read(526, LICENSED.id) == [int(is_licensed), is_licensed]


@pytest.mark.parametrize(("mode", "is_supported"), [(0, 1), (3, 1), (2, 0)])
def test_only_a_guest_that_can_have_a_licence_needs_one(nvml, mode, is_supported):
    nvml.give("nvmlDeviceGetVirtualizationMode", mode)
    give_licence(nvml, is_supported, (4, 0))
    assert read(526, LICENSED.id) == [0, Missing.NOT_SUPPORTED]


@pytest.mark.parametrize(
    ("feature", "several_gpus", "is_ready", "value"),
    [(0, 0, 0, Missing.NOT_SUPPORTED), (1, 0, 0, False), (1, 0, 1, True), (0, 1, 0, False)],
)
def test_readiness_counts_only_under_confidential_computing(nvml, feature, several_gpus, is_ready, value):
    nvml.give_struct("nvmlSystemGetConfComputeState", "III", 2, feature, 0)
    settings = (0x1000014, 2, feature, 0, several_gpus)
    nvml.give_struct("nvmlSystemGetConfComputeSettings", "5I", *settings, version=settings[0])
    nvml.give("nvmlSystemGetConfComputeGpusReadyState", is_ready)
    assert read(CC_READY.id)[0] is value


def test_the_cuda_version_needs_no_libcuda(nvml):
    nvml.give("nvmlSystemGetCudaDriverVersion_v2", Status(12))
    nvml.give("nvmlSystemGetCudaDriverVersion", 13000)
    assert read(5) == [13000]


def test_driver_470_gives_memory_and_clock_events_by_their_older_calls(nvml):
    nvml.give_struct("nvmlDeviceGetMemoryInfo", "QQQ", 16 * GIB, 12 * GIB, 4 * GIB)
    nvml.give("nvmlDeviceGetCurrentClocksThrottleReasons", 0x80)
    assert read(250, 251, 252, 253, 254, 112) == [16384, 12288, 4096, Missing.NOT_SUPPORTED, 0.25, 0x80]


@pytest.mark.parametrize(
    ("version", "layouts"),
    [("470.256.02", {2: "IQII"}), ("535.54.03", {2: "IQII", 3: "IQII8x"}), ("535.104.05", {3: "IQII"})],
)
def test_processes_on_old_drivers(nvml, version, layouts):
    def listing(layout):
        def answer(handle, count, entries):
            count._obj.value = 2
            if entries is None:
                return 7  # It needs more room.
            struct.pack_into(layout * 2, entries, 0, 10, GIB, 0, 0, 11, GIB, 0, 0)
            return 0

        return answer

    nvml.version(version)
    nvml.functions |= {f"nvmlDeviceGetComputeRunningProcesses_v{n}": listing(each) for n, each in layouts.items()}
    assert [(process.pid, process.memory_bytes) for process in read(PROCESSES.id)[0]] == [(10, GIB), (11, GIB)]


def test_a_list_of_processes_takes_one_call_unless_it_has_outgrown_the_last(nvml):
    def answer(handle, count, entries):
        room = count._obj.value
        count._obj.value = len(pids)
        if room < len(pids):
            return 7
        for position, pid in enumerate(pids):
            struct.pack_into("IQII", entries, 24 * position, pid, 2**64 - 1, 2**32 - 1, 2**32 - 1)
        return 0

    nvml.functions["nvmlDeviceGetComputeRunningProcesses_v3"] = answer
    reader = reader_of(PROCESSES.id)
    for length, calls in ((2, 1), (100, 2), (100, 1), (1, 1), (0, 1)):
        pids = range(1000 * length, 1001 * length)
        nvml.calls.clear()
        assert reader.read()[PROCESSES.id] == tuple(NvmlProcess(pid, None, None, None) for pid in pids)
        assert nvml.calls["nvmlDeviceGetComputeRunningProcesses_v3"] == calls


def test_links_read_again_are_as_links_read_afresh_and_far_ends_are_asked_for_once(nvml):
    nvml.give("nvmlDeviceGetNvLinkRemoteDeviceType", 2)
    states = []
    nvml.links(states)
    reader = reader_of(LINKS.id)
    for changed in ([1, 1, 1], [1, 0, 1], [1, 1, 1], [1, Status(UNKNOWN), 1], [1, 1], [1, 1, 1], [0, 0], [], [1, 1]):
        states[:] = changed
        nvml.links(states)
        afresh = read(LINKS.id)
        assert [reader.read()[LINKS.id]] == afresh
        nvml.calls.clear()
        assert [reader.read()[LINKS.id]] == afresh
        assert not nvml.calls["nvmlDeviceGetNvLinkRemoteDeviceType"]


def test_an_entry_that_the_driver_stops_filling_does_not_keep_its_value(nvml):
    reader = reader_of(140)
    nvml.fields[82] = 48
    assert reader.read() == {140: 48}
    nvml.fields[82] = None
    assert reader.read() == {140: Missing.FAILED}


def test_driver_535_tells_of_a_failed_fabric_by_its_older_call(nvml):
    nvml.give_struct("nvmlDeviceGetGpuFabricInfo", "16xIIB", 10, 0, 3)
    assert read(170, 171, 174) == [4, -11, Missing.NOT_SUPPORTED]


@pytest.fixture
def without_memory(nvml, tmp_path):
    write(tmp_path / "proc/meminfo", MEMINFO)
    for name in ("MemoryInfo", "MemoryInfo_v2"):
        nvml.give(f"nvmlDeviceGet{name}", Status(NOT_SUPPORTED))
    for name in ("CurrPcieLinkWidth", "MaxPcieLinkWidth", "CurrPcieLinkGeneration", "MaxPcieLinkGeneration"):
        nvml.give(f"nvmlDeviceGet{name}", 1)
    nvml.give("nvmlDeviceGetPcieReplayCounter", 1)
    return nvml


@pytest.mark.parametrize(("name", "capability"), [("NVIDIA GB10", None), ("NVIDIA Thor", None), ("Unnamed", (12, 1))])
def test_an_integrated_chip_has_the_hosts_memory_and_no_slot(without_memory, name, capability):
    without_memory.name(name)
    if capability:
        without_memory.give("nvmlDeviceGetCudaComputeCapability", *capability)
    assert read(SHARED, 250, 251, 252, 253) == [1, 122880, 102400, 20480, Missing.NOT_SUPPORTED]
    assert set(read(*PCIE)) == {Missing.NOT_SUPPORTED}


@pytest.mark.parametrize(("status", "reason"), [(NOT_SUPPORTED, Missing.NOT_SUPPORTED), (UNKNOWN, Missing.FAILED)])
def test_a_card_whose_memory_call_fails_is_still_a_card(without_memory, status, reason):
    without_memory.name("NVIDIA GB100")
    without_memory.give("nvmlDeviceGetCudaComputeCapability", 10, 0)
    without_memory.give("nvmlDeviceGetMemoryInfo_v2", Status(status))
    assert read(SHARED, 250, 252, *PCIE) == [0, reason, reason, 1, 1, 1, 1, 1]


def test_shared_memory_without_the_hosts_figures_is_missing(without_memory, tmp_path):
    without_memory.name("NVIDIA GB10")
    (tmp_path / "proc/meminfo").unlink()
    assert read(250) == [Missing.FAILED]


@pytest.mark.parametrize(
    ("on_host", "in_container", "value"),
    [
        (None, None, 0),
        ("run/nvidia-persistenced/socket", "the same", 0),
        ("run/nvidia-persistenced/socket", None, Missing.NO_PERMISSION),
        ("run/nvidia-persistenced/socket", "an older one", Missing.NO_PERMISSION),
        ("run/nvidia/driver/run/nvidia-persistenced/socket", None, Missing.NO_PERMISSION),
        (".dockerenv", None, Missing.NO_PERMISSION),
        (".dockerenv", "mounted", 0),
    ],
)
def test_persistence_is_off_only_if_no_daemon_is_out_of_reach(
    nvml, tmp_path, monkeypatch, on_host, in_container, value
):
    own = tmp_path / "container/socket"
    own.parent.mkdir()
    monkeypatch.setattr(persistence, "NVML_SOCKET", str(own))
    if on_host:
        write(tmp_path / on_host)
    if in_container == "an older one":
        write(own)
    elif in_container:
        own.hardlink_to(write(tmp_path / "run/nvidia-persistenced/socket"))
    nvml.give("nvmlDeviceGetPersistenceMode", 0)
    assert read(66) == [value]
    nvml.give("nvmlDeviceGetPersistenceMode", 1)
    assert read(66) == [1]

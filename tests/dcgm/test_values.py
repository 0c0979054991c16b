"""Watches and values, on one simulated node of eight H100s."""

import ctypes
import struct
import tempfile
import time
from pathlib import Path

import pytest

from hostengine.core.fields import Missing
from hostengine.dcgm import values
from hostengine.dcgm.layouts import layout, version_word
from hostengine.dcgm.status import Status
from tests.dcgm.client import CORE
from tests.dcgm.value_client import ALL_GPUS, GPU, INSTANCE, LINK, NODE, ValueClient, entries_in
from tests.harness import POWER, TEMP, Engine, until

DRIVER, NAME, UUID, BUS_ID, CLOCKS, XID, FB_TOTAL, PROCESSES = 1, 50, 54, 57, 130, 230, 250, 221
VIDEO_CLOCK, MAX_SM_CLOCK, BAR1_USED = 102, 113, 92  # Nothing samples these by default.
LACKING, LACKING_FLOAT, LACKING_TEXT, LACKING_GLOBAL = 580, 1310, 520, 91
DBE_TOTAL, DBE_IN_MEMORY = 311, 319
BLANK = 0x7FFFFFFFFFFFFFF0
GPU_0, GPU_1 = (GPU, 0), (GPU, 1)
EXPORTED = [100, 101, 140, 150, 155, 156, 202, 203, 204, 206, 207, 230, 251, 252, 253, 393, 394, 395, 449, 526, 1]
EXPORTED += [1001, 1004, 1005, 1009, 1010]


@pytest.fixture(scope="module")
def node():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        engine = Engine(Path(folder), "--socket", f"{folder}/s", preset="h100").start()
        engine.socket = f"{folder}/s"
        try:
            until(engine.reporting, list(range(8)))
            yield engine
            assert "Traceback" not in engine.log, engine.log
        finally:
            engine.stop()


@pytest.fixture
def client(node):
    with ValueClient(node.address) as client:
        yield client
    until(node.client.watches, [])


def field_group(client, fields):
    message = client.message(CORE, 38, "dcgm_core_msg_fieldgroup_op_v1", 1)
    group = message.info.fg
    group.version = version_word(type(group).__name__, 1)
    group.fieldGroupName = f"fields {time.monotonic()}".encode()
    group.numFieldIds = len(fields)
    group.fieldIds[: len(fields)] = fields
    assert (client.ask(message), message.info.cmdRet) == (0, 0)
    return group.fieldGroupId


def inject(client, field, kind, member, value, entity=GPU_0):
    given = layout("dcgmFieldValue_v1")(version_word("dcgmFieldValue_v1", 1), field, ord(kind))
    setattr(given.value, member, value)
    message = client.message(CORE, 27, "dcgm_core_msg_inject_field_value_v1", 1)
    message.iv.entityGroupId, message.iv.entityId = entity
    ctypes.memmove(ctypes.addressof(message.iv.fieldValue), bytes(given), ctypes.sizeof(given))
    return client.ask(message) or message.iv.cmdRet


def shown(entries):
    return [(each.status, each.value) for each in entries]


def samples(client, entity, field, at_least):
    return until(lambda: len(found := client.history(entity, field)) >= at_least and found)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_watched_field_has_a_value_at_once_and_one_that_we_lack_fails_only_itself(client, version):
    fields = [LACKING, VIDEO_CLOCK, LACKING_FLOAT, POWER, LACKING_TEXT, NAME, DRIVER]
    group = field_group(client, fields)
    assert (client.watch_group(group, interval_s=30), client.update_all()) == (0, 0)
    found = client.latest(groupId=ALL_GPUS, fieldGroupId=group, version=version)
    assert [(each.entity, each.field) for each in found] == [((GPU, n), field) for n in range(8) for field in fields]
    assert shown(found[0:5:2]) == [(-6, BLANK + 2), (-6, 2.0**47 + 2), (-6, "<<<NOT_SUPPORTED>>>")]
    clock, power, name, driver = (found[index] for index in (1, 3, 5, 6))
    assert [(each.status, type(each.value)) for each in (clock, power, name)] == [(0, int), (0, float), (0, str)]
    assert ("H100" in name.value, driver.value[0].isdigit(), 0 < clock.value < 5000) == (True, True, True)
    assert abs(clock.time / 1e6 - time.time()) < 60


def test_live_values_need_no_watch_and_equal_those_of_rest(node, client):
    assert shown(client.latest([GPU_1], [MAX_SM_CLOCK])) == [(Status.NOT_WATCHED, BLANK)]
    fields = [MAX_SM_CLOCK, UUID, DRIVER, CLOCKS]
    *plain, clocks = client.latest([GPU_1], fields, is_live=True)
    *expected, pairs = [reading["value"] for reading in node.client.readings(1, fields)["readings"]]
    assert shown(plain) == [(0, value) for value in expected]
    assert struct.unpack_from("<2I", clocks.value) == (3080 | 1 << 24, len((pairs or "").split()))
    assert client.latest([(NODE, 0)], [DRIVER], is_live=True)[0].value == expected[-1]


def test_processes_are_never_served_and_no_xid_is_no_number(client):
    assert shown(client.latest([GPU_0], [PROCESSES], is_live=True)) == [(Status.NOT_SUPPORTED, bytes(8))]
    assert client.history(GPU_0, PROCESSES) == Status.NOT_SUPPORTED
    assert shown(client.latest([GPU_0], [XID])) == [(Status.NO_DATA, BLANK)]
    assert client.history(GPU_0, XID) == Status.NO_DATA


def test_bad_requests_get_their_codes(client):
    found = client.latest([(GPU, 99), (LINK, 0), (4000, 0), GPU_0], [TEMP])
    assert [each.status for each in found] == [Status.BADPARAM, Status.NOT_SUPPORTED, Status.BADPARAM, 0]
    assert shown(client.latest([(GPU, 99)], [NAME, values.BRAND], is_live=True)) == [(-1, "<<<NULL>>>"), (-1, "")]
    assert client.ask_latest([GPU_0], [TEMP], entitiesCount=1025) == Status.BADPARAM
    assert client.ask_latest([GPU_0], [TEMP], fieldIdCount=129) == Status.BADPARAM
    assert client.ask_latest(fields=[TEMP], groupId=9999) == Status.NOT_CONFIGURED
    assert client.ask_latest([GPU_0] * 64, [TEMP] * 9, version=1) == Status.INSUFFICIENT_SIZE
    assert client.ask_latest([GPU_0] * 64, [UUID] * 8, version=1) == Status.INSUFFICIENT_SIZE
    assert [client.history(GPU_0, TEMP, **bad) for bad in ({"order": 3}, {"count": 0})] == [Status.BADPARAM] * 2
    assert client.history(GPU_0, VIDEO_CLOCK) == Status.NOT_WATCHED
    assert client.watch(GPU_0, TEMP, age_s=float("nan")).cmdRet == Status.BADPARAM
    assert client.watch(GPU_0, TEMP, interval_s=-1).cmdRet == Status.BADPARAM
    assert client.watch((GPU, 99), TEMP).cmdRet == Status.BADPARAM
    assert client.watch(GPU_0, 60000).cmdRet == Status.UNKNOWN_FIELD


def test_a_global_field_that_we_lack_can_be_watched_with_no_entity(client):
    assert (client.watch((NODE, 0), LACKING_GLOBAL).cmdRet, client.unwatch((NODE, 0), LACKING_GLOBAL)) == (0, 0)
    assert client.watch((NODE, 0), TEMP).cmdRet == Status.BADPARAM


def test_single_fields_share_a_watch_on_their_entity_and_a_repeat_replaces(node, client):
    def watches():
        return [(each["member"], each["fields"], each["interval_s"]) for each in node.client.watches()]

    uuid = node.client.gpus()[1]["uuid"]
    assert [client.watch(GPU_1, field).wereFirstWatcher for field in (VIDEO_CLOCK, BAR1_USED, BAR1_USED)] == [1, 1, 0]
    assert watches() == [(uuid, [VIDEO_CLOCK, BAR1_USED], 0.05)]
    assert [each.status for each in client.latest([GPU_0, GPU_1], [VIDEO_CLOCK])] == [Status.NOT_WATCHED, 0]
    client.watch(GPU_1, BAR1_USED, interval_s=1e-6)
    assert watches() == [(uuid, [VIDEO_CLOCK], 0.05), (uuid, [BAR1_USED], 0.01)]
    assert client.unwatch(GPU_1, BAR1_USED) == 0
    assert watches() == [(uuid, [VIDEO_CLOCK], 0.05)]


def test_unwatching_ends_only_the_callers_own(node, client):
    group = field_group(client, [VIDEO_CLOCK])
    client.watch_group(group)
    of_rest = node.client.create_watch(0, fields=[VIDEO_CLOCK], interval_s=1, max_age_s=1)
    for address in (node.address, node.socket):
        with ValueClient(address, persists=True) as other:
            assert other.watch_group(group, subcommand=30) == 0
    assert len(node.client.watches()) == 2
    assert client.watch_group(group, subcommand=30) == 0
    assert node.client.watches() == [of_rest]
    node.client.delete_watch(of_rest["id"])


def test_the_usual_monitors_fit_into_the_readers_budget_and_a_greedy_one_does_not(node, client):
    group = field_group(client, EXPORTED)
    with ValueClient(node.address) as reader, ValueClient(node.address) as script:
        assert client.watch_group(group, interval_s=30, age_s=0, samples=1) == 0  # dcgm-exporter
        assert reader.watch_group(group, interval_s=10, age_s=3600) == 0  # DcgmReader
        assert script.watch_group(group, interval_s=1, age_s=3600) == 0
        assert script.watch_group(group, interval_s=0.01, age_s=1) == Status.MAX_LIMIT
        assert sorted(each["max_age_s"] for each in node.client.watches()) == pytest.approx([33, 3600, 3600])


def test_a_history_that_is_too_large_is_shortened_and_leaves_room_for_the_next(node, client):
    group = field_group(client, EXPORTED)
    with ValueClient(node.socket) as admin, ValueClient(node.address) as reader:
        assert [each.watch_group(group, interval_s=1, age_s=86400) for each in (client, admin)] == [0, 0]
        assert reader.watch_group(group, interval_s=10, age_s=3600) == 0
        assert [each["max_age_s"] for each in node.client.watches()] == [86400 / 32, 86400 / 4, 3600]


@pytest.mark.parametrize("version", [1, 2])
def test_history_is_bounded_ordered_and_counted(client, version):
    client.watch(GPU_0, VIDEO_CLOCK)
    kept = samples(client, GPU_0, VIDEO_CLOCK, 4)[:4]
    span = {"version": version, "startTs": kept[1].time, "endTs": kept[3].time}
    assert client.history(GPU_0, VIDEO_CLOCK, **span) == kept[1:]
    assert client.history(GPU_0, VIDEO_CLOCK, count=2, **span) == kept[1:3]
    assert client.history(GPU_0, VIDEO_CLOCK, count=2, order=2, **span) == [kept[3], kept[2]]
    assert client.history(GPU_0, VIDEO_CLOCK, version=version, endTs=1) == Status.NO_DATA


def test_polling_for_values_since_loses_no_sample_that_arrives_late(client):
    client.watch(GPU_0, VIDEO_CLOCK)
    early = int((time.time() + 3600) * 1e6)  # So every later sample is late.
    first = client.history(GPU_0, VIDEO_CLOCK, endTs=early)
    kept = samples(client, GPU_0, VIDEO_CLOCK, len(first) + 2)
    rest = client.history(GPU_0, VIDEO_CLOCK, startTs=early + 1, endTs=early + 2)
    assert (first + rest)[: len(kept)] == kept


def test_a_static_or_global_field_has_a_sample_in_each_interval(client):
    client.watch((NODE, 0), DRIVER)
    (first,) = client.history((NODE, 0), DRIVER)
    later = until(lambda: (found := client.history((NODE, 0), DRIVER, startTs=first.time + 1)) != -14 and found)
    assert shown(later) == shown([first])


def test_a_summary_and_the_cache_info_agree_with_the_samples(client):
    client.watch(GPU_0, POWER)
    kept = samples(client, GPU_0, POWER, 3)
    power = [each.value for each in kept]

    def summary(field, mask):
        version = version_word("dcgmFieldSummaryRequest_v1", 1)
        asked = (version, field, *GPU_0, mask, kept[0].time, kept[-1].time)
        return client.call(42, "get_field_summary", 1, "info", fsr=asked)

    response = summary(POWER, 0b1011111).fsr.response
    expected = [min(power), max(power), sum(power) / len(power), sum(power), len(power), power[-1] - power[0]]
    assert [each.fp64 for each in response.values[: response.summaryCount]] == pytest.approx(expected)
    area = summary(POWER, 0b100000).fsr.response.values[0].fp64
    assert min(power) * 0.999 <= area / (kept[-1].time - kept[0].time) <= max(power) * 1.001
    codes = [summary(*asked).cmdRet for asked in ((NAME, 1), (VIDEO_CLOCK, 1), (POWER, 0))]
    assert codes == [Status.FIELD_UNSUPPORTED_BY_API, Status.NOT_WATCHED, Status.BADPARAM]

    asked = (version_word("dcgmCacheManagerFieldInfo_v4_t", 4), 0, 0, GPU, POWER)
    info = client.call(28, "get_cache_manager_field_info", 2, "fi", fieldInfo=asked).fieldInfo
    assert (info.flags, info.monitorIntervalUsec, info.maxAgeUsec, info.numWatchers) == (1, 50_000, 60_000_000, 1)
    assert (info.oldestTimestamp, info.numSamples >= len(kept)) == (kept[0].time, True)


def test_predefined_watches_take_a_known_group_and_type(client):
    def watch(kind, group):
        asked = (version_word("dcgmWatchPredefined_v1", 1), kind, group, 1_000_000)
        return client.call(45, "watch_predefined_fields", 1, "info", wpf=asked).cmdRet

    assert [watch(1, ALL_GPUS), watch(2, ALL_GPUS), watch(3, 0), watch(2, 9999)] == [0, 0, -1, Status.NOT_CONFIGURED]


def test_an_injection_is_a_drill_that_needs_the_socket(node, client):
    assert inject(client, VIDEO_CLOCK, "i", "i64", 7) == Status.NO_PERMISSION
    client.watch(GPU_0, VIDEO_CLOCK)
    with ValueClient(node.socket) as admin:
        assert inject(admin, VIDEO_CLOCK, "d", "dbl", 7) == Status.BADPARAM
        assert inject(admin, POWER, "d", "dbl", float("nan")) == Status.BADPARAM
        assert inject(admin, NAME, "s", "str", b"x" * 256) == Status.BADPARAM
        assert inject(admin, DBE_TOTAL, "i", "i64", BLANK) == Status.BADPARAM
        assert inject(admin, LACKING, "i", "i64", 7) == Status.NOT_SUPPORTED
        assert inject(admin, VIDEO_CLOCK, "i", "i64", 7) == 0
    assert [(each["gpu"], each["value"]) for each in node.client.injections()] == [(0, 7)]
    assert shown(client.latest([GPU_0], [VIDEO_CLOCK])) == [(0, 7)]
    before, *_, after = client.history(GPU_0, VIDEO_CLOCK)
    assert (before.value != 7, after.value) == (True, 7)
    node.client.inject(0, BAR1_USED, 8)  # No watch is needed.
    assert shown(client.history(GPU_0, BAR1_USED)) == [(0, 8)]
    node.client.remove_injections()
    assert 7 not in [each.value for each in client.history(GPU_0, VIDEO_CLOCK)]


def test_a_drill_of_double_bit_errors_in_memory_reaches_the_total_that_policies_read(node):
    with ValueClient(node.socket) as admin:
        assert inject(admin, DBE_IN_MEMORY, "i", "i64", 2) == 0
        assert shown(admin.latest([GPU_0], [DBE_IN_MEMORY, DBE_TOTAL])) == [(0, 2), (0, 2)]
    node.client.remove_injections()


def test_an_instance_has_its_own_values(node, client):
    node.machine.set_layout(7, [("3g.40gb", 1)])
    number = int(until(node.client.instances)[0]["entity"].partition(":")[2])
    assert shown(client.latest([(INSTANCE, number)], [NAME, FB_TOTAL], is_live=True)) == [(0, "3g.40gb"), (0, 40000)]
    assert client.watch((INSTANCE, number), BAR1_USED).cmdRet == 0
    assert client.latest([(INSTANCE, number)], [BAR1_USED])[0].status == 0


def test_a_watch_goes_on_through_a_detach_and_an_attach(node, client):
    client.watch(GPU_1, VIDEO_CLOCK)
    identity = shown(client.latest([GPU_1], [NAME, UUID, BUS_ID], is_live=True))
    group = node.client.create_group("kept", [1])["id"]
    node.client.detach_driver()
    try:
        assert shown(client.latest(fields=[TEMP], groupId=group)) == [(Status.NO_DATA, BLANK)]
        assert shown(client.latest([GPU_1], [VIDEO_CLOCK])) == [(Status.NO_DATA, BLANK)]
        assert shown(client.latest([GPU_1], [NAME, UUID, BUS_ID], is_live=True)) == identity
        assert client.history(GPU_1, VIDEO_CLOCK) == Status.NO_DATA
        assert client.watch_group(field_group(client, [BAR1_USED])) == 0
    finally:
        node.client.attach_driver()
    assert client.update_all() == 0
    assert [each.status for each in client.latest([GPU_1], [VIDEO_CLOCK, BAR1_USED])] == [0, 0]


def test_a_lost_gpu_has_blanks_beside_the_others_values(node, client):
    node.machine.set_fault(6, "lost")
    until(lambda: node.states()[6], "lost")
    for is_live in (False, True):
        lost, name, healthy, _ = client.latest([(GPU, 6), GPU_0], [TEMP, NAME], is_live=is_live)
        assert (lost.status, lost.value, name.status, healthy.status) == (Status.GPU_IS_LOST, BLANK, 0, 0)


@pytest.mark.parametrize("reason", Missing)
def test_each_reason_becomes_a_blank_of_the_fields_type(reason):
    whole, real, text = entries_in(b"".join(values.entry(GPU_0, field, 1, reason) for field in (TEMP, POWER, NAME)))
    assert (whole.value >= BLANK, real.value >= 2**47, text.value.startswith("<<<")) == (True, True, True)
    assert (whole.status == 0) == (reason in (Missing.NOT_SUPPORTED, Missing.NO_PERMISSION))


def test_text_becomes_the_binary_values_that_dcgm_has():
    def encoded(field, text):
        return entries_in(values.entry(GPU_0, field, 1, text))[0]

    clock_set = 12 | 1 << 24
    expected = (3080 | 1 << 24, 2, clock_set, 2619, 1980, clock_set, 2619, 1965)
    assert struct.unpack("<8I", encoded(CLOCKS, "2619,1980 2619,1965").value) == expected
    assert len(encoded(CLOCKS, "1,2 " * 300).value) == 3080
    assert struct.unpack("<8I", encoded(165, "0 33").value) == (1, 2, 0, 0, 0, 0, 0, 0)
    assert encoded(165, "None").value == bytes(32)
    assert [encoded(field, text).status for field, text in ((CLOCKS, "1"), (CLOCKS, "a,b"), (165, "-1"))] == [-14] * 3
    assert encoded(NAME, "é" * 200).value == "é" * 127

import pytest

from hostengine.dcgm import incidents
from hostengine.dcgm.entities import EntityGroup, Pair
from hostengine.dcgm.incidents import THE_NODE, Entry, ErrorCode, Result, System
from hostengine.dcgm.status import Status
from hostengine.rules import RULES
from tests.dcgm.client import DcgmClient
from tests.harness import until

HEALTH, ALL, EVERY_SYSTEM = 4, 0x7FFFFFFF, 0xFFFFFFFF
XID = 230


def watch(client, group, systems):
    message = client.message(HEALTH, 8, "dcgm_health_msg_set_systems_v2", 2)
    message.healthSet.groupId = group
    message.healthSet.systems = systems
    return client.ask(message)


def watched(client, group):
    message = client.message(HEALTH, 1, "dcgm_health_msg_get_systems_v1", 1)
    message.groupId = group
    assert client.ask(message) == Status.OK
    return message.systems


def check(client, group=ALL, is_release_3=False, status=Status.OK):
    command = (7, "dcgm_health_msg_check_v4@3.3", 4) if is_release_3 else (9, "dcgm_health_msg_check_v5", 5)
    message = client.message(HEALTH, *command)
    message.groupId = group
    assert client.ask(message) == status
    return message.response.overallHealth, message.response.incidents[: message.response.incidentCount]


def summary(answer):
    overall, found = answer
    return overall, {(each.entityInfo.entityGroupId, each.entityInfo.entityId, each.error.code) for each in found}


def test_only_a_node_that_was_checked_and_is_well_passes(server):
    with DcgmClient(server.address) as client:
        assert watch(client, ALL, EVERY_SYSTEM) == Status.OK
        assert watch(client, ALL, 0) == Status.NO_PERMISSION
        assert watched(client, ALL) == EVERY_SYSTEM
        until(lambda: check(client), (Result.PASS, []))
        assert check(client, 99, status=Status.NOT_CONFIGURED) == (Result.FAIL, [])

        group = server.client.create_group("one", [1])["id"]
        assert summary(check(client, group)) == (Result.WARN, {(0, 0, ErrorCode.CANNOT_SET_WATCHES)})
        assert watch(client, group, 0x4) == Status.NOT_SUPPORTED
        assert watch(client, group, System.IMEX) == Status.OK
        assert watched(client, group) == System.NVLINK
        assert watch(client, group, System.MEM | System.PCIE | 0x4) == Status.OK
        assert watched(client, group) == System.MEM | System.PCIE
        assert server.client.health_watch(group)["systems"] == ["pcie", "memory"]
        assert check(client, group) == (Result.PASS, [])

        server.client.inject(2, XID, 79)
        assert summary(check(client)) == (Result.FAIL, {(1, 2, ErrorCode.FALLEN_OFF_BUS)})
        assert summary(check(client, is_release_3=True)) == (Result.FAIL, {(1, 2, ErrorCode.FIELD_VIOLATION)})
        assert check(client)[1][0].error.msg.startswith(b"[drill] ")
        assert check(client, group) == (Result.PASS, [])
        server.client.remove_injections()

        server.sim("fault", 1, "dbe", 1)
        until(lambda: (1, 1, ErrorCode.VOLATILE_DBE_DETECTED) in summary(check(client, group))[1])
        assert check(client, group)[0] == Result.FAIL

        server.client.detach_driver()
        assert summary(check(client))[0] != Result.PASS
        assert (0, 0, ErrorCode.FIELD_QUERY) in summary(check(client))[1]
        server.machine.remove(0, 5)
        until(lambda: (0, 0, ErrorCode.DEVICE_COUNT_MISMATCH) in summary(check(client, group))[1])
        assert check(client, group)[0] == Result.FAIL


def verdict(overall, found=(), unchecked=()):
    return {"overall": overall, "incidents": list(found), "unchecked": list(unchecked)}


def incident(entity, rule, system="driver", severity="failure", remedy="reset"):
    texts = {"message": "it is bad", "action": "Mend it", "injected": False}
    return {"entity": entity, "rule": rule, "system": system, "severity": severity, "remedy": remedy, **texts}


GPU = Pair(EntityGroup.GPU, 3)
SWITCH = Pair(EntityGroup.SWITCH, 0)
PAIRS = {"gpu:3": GPU, "nvswitch:a": SWITCH}


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (incident("gpu:3", "no_answer"), (GPU, System.DRIVER, Result.FAIL, 33)),
        (incident("gpu:3", "recovery_action", remedy="reboot"), (GPU, System.DRIVER, Result.FAIL, 126)),
        (incident("gpu:3", "xid_48", "memory"), (GPU, System.MEM, Result.FAIL, 101)),
        (incident("gpu:3", "no_memory_data", "memory", "warning"), (GPU, System.MEM, Result.WARN, 27)),
        (incident("nvswitch:a", "sxid", "nvlink", "warning"), (SWITCH, System.NVSWITCH_NONFATAL, Result.WARN, 16)),
        (incident("check:fans", "check_failed", "checks"), (THE_NODE, System.DRIVER, Result.FAIL, 33)),
        (incident(None, "slot_empty:0000:01:00.0"), (THE_NODE, System.DRIVER, Result.FAIL, 20)),
    ],
)
def test_each_incident_has_an_entity_one_system_and_a_code(found, expected):
    (entry,) = incidents.entries_of(verdict(found["severity"], [found]), PAIRS)
    assert entry[:4] == expected


def test_each_code_that_a_rule_names_has_its_number():
    import hostengine.collectors  # noqa: F401  # They declare rules.

    assert {rule.code for rule in RULES.values()} - set(ErrorCode.__members__) == {"UNKNOWN"}


def test_a_system_that_was_not_checked_is_a_warning_but_a_rule_that_does_not_apply_is_none():
    in_reset = [{"gpu": 3, "system": system, "rule": None, "reason": "in_reset"} for system in ("pcie", "memory")]
    (entry,) = incidents.entries_of(verdict("healthy", unchecked=in_reset), PAIRS)
    assert (entry.entity, entry.result) == (GPU, Result.WARN)
    no_sensor = {"gpu": 3, "system": "thermal", "rule": "memory_hot", "reason": "not_supported"}
    assert incidents.entries_of(verdict("healthy", unchecked=[no_sensor]), PAIRS) == []


def test_more_incidents_than_fit_keep_the_worst_and_say_how_many_are_left_out():
    warning = Entry(GPU, System.MEM, Result.WARN, ErrorCode.XID_ERROR, "")
    failure = warning._replace(result=Result.FAIL)
    drill = failure._replace(is_drill=True)
    other = warning._replace(entity=SWITCH)
    assert incidents.fitted([failure, other, warning], 3) == [other, warning, failure]
    rest, kept = incidents.fitted([warning, warning, drill, failure], 2)
    assert (kept, rest.result, rest.message[:7]) == (failure, Result.FAIL, "3 more ")


def test_a_message_has_no_word_too_long_for_dcgmi_to_wrap():
    words = incidents.displayable(f"see\n{'é' * 120}").split(" ")
    assert [len(word) for word in words] == [3, 50, 50, 20]

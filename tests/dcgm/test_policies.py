import pytest

from hostengine.dcgm.commands.policies import CONDITIONS
from hostengine.dcgm.framing import Kind
from hostengine.dcgm.layouts import layout, version_word
from hostengine.dcgm.status import Status
from tests.dcgm.client import DcgmClient
from tests.dcgm.engines import two_h100s
from tests.harness import TEMP, until

POLICY, ALL = 5, 0x7FFFFFFF
DBE, PCI, PAGES, THERMAL, POWER, NVLINK, XID = (1 << place for place in range(7))
WEBHOOK = {"type": "webhook", "url": "http://127.0.0.1:9/"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")
    (folder / "actions").mkdir(0o755)
    with two_h100s(folder, "--actions-dir", folder / "actions") as engine:
        yield engine


@pytest.fixture
def admin(engine):
    with DcgmClient(engine.socket) as client:
        yield client
    engine.client.delete_policy(0)
    engine.client.remove_injections()


def set_policy(client, group=ALL, action=0, validation=0, **conditions):
    message = client.message(POLICY, 2, "dcgm_policy_msg_set_policy_v1", 1)
    message.groupId = group
    policy = message.policy
    policy.version = version_word("dcgmPolicy_v1", 1)
    policy.action = action
    policy.validation = validation
    for name, value in conditions.items():
        policy.condition |= 1 << CONDITIONS.index(name)
        policy.parms[CONDITIONS.index(name)].val.llval = value
    return client.ask(message)


def register(client, group, conditions, subcommand=3):
    message = client.message(POLICY, subcommand, "dcgm_policy_msg_register_v1", 1)
    message.groupId = group
    message.condition = conditions
    return client.ask(message)


def notification(client):
    _, kind, _, body = client.receive()
    assert kind == Kind.POLICY_NOTIFICATION
    return layout("dcgmPolicyCallbackResponse_v2").from_buffer_copy(body)


def test_a_policy_is_the_same_in_rest(engine, admin):
    assert set_policy(admin, action=1, max_temperature_c=140, double_bit_ecc=1) == Status.OK
    policy = engine.client.policy(0)
    assert policy["conditions"] == {"max_temperature_c": 140, "double_bit_ecc": True}
    assert policy["actions"] == [{"type": "reset"}]

    message = admin.message(POLICY, 1, "dcgm_policy_msg_get_policies_v2", 2)
    assert admin.ask(message) == Status.OK
    found = [(each.condition, each.action, each.parms[3].val.llval) for each in message.policies[: message.numPolicies]]
    assert found == [(DBE | THERMAL, 1, 140)] * 2

    assert set_policy(admin, validation=1, xid=1) == Status.NOT_SUPPORTED
    assert set_policy(admin, action=2, xid=1) == Status.BADPARAM
    assert set_policy(admin, max_power_w=2**64 - 1) == Status.BADPARAM
    assert set_policy(admin, 99, xid=1) == Status.NOT_CONFIGURED
    assert engine.client.policy(0) == policy
    assert set_policy(admin) == Status.OK
    assert engine.client.policy(0)["conditions"] == {}


def test_what_dcgm_cannot_express_stays(engine, admin):
    theirs = {"health": "failure", "xid_numbers": [63]}
    engine.client.set_policy(0, theirs | {"max_power_w": 9000}, [WEBHOOK], clear_after_s=7)
    assert set_policy(admin, max_temperature_c=140) == Status.OK
    assert engine.client.policy(0)["conditions"] == theirs | {"max_temperature_c": 140}
    assert set_policy(admin, xid=1) == Status.IN_USE
    assert set_policy(admin, action=1, max_temperature_c=140) == Status.IN_USE
    assert set_policy(admin) == Status.OK
    policy = engine.client.policy(0)
    assert (policy["conditions"], policy["actions"], policy["clear_after_s"]) == (theirs, [WEBHOOK], 7)

    engine.client.set_policy(0, {"xid": True}, [WEBHOOK])
    assert set_policy(admin) == Status.IN_USE
    engine.client.set_policy(0, {"health": "failure"}, [{"type": "reset"}])
    assert set_policy(admin, max_power_w=250) == Status.IN_USE


def test_a_listener_cannot_make_a_program_run_for_its_conditions(engine, admin):
    program = engine.socket.with_name("actions") / "drain"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    engine.client.set_policy(0, {"health": "failure"}, [{"type": "program", "name": "drain"}])
    assert set_policy(admin, max_power_w=250) == Status.IN_USE
    assert engine.client.policy(0)["conditions"] == {"health": "failure"}


def test_anyone_may_listen_and_may_ask_for_what_is_set_already(engine, admin):
    group = engine.client.create_group("second", [1])["id"]
    with DcgmClient(engine.address) as listener:
        assert set_policy(listener, group, xid=1) == Status.NO_PERMISSION
        assert set_policy(admin, xid=1, max_temperature_c=100, nvlink_errors=1) == Status.OK
        assert set_policy(listener, group, xid=1) == Status.OK
        assert set_policy(listener, group, max_temperature_c=99) == Status.NO_PERMISSION
        assert set_policy(listener) == Status.NO_PERMISSION
        assert register(listener, group, 0) == Status.BADPARAM
        assert register(listener, 99, XID) == Status.NOT_CONFIGURED
        assert register(listener, group, XID | NVLINK) == Status.OK

        engine.client.inject(0, 230, 13)  # Another GPU.
        engine.client.inject(1, TEMP, 101)  # Another condition.
        engine.client.inject(1, 230, 31)
        told = notification(listener)
        assert (told.gpuId, told.condition, told.val.xid.errnum) == (1, XID, 31)
        engine.sim("fault", 1, "nvlink_replays", 4)
        told = notification(listener)
        assert (told.gpuId, told.condition, told.val.nvlink.counter) == (1, NVLINK, 4)
        assert "REPLAY" in engine.client.field(told.val.nvlink.fieldId)["name"]

        assert register(listener, group, XID, subcommand=4) == Status.OK
        ((request, kind, body),) = listener.notifications
        assert (kind, int.from_bytes(body, "little")) == (Kind.END_OF_NOTIFICATIONS, request)


def test_a_late_listener_hears_of_a_limit_that_is_still_violated_and_hears_again(engine, admin):
    assert set_policy(admin, max_temperature_c=1) == Status.OK
    until(lambda: [event for event in engine.events("policy_violation") if event["data"]["above"] == 1])
    assert register(admin, ALL, THERMAL) == Status.OK
    first, _, again = (notification(admin).val.thermal for _ in range(3))
    assert first.thermalViolation > 1
    assert again.timestamp > first.timestamp

import pytest

from hostengine.dcgm.layouts import version_word
from hostengine.dcgm.status import Status
from hostengine.dcgm.values import INT32_BLANK as BLANK
from tests.dcgm.client import DcgmClient
from tests.dcgm.engines import two_h100s
from tests.harness import POWER_LIMIT

CONFIG, ALL = 6, 0x7FFFFFFF
TARGET, CURRENT = range(2)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "config.yaml").write_text("settings: [{gpus: all, compute_mode: default}]")
    with two_h100s(folder, "--config", folder / "config.yaml") as engine:
        yield engine


@pytest.fixture
def admin(engine):
    with DcgmClient(engine.socket) as client:
        yield client


def ask(client, message):
    message.groupId = ALL
    status = client.ask(message)
    return status, [(each.gpuId, each.errorCode, each.fieldId) for each in message.statuses[: message.numStatuses]]


def set_config(client, ecc=BLANK, mode=BLANK, boost=BLANK, clocks=(BLANK, BLANK), power=(0, BLANK), profiles=BLANK):
    message = client.message(CONFIG, 2, "dcgm_config_msg_set_v1", 1)
    version = version_word("dcgmConfig_v2", 2)
    message.config = (version, BLANK, ecc, mode, (boost, (0, *clocks)), power, (profiles,) * 8)
    return ask(client, message)


def get_config(client, which):
    message = client.message(CONFIG, 1, "dcgm_config_msg_get_v1", 1)
    message.reqType = which
    assert ask(client, message) == (Status.OK, [])
    return message.configs[: message.numConfigs]


def test_enforcing_succeeds_where_no_gpu_has_a_target(engine, admin):
    engine.client.forget_config(0)
    assert ask(admin, admin.message(CONFIG, 3, "dcgm_config_msg_enforce_group_v1", 1)) == (Status.OK, [])


def test_a_setting_is_made_read_and_enforced(engine, admin):
    assert set_config(admin, power=(1, 800), boost=0, profiles=0) == (Status.OK, [])
    assert [each["target"]["power_limit_w"] for each in engine.client.group_config(0)] == [400, 400]
    with DcgmClient(engine.address) as reader:
        assert set_config(reader, power=(0, 300))[0] == Status.NO_PERMISSION
        for which in (TARGET, CURRENT):
            assert [(each.gpuId, each.powerLimit.val) for each in get_config(reader, which)] == [(0, 400), (1, 400)]
        assert get_config(reader, TARGET)[0].eccMode == BLANK
    assert ask(admin, admin.message(CONFIG, 3, "dcgm_config_msg_enforce_group_v1", 1)) == (Status.OK, [])
    assert len(engine.events("config_enforced")) == 2


@pytest.mark.parametrize(
    ("asked", "error"),
    [
        ({"boost": 1}, (BLANK, Status.NOT_SUPPORTED, 91)),
        ({"boost": 0, "power": (0, BLANK)}, (BLANK, Status.NOT_SUPPORTED, 91)),
        ({"profiles": 2}, (BLANK, Status.NOT_SUPPORTED, 165)),
        ({"mode": 1}, (0, Status.IN_USE, 65)),
        ({"mode": 3}, (BLANK, Status.BADPARAM, 0)),
        ({"ecc": 2}, (BLANK, Status.BADPARAM, 0)),
        ({"clocks": (BLANK, 1000)}, (BLANK, Status.BADPARAM, 0)),
        ({"power": (0, 5000)}, (0, Status.BADPARAM, POWER_LIMIT)),
    ],
)
def test_what_cannot_be_set_is_listed_and_nothing_changes(engine, admin, asked, error):
    before = engine.client.group_config(0)
    assert set_config(admin, **{"power": (0, 333)} | asked) == (error[1], [error])
    assert engine.client.group_config(0) == before


def test_a_new_ecc_mode_says_that_it_needs_a_reset(admin):
    errors = [(gpu, Status.RESET_REQUIRED, 300) for gpu in (0, 1)]
    assert set_config(admin, ecc=0) == (Status.RESET_REQUIRED, errors)
    assert [get_config(admin, which)[0].eccMode for which in (TARGET, CURRENT)] == [0, 1]

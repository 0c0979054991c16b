"""Entities, groups, field groups, topology and NVLinks."""

import time

import pytest

from hostengine.dcgm.entities import EntityGroup
from hostengine.dcgm.layouts import version_word
from hostengine.dcgm.members import cut
from hostengine.dcgm.status import Status
from tests.dcgm.client import CORE, DcgmClient
from tests.harness import Engine, until

GPU, SWITCH, INSTANCE, COMPUTE = EntityGroup.GPU, EntityGroup.SWITCH, EntityGroup.GPU_I, EntityGroup.GPU_CI
ALL_GPUS, ALL_SWITCHES = 0x7FFFFFFF, 0x7FFFFFFE
DEFAULT, EMPTY, EVERYTHING = 0, 1, 5
NONE = 0xFFFFFFFF
UP, DOWN = 3, 2
TEMPERATURE, POWER, LACKING, PROCESS_RECORD = 150, 155, 780, 62
SWITCH_FATAL_ERRORS = 856


class Asker(DcgmClient):
    def call(self, subcommand, name, version=1, fill=None, **members):
        """Returns the message's only member beside the header, after the reply."""
        name, at, release = name.partition("@")
        message = self.message(CORE, subcommand, f"dcgm_core_msg_{name}_v{version}{at}{release}", version)
        body = getattr(message, message._fields_[1][0])
        for member, value in members.items():
            setattr(body, member, value)
        if fill:
            fill(body)
        self.status = self.ask(message)
        return body

    def devices(self, supported):
        reply = self.call(34, "get_all_devices", supported=supported)
        return reply.devices[: reply.count]

    def gpu_status(self, gpu):
        message = self.message(CORE, 9, "dcgm_core_msg_get_gpu_status_v1", 1)
        message.gpuId = gpu
        assert self.ask(message) == 0
        return message.status

    def create(self, kind=EMPTY, name=b"team"):
        return self.call(11, "create_group", groupType=kind, groupName=name)

    def change(self, subcommand, group, kind, number):
        return self.call(subcommand, "add_remove_entity", groupId=group, entityGroupId=kind, entityId=number).cmdRet

    def members(self, group, version=2):
        info = self.call(16, "group_get_info", version, groupId=group).groupInfo
        return [(each.entityGroupId, each.entityId) for each in info.entityList[: info.count]]

    def field_group(self, subcommand, fields=(), **members):
        def fill(body):
            body.fg.version = version_word("dcgmFieldGroupInfo_v1", 1)
            body.fg.fieldIds[: len(fields)] = fields
            for member, value in ({"numFieldIds": len(fields)} | members).items():
                setattr(body.fg, member, value)

        return self.call(subcommand, "fieldgroup_op", fill=fill)

    def versioned(self, subcommand, name, version, member, inner_version):
        def fill(body):
            inner = getattr(body, member)
            inner.version = version_word(type(inner).__name__, inner_version)

        reply = self.call(subcommand, name, version, fill)
        assert reply.cmdRet == 0
        return getattr(reply, member)

    def links(self, version=4):
        status = self.versioned(43, "get_nvlink_status" + "@3.3" * (version == 2), version, "ls", version + 1)
        gpus = {each.entityId: each.linkState[:] for each in status.gpus[: status.numGpus]}
        return gpus, [each.entityId for each in status.nvSwitches[: status.numNvSwitches]]

    def peer_access(self):
        status = self.versioned(71, "get_nvlink_p2p_status", 1, "ls", 1)
        return {each.entityId: each.linkStatus[:4] for each in status.gpus[: status.numGpus]}

    def select(self, count, among=0, flags=0):
        reply = self.call(33, "select_topology_gpus", numGpus=count, inputGpus=among, flags=flags)
        return reply.cmdRet or [gpu for gpu in range(64) if reply.outputGpus >> gpu & 1]


def has_all_kinds(engine):
    return {"compute_instance", "nvswitch", "port"} <= {each["kind"] for each in engine.client.entities()}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Four H100s and four switches. GPU 3 is divided."""
    engine = Engine(tmp_path_factory.mktemp("entities"), preset="h100")
    for slot in range(4, 8):
        engine.machine.remove(slot, 5)
    engine.sim("mig", 3, "3g.40gb:3,1g.10gb")
    engine.start()
    try:
        until(lambda: has_all_kinds(engine))
        yield engine
    finally:
        assert engine.stop() == 0
    assert "Traceback" not in engine.log


@pytest.fixture
def client(node):
    with Asker(node.address) as client:
        yield client


@pytest.mark.parametrize("version", [1, 2])
def test_each_kind_of_entity_is_listed_by_dcgms_numbers(node, client, version):
    def listed(kind):
        reply = client.call(14, "get_entity_group_entities", version, entityGroup=kind)
        return reply.cmdRet or reply.entities[: reply.numEntities]

    assert listed(GPU) == listed(SWITCH) == client.devices(supported=1) == [0, 1, 2, 3]
    assert (listed(INSTANCE), listed(COMPUTE)) == ([21, 22], [21, 22, 23, 24])
    adapters = {each["dcgm_number"] for each in node.client.entities() if each["kind"] == "port"}
    assert listed(EntityGroup.CONNECTX) == sorted(adapters)
    assert (listed(EntityGroup.CPU), listed(99)) == (Status.MODULE_NOT_LOADED, Status.NOT_SUPPORTED)


def test_the_architecture_follows_the_compute_capability(client):
    assert client.call(70, "get_gpu_chip_architecture", gpuId=0).data == 9
    assert client.call(70, "get_gpu_chip_architecture", gpuId=NONE).cmdRet == Status.BADPARAM


def test_the_mig_hierarchy_has_each_instance_below_its_parent(node, client):
    hierarchy = client.versioned(50, "get_gpu_instance_hierarchy", 1, "data", 2)
    entries = hierarchy.entityList[: hierarchy.count]
    pairs = {
        (each.entity.entityGroupId, each.entity.entityId): (each.parent.entityGroupId, each.parent.entityId)
        for each in entries
    }
    assert [pairs[INSTANCE, 21], pairs[COMPUTE, 23], pairs[COMPUTE, 24]] == [(GPU, 3), (INSTANCE, 21), (INSTANCE, 22)]
    assert [each.info.nvmlProfileSlices for each in entries] == [3, 1, 1, 1, 1, 1]
    assert [each.info.nvmlComputeInstanceId for each in entries] == [NONE, 0, 1, 2, NONE, 0]
    assert {each.info.gpuUuid.decode() for each in entries} == {node.client.gpus()[3]["uuid"]}
    assert client.call(50, "get_gpu_instance_hierarchy").cmdRet == Status.VER_MISMATCH


def test_a_group_is_the_same_over_both_protocols(node, client):
    ours = node.client.create_group("é" * 200, [2, "nvswitch:1"])["id"]
    reply = client.call(16, "group_get_info", 2, groupId=ours)
    assert reply.groupInfo.groupName.decode() == "é" * 127
    assert reply.timestamp == pytest.approx(time.time() * 1e6, abs=60e6)
    assert client.members(ours) == client.members(ours, version=1) == [(GPU, 2), (SWITCH, 1)]

    theirs = client.create().newGroupId
    for kind, number in (GPU, 0), (GPU, 1), (INSTANCE, 22), (EntityGroup.CONNECTX, 0):
        assert client.change(35, theirs, kind, number) == 0
    assert client.change(12, theirs, GPU, 0) == 0
    assert node.client.group(theirs)["entities"] == ["gpu:1", "instance:22", "port:mlx5_0/1"]
    listed = client.call(15, "group_get_all_ids")
    assert {0, 1, ours, theirs} <= set(listed.groupIds[: listed.numGroups])

    assert client.call(13, "group_destroy", groupId=theirs).cmdRet == 0
    assert theirs not in [group["id"] for group in node.client.groups()]
    client.call(13, "group_destroy", groupId=ours)
    assert client.status == Status.NO_PERMISSION
    node.client.delete_group(ours)


def test_a_new_group_starts_with_what_its_type_says(client):
    kinds = [[kind for kind, _ in client.members(client.create(number).newGroupId)] for number in range(6)]
    assert kinds[:5] == [[GPU] * 4, [], [SWITCH] * 4, [INSTANCE] * 2, [COMPUTE] * 4]
    assert sorted(kinds[EVERYTHING]) == sorted(kind for each in kinds[:5] for kind in each)


def test_bad_changes_to_groups_get_dcgms_codes(client):
    group = client.create(DEFAULT).newGroupId
    for kind, number in (GPU, 0), (GPU, 9), (GPU, NONE), (SWITCH, NONE), (INSTANCE, 0), (0, 0), (99, 0):
        assert client.change(35, group, kind, number) == Status.BADPARAM
    assert client.change(35, group, EntityGroup.LINK, 1) == Status.NOT_SUPPORTED
    assert client.change(12, group, SWITCH, 0) == Status.BADPARAM
    for unchangeable in 0, 1, ALL_GPUS, ALL_SWITCHES, 10**6:
        assert client.change(12, unchangeable, GPU, 0) == Status.NOT_CONFIGURED
        assert client.call(13, "group_destroy", groupId=unchangeable).cmdRet == Status.NOT_CONFIGURED
    for kind, name in (6, b"a"), (EMPTY, b""), (EMPTY, b"\xff"), (EMPTY, b"a" * 1024):
        assert client.create(kind, name).cmdRet == Status.BADPARAM


def test_group_1_has_all_switches_and_its_watches_are_stored(node, client):
    assert client.members(1) == client.members(ALL_SWITCHES) == [(SWITCH, number) for number in range(4)]
    assert client.members(0) == client.members(ALL_GPUS) == [(GPU, number) for number in range(4)]

    body = {"group": 1, "fields": [SWITCH_FATAL_ERRORS], "interval_s": 0.1, "max_age_s": 60}
    watch = node.send("POST", "/v1/watches", json=body).json()
    node.restart()
    until(lambda: has_all_kinds(node))
    assert watch in node.client.watches()
    until(lambda: len(list(node.client.entity_samples("nvswitch:0", SWITCH_FATAL_ERRORS))) > 1)


def test_what_a_connection_made_ends_with_it_unless_it_asked_to_persist(node):
    def names():
        return {each["name"] for each in (*node.client.groups(), *node.client.field_groups())} & {"brief", "kept"}

    for name in "kept", "brief":
        with Asker(node.address, persists=name == "kept") as client:
            group = client.create(name=name.encode()).newGroupId
            fields = client.field_group(38, [TEMPERATURE], fieldGroupName=name.encode()).fg.fieldGroupId
            assert node.client.group(group)["name"] == node.client.field_group(fields)["name"] == name
    until(names, {"kept"})
    assert "kept" in {each["name"] for each in node.client.groups()}
    assert "kept" in {each["name"] for each in node.client.field_groups()}


def test_a_field_group_keeps_the_places_of_fields_that_the_engine_lacks(node, client):
    fields = [POWER, LACKING, PROCESS_RECORD, TEMPERATURE]
    number = client.field_group(38, fields, fieldGroupName=b"mixed").fg.fieldGroupId
    info = client.field_group(40, fieldGroupId=number).fg
    assert (info.fieldGroupName, info.fieldIds[: info.numFieldIds]) == (b"mixed", fields)
    assert node.client.field_group(number)["fields"] == fields

    body = {"group": 0, "field_group": number, "interval_s": 1, "max_age_s": 1}
    assert node.send("POST", "/v1/watches", json=body).json()["fields"] == [POWER, TEMPERATURE]
    body["field_group"] = client.field_group(38, [LACKING], fieldGroupName=b"none").fg.fieldGroupId
    assert node.send("POST", "/v1/watches", json=body).json()["code"] == "not_supported"

    assert client.field_group(38, [POWER], fieldGroupName=b"mixed").cmdRet == Status.DUPLICATE_KEY
    assert [client.field_group(39, fieldGroupId=number).cmdRet for _ in range(2)] == [0, Status.NO_DATA]


def test_bad_field_groups_get_dcgms_codes(client):
    for fields, members in ([], {}), ([0], {}), ([9999], {}), ([POWER], {"numFieldIds": 129}):
        assert client.field_group(38, fields, fieldGroupName=b"a", **members).cmdRet == Status.BADPARAM
    assert client.field_group(38, [POWER], fieldGroupName=b"a" * 256).cmdRet == Status.BADPARAM
    assert client.field_group(40, version=1).cmdRet == Status.VER_MISMATCH
    assert client.field_group(40, fieldGroupId=2**64 - 1).cmdRet == Status.NO_DATA


def test_a_field_group_that_does_not_fit_spoils_only_its_own_answer(node, client):
    fields = [field["id"] for field in node.client.fields()[:129]]
    number = node.client.create_field_group("large", fields)["id"]
    assert client.field_group(40, fieldGroupId=number).cmdRet == Status.INSUFFICIENT_SIZE
    listed = client.versioned(49, "fieldgroup_get_all", 1, "fg", 1)
    sizes = {each.fieldGroupName: each.numFieldIds for each in listed.fieldGroups[: listed.numFieldGroups]}
    assert sizes[b"large"] == 128


@pytest.mark.parametrize("version", [1, 2])
def test_paths_and_cpus_are_those_of_rest(node, client, version):
    expected = node.client.topology(0)
    topology = client.call(31, "get_topology", version, groupId=ALL_GPUS).topology
    first = topology.element[0]
    assert (topology.numElements, first.dcgmGpuA, first.dcgmGpuB) == (6, 0, 1)
    assert (expected["peers"][0]["path"], len(expected["peers"][0]["nvlinks"])) == ("single", 18)
    assert (first.path, first.AtoBNvLinkIds, first.BtoANvLinkIds) == (0x2000002, 2**18 - 1, 2**18 - 1)

    affinity = client.call(32, "get_topology_affinity", groupId=0).affinity
    words = affinity.affinityMasks[0].bitmask
    assert affinity.numGpus == 4
    assert [cpu for cpu in range(512) if words[cpu // 64] >> cpu % 64 & 1] == expected["cpus"]
    assert client.call(31, "get_topology", version, groupId=ALL_SWITCHES).cmdRet == Status.NO_DATA


def test_a_selection_stays_among_the_gpus_that_are_offered(client):
    assert (client.select(2), client.select(2, among=0b110), client.select(0)) == ([0, 1], [1, 2], [])
    assert client.select(3, among=0b110) == client.select(1, among=1 << 40) == Status.INSUFFICIENT_SIZE


@pytest.mark.parametrize(("version", "room"), [(2, 18), (3, 18), (4, 36)])
def test_the_links_of_each_gpu_come_with_the_switches(client, version, room):
    gpus, switches = client.links(version)
    assert list(gpus) == switches == [0, 1, 2, 3]
    assert gpus[0] == [UP] * 18 + [0] * (room - 18)


def test_sick_and_detached_gpus_show_as_such_and_cost_no_other_its_answer(server):
    with Asker(server.address) as client:
        group = client.create(DEFAULT).newGroupId
        server.client.detach_driver()
        assert (client.devices(supported=1), len(client.members(group))) == ([], 4)
        server.client.attach_driver()

        assert client.peer_access()[0] == [5, 0, 0, 0]
        server.machine.set_value(0, "links_down", 2)
        assert client.links()[0][0].count(DOWN) == 2
        server.machine.set_value(0, "remap_failed", 1)
        assert (client.select(1, among=1), client.select(1, among=1, flags=1)) == (Status.INSUFFICIENT_SIZE, [0])

        server.unbind(3)
        server.machine.set_fault(1, "lost")
        server.machine.set_fault(2, "hang")
        until(server.states, {0: "ok", 1: "lost", 2: "hung", 3: "detached"})
        assert [client.gpu_status(gpu) for gpu in range(5)] == [1, 4, 4, 7, 0]
        assert (client.devices(supported=0), client.devices(supported=1)) == ([0, 1, 2, 3], [0])
        assert client.members(client.create(DEFAULT).newGroupId) == [(GPU, 0), (GPU, 1), (GPU, 2)]
        assert client.members(ALL_GPUS) == [(GPU, gpu) for gpu in range(4)]
        assert client.change(35, client.create().newGroupId, GPU, 3) == Status.BADPARAM
        assert {gpu: states.count(UP) for gpu, states in client.links()[0].items()} == {0: 16, 1: 0, 2: 0}
        assert client.peer_access()[0] == [5, 6, 6, 5]
        affinity = client.call(32, "get_topology_affinity", groupId=0).affinity
        assert [each.dcgmGpuId for each in affinity.affinityMasks[: affinity.numGpus]] == [0]
        assert client.call(70, "get_gpu_chip_architecture", gpuId=3).data == NONE
        server.machine.set_fault(2, None)


def test_text_is_cut_at_a_character():
    assert [cut("aé", size) for size in (1, 2, 3, 4)] == [b"", b"a", b"a", "aé".encode()]

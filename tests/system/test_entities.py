"""Entities of every kind, through REST and the CLI."""

import json
from contextlib import closing

from hostengine.collectors.pci import FATAL
from hostengine.hotplug.pci_bus import DEVICES
from tests.harness import TEMP, refused, until


def address_of(engine, gpu):
    """NVML writes the domain with eight digits, and sysfs with four."""
    return engine.client.gpu(gpu)["pci_bus_id"][4:].lower()


def count_fatal_errors(engine, gpu, count):
    """Returns the name of the GPU's PCI device."""
    bus_id = address_of(engine, gpu)
    (engine.machine.root / DEVICES / bus_id / "aer_dev_fatal").write_text(f"TOTAL_ERR_FATAL {count}\n")
    return f"pci:{bus_id}"


def test_the_list_has_detached_gpus_instances_and_other_kinds(server):
    server.machine.set_layout(1, [("3g.40gb", 1)])
    instance, compute_instance = (each["entity"] for each in until(server.client.instances))
    server.unbind(2)
    listed = server.client.entities()
    assert [tuple(entity.values())[:4] for entity in listed[:6]] == [
        ("gpu:0", "gpu", None, "ok"),
        ("gpu:1", "gpu", None, "ok"),
        (instance, "instance", "gpu:1", "ok"),
        (compute_instance, "compute_instance", instance, "ok"),
        ("gpu:2", "gpu", None, "detached"),
        ("gpu:3", "gpu", None, "ok"),
    ]
    device = f"pci:{address_of(server, 2)}"
    assert {"name": device, "kind": "pci", "parent": None, "state": "ok", "reason": None, "dcgm_number": None} in listed
    assert json.loads(server.cli("entities", "--format", "json").stdout) == listed
    table = server.cli("entities", "--kind", "pci").stdout
    assert (device in table, "gpu:0" in table) == (True, False)
    # The unbind has restarted the driver process.
    total = until(lambda: server.client.entity_readings(instance, ["DCGM_FI_DEV_FB_TOTAL"])["readings"][0]["value"])
    assert total < 50_000
    with refused(409, "detached"):
        server.client.entity_readings("gpu:2")


def test_a_pci_device_is_read_grouped_watched_and_streamed(engine):
    client = engine.client
    device = count_fatal_errors(engine, 0, 7)
    assert client.field(FATAL) in client.fields()
    until(lambda: client.entity_readings(device, [FATAL])["readings"][0]["value"], 7)
    row = client.entity_readings(device)
    assert (row["entity"], row["gpu"]) == (device, None)
    errors = [(0, None), (0, None), (7, None)]
    assert [(each["value"], each["reason"]) for each in row["readings"]] == errors + [(None, "not_supported")] * 2
    assert client.readings(0, [FATAL])["readings"] == [{"field": FATAL, "value": None, "reason": "not_supported"}]
    assert FATAL not in [each["field"] for each in client.readings(0)["readings"]]
    assert client.entity_readings("gpu:0", [TEMP])["readings"][0]["value"]
    with refused(404, "unknown_entity"):
        client.entity_readings("pci:nowhere")

    group = client.create_group("mixed", [0, device])["id"]
    client.create_watch(group, [FATAL], interval_s=0.5, max_age_s=60)
    engine.restart()
    assert client.group(group)["entities"] == ["gpu:0", device]
    until(lambda: client.entity_samples(device, FATAL))
    count_fatal_errors(engine, 0, 8)
    until(lambda: {sample["value"] for sample in client.entity_samples(device, FATAL)}, {7, 8})
    with closing(client.stream_samples([FATAL], group=group)) as rounds:
        assert [row["readings"][0]["value"] for row in next(rounds)["rows"]] == [None, 8]

    lines = engine.cli("dmon", "-e", FATAL, "-i", "pci:*", "-c", 1).stdout.splitlines()
    assert len(lines) == 2 + sum(each["kind"] == "pci" for each in client.entities())
    (line,) = [line for line in lines if device in line]
    assert (line.split(), lines[0].index("AERFA")) == ([device, "8"], line.rindex("8"))
    engine.cli("group", "-g", group, "-r", device)
    assert client.group(group)["entities"] == ["gpu:0"]

"""`dcgmi_py bundle` on a simulated engine."""

import json
import socket
import tarfile

from tests.harness import until


def unpacked(path):
    with tarfile.open(path) as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}


def test_a_sick_node_gives_its_evidence_and_no_secret(server, tmp_path):
    client = server.client
    client.set_policy(0, {"max_power_w": 5000}, [{"type": "webhook", "url": "http://127.0.0.1:9/hook-key"}])
    server.machine.set_value(1, "remap_failed", 1)
    server.machine.raise_xid(2, 79, only="kernel-log", pid=4242, program="<b>trainer")
    until(lambda: any(each["gpu"] == 2 for each in client.recordings()))
    incident = next(each for each in client.incidents() if each["gpu"] == 2)
    client.acknowledge(incident["id"], f"ask night-shift, {server.token} at https://chat.example/room-key")
    server.machine.set_fault(3, "hang")
    until(lambda: server.states()[3], "hung")

    printed = server.cli("bundle", "-o", path := tmp_path / "node.tar.gz").stdout
    files = unpacked(path)
    everything = "".join(files.values())
    assert path.stat().st_mode & 0o777 == 0o600
    verdicts = [card["verdict"] for card in json.loads(files["return-criteria.json"])["cards"]]
    assert (verdicts[0], verdicts[1], verdicts[3]) == ("not met", "met", "unknown")
    assert {"gpus/3/", "nvidia-smi.xml"} <= {each["path"] for each in json.loads(files["manifest.json"])["missing"]}
    assert "field diagnostic decides" in printed
    assert 'href="recordings/' in files["summary.html"]
    assert "<b>" not in files["summary.html"]
    assert [text for text in (server.token, "hook-key", "room-key") if text in everything] == []

    names = ["trainer", "night-shift", f'"{socket.gethostname()}"']
    assert [name for name in names if name in everything] == names
    server.cli("bundle", "-o", path, "--mask-names")
    masked = "".join(unpacked(path).values())
    assert [name for name in names if name in masked] == []
    assert client.gpu(3)["uuid"] in masked

    assert "is not a plain file" in server.cli("bundle", "-o", tmp_path, exits=254).stderr
    server.machine.set_fault(3, None)

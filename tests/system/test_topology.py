import json

from tests.harness import refused, until


def peers(engine, gpu):
    return {peer["gpu"]: (peer["path"], len(peer["nvlinks"])) for peer in engine.client.topology(gpu)["peers"]}


def test_paths_affinity_and_links(server):
    server.sim("fault", 3, "links_down", 2)
    server.sim("fault", 3, "nvlink_crc", 5)
    assert peers(server, 0) == {1: ("single", 18), 2: ("cpu", 18), 3: ("cpu", 16)}
    body = json.loads(server.cli("topo", "--gpuid", 0, "-j").stdout)["body"]
    assert (body["CPU Core Affinity"], body["To GPU 1"]["value"]) == (
        {"value": "0 - 15"},
        "Connected via a single PCIe switch",
    )
    assert json.loads(server.cli("topo", "-j").stdout)["body"]["NUMA Optimal"] == {"value": "True"}
    assert "gpuId 3:\n        D D U U" in server.cli("nvlink", "-s").stdout
    errors = json.loads(server.cli("nvlink", "-e", "-g", 3, "-j").stdout)["body"]
    assert errors["Link 0"]["children"]["CRC FLIT Error"] == {"value": "5"}


def test_a_gpu_without_links_says_so(engine):
    assert "gpuId 1:\n        _ _ _" in engine.cli("nvlink", "-s").stdout
    engine.cli("nvlink", "-e", "-g", 1, exits=250)


def test_selection_leaves_out_what_is_unhealthy_even_with_no_watch(server):
    assert server.cli("topo", "--select", 2).stdout == "0,1\n"
    with server.machine.job(0):
        assert server.client.select(4, by="load")["gpus"][-1] == 0
    server.sim("fault", 1, "dbe", 1)
    assert server.client.select(2)["gpus"] == [2, 3]
    server.sim("lose", 3)
    until(lambda: server.states()[3], "lost")
    with refused(409, "too_few_gpus", "GPU 1: uncorrected ECC.*GPU 3: it is lost"):
        server.client.select(3)


def test_an_unbound_gpu_has_no_peers_is_nobodys_peer_and_is_never_selected(server):
    server.unbind(1)
    assert (list(peers(server, 0)), peers(server, 1)) == ([2, 3], {})
    assert server.client.select(2)["gpus"] == [2, 3]
    server.cli("topo", "--select", 4, exits=225)
    server.cli("nvlink", "-e", "-g", 1, exits=238)
    server.bind(1)
    assert peers(server, 0)[1] == ("single", 18)


def test_a_driver_detach_leaves_no_topology_and_an_attach_computes_it_afresh(server):
    server.client.detach_driver()
    assert peers(server, 0) == {}
    with refused(409, "too_few_gpus", "detached"):
        server.client.select(1)
    server.sim("add")
    server.client.attach_driver()
    assert peers(server, 0)[4] == ("system", 18)

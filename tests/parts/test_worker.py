import json
import os
import subprocess
import sys
from itertools import combinations

import pytest

from dcgmi_py.diagnostics.blame import blame
from dcgmi_py.diagnostics.launch import parse_hosts
from dcgmi_py.exits import Failure
from hostengine.sim.machine import Machine
from hostengine.worker.loads.collective import partners


def test_a_worker_refuses_a_gpu_that_is_not_the_one_it_was_given(tmp_path):
    card = Machine.build(tmp_path, ["h100"]).world.cards[0]
    order = {"test": "memory", "uuid": card.uuid, "bus_id": "00000000:99:00.0", "peers": [], "parent": os.getpid()}
    order["cpus"] = None
    worker = [sys.executable, "-m", "hostengine.sim.worker", tmp_path]
    lines = subprocess.run(worker, input=json.dumps(order), capture_output=True, text=True).stdout.splitlines()
    assert [json.loads(line).get("finding") for line in lines] == [None, "wrong_gpu", None]


@pytest.mark.parametrize("nodes", [1, 2, 3, 8, 71, 72])
def test_every_two_nodes_meet_once_and_agree_on_the_round(nodes):
    rounds = [list(partners(node, nodes)) for node in range(nodes)]
    meetings = [(node, turn, other) for node in range(nodes) for turn, other in enumerate(rounds[node])]
    assert all(rounds[other][turn] == node for node, turn, other in meetings if other is not None)
    assert sorted((n, o) for n, _, o in meetings if o is not None and n < o) == list(combinations(range(nodes), 2))


def blamed(nodes, rate=lambda a, b: 40, wrong=lambda a, b: 0, reduced=0, **settings):
    def figures(own):
        pairs = {f"node_{n}_gb_per_s": rate(own, n) for n in range(nodes) if n != own}
        pairs |= {f"node_{n}_wrong_words": wrong(own, n) for n in range(nodes) if n != own}
        return pairs | {"all_reduce_gb_per_s": 30, "all_reduce_wrong_words": reduced}

    settings = {"slower_than_siblings_pcnt": 30, "min_bandwidth": 0, "min_all_reduce_bandwidth": 0} | settings
    found = blame([[{"gpu": 0, "figures": figures(n)}] for n in range(nodes)], list("abcdefgh"), settings)
    return [node for node, blames in enumerate(found) if blames]


def test_blame_falls_on_the_common_end_and_on_all_where_there_is_none():
    assert blamed(5) == []
    assert blamed(5, rate=lambda *pair: 10 if {1, 3} & {*pair} else 40) == [1, 3]
    assert blamed(5, wrong=lambda *pair: bool({1, 3} & {*pair}), reduced=1) == [1, 3]
    assert blamed(2, wrong=lambda own, other: own) == [0, 1]
    assert blamed(3, reduced=1) == blamed(3, min_bandwidth=50) == blamed(3, min_all_reduce_bandwidth=35) == [0, 1, 2]
    assert blamed(4, rate=lambda *pair: 10 if {*pair} == {0, 2} else 40) == [0, 2]


def test_a_gpu_is_compared_only_with_those_at_its_place():
    def node(own):
        rates = ({f"node_{n}_gb_per_s": rate for n in range(4) if n != own} for rate in (24, 12))
        return [{"gpu": gpu, "figures": figures} for gpu, figures in enumerate(rates)]

    settings = {"slower_than_siblings_pcnt": 30, "min_bandwidth": 0, "min_all_reduce_bandwidth": 0}
    assert blame(list(map(node, range(4))), "abcd", settings) == [[]] * 4


def test_host_lists():
    assert parse_hosts("a=0,4-7; b:5556;") == [
        {"name": "a", "host": "a", "port": 5555, "gpus": ["0", "{4-7}"]},
        {"name": "b:5556", "host": "b", "port": 5556, "gpus": None},
    ]
    for text in ("", "a,b", "a;A:5555", "-x", "a b", "a:unix:///s", ";".join(f"n{n}" for n in range(1025))):
        with pytest.raises(Failure):
            parse_hosts(text)

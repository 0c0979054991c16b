from itertools import combinations

from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.core.records import LINKS, PLACE, Link, Place
from hostengine.modules.topology import selection


def test_one_nvlink_outweighs_pcie_and_pcie_decides_the_rest():
    gpus = [Gpu(number, Binding(str(number), 0)) for number in range(4)]

    def choose(bridges):
        survey = {
            gpu: {
                PLACE.id: Place(None, {str(n): "single" if {n, gpu.id} == {2, 3} else "system" for n in range(4)}),
                LINKS.id: tuple(Link(0, True, str(far)) for near, far in bridges if near == gpu.id),
            }
            for gpu in gpus
        }
        return selection.closest(range(4), 2, selection.closeness_of(survey))

    assert (choose([]), choose([(0, 3), (3, 0)])) == ([2, 3], [0, 3])


def test_the_worst_pair_decides_before_the_sum():
    closeness = dict.fromkeys(combinations(range(5), 2), 1) | {(0, 1): 900, (2, 3): 5, (2, 4): 5, (3, 4): 5}
    assert selection.closest(range(5), 3, closeness) == [2, 3, 4]


def test_a_node_too_large_to_search_still_gets_its_island():
    closeness = {(a, b): 100 if a >= 16 else 1 for a, b in combinations(range(32), 2)}
    assert selection.closest(range(32), 16, closeness) == list(range(16, 32))

"""FreeIndex, compared with a linear search."""

from random import Random

import pytest

from capacity_agent.bookings.placement.free_index import FreeIndex, compute_frontier


@pytest.mark.parametrize("seed", range(5))
def test_index_matches_linear_search(seed):
    random = Random(seed)
    index = FreeIndex()
    free_by_node = {}

    def generate_amount():
        return random.randrange(10), random.randrange(10)

    for iteration in range(600):
        node = f"node-{random.randrange(iteration // 10, iteration // 5 + 3)}"
        free_by_node[node] = [generate_amount() for _ in range(random.choice([0, 0, 1, 3]))]
        index.update_node(node, compute_frontier(free_by_node[node]))
        cpu, memory = generate_amount()
        expected_nodes = [
            name
            for name, free in free_by_node.items()
            if any(free_cpu >= cpu and free_memory >= memory for free_cpu, free_memory in free)
        ]
        assert sorted(index.iterate_matching_nodes((cpu, memory))) == sorted(expected_nodes)


def test_matching_nodes_rotate():
    index = FreeIndex()
    for name in "abc":
        index.update_node(name, [(1, 1)])
    assert [next(index.iterate_matching_nodes((1, 1))) for _ in range(5)] == list("abcab")

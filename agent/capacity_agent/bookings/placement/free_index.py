"""An index that finds nodes with enough free capacity without scanning all nodes."""

from collections.abc import Iterable, Iterator

Amount = tuple[int, int]  # CPU and memory
Frontier = list[Amount]  # a Pareto frontier, in descending order of CPU


def compute_frontier(amounts: Iterable[Amount]) -> Frontier:
    """Return the amounts that no other amount dominates, in descending order of CPU."""
    frontier = []
    max_memory = -1
    for amount in sorted(amounts, reverse=True):
        if amount[1] > max_memory:
            frontier.append(amount)
            max_memory = amount[1]
    return frontier


class FreeIndex:
    """A segment tree of Pareto frontiers, in which each leaf has the free capacity of one node's workers.

    Per-resource maxima would not prune any subtree when some workers lack CPU and the others lack memory.
    """

    def __init__(self) -> None:
        self._leaf_count = 1
        self._tree: list[Frontier] = [[], []]
        self._leaf_by_node: dict[str, int] = {}
        self._node_by_leaf = [""]
        self._unused_leaves = [0]
        self._next_leaf = 0

    @property
    def root_frontier(self) -> Frontier:
        """The frontier of the free capacity of all workers."""
        return self._tree[1]

    def update_node(self, node_name: str, frontier: Frontier) -> None:
        """Set the free capacity of `node_name`. An empty `frontier` removes the node."""
        if node_name not in self._leaf_by_node:
            if not frontier:
                return
            self._allocate_leaf(node_name)
        index = self._leaf_count + self._leaf_by_node[node_name]
        if not frontier:
            self._unused_leaves.append(self._leaf_by_node.pop(node_name))
        while index and self._tree[index] != frontier:
            self._tree[index] = frontier
            sibling_frontier = self._tree[index ^ 1]
            frontier = compute_frontier(frontier + sibling_frontier)
            index >>= 1

    def iterate_matching_nodes(self, amount: Amount) -> Iterator[str]:
        """Yield the name of each node that has `amount` free on one worker.

        The order is round-robin, which spreads bookings and skips the nodes that the previous search rejected.
        """
        if not _frontier_covers(self.root_frontier, amount):
            return
        for start, end in ((self._next_leaf, self._leaf_count), (0, self._next_leaf)):
            leaf = self._find_matching_leaf(start, amount)
            while leaf < end:
                self._next_leaf = leaf + 1
                yield self._node_by_leaf[leaf]
                leaf = self._find_matching_leaf(leaf + 1, amount)

    def _allocate_leaf(self, node_name: str) -> None:
        if not self._unused_leaves:
            self._grow_tree()
        leaf = self._unused_leaves.pop()
        self._leaf_by_node[node_name] = leaf
        self._node_by_leaf[leaf] = node_name

    def _grow_tree(self) -> None:
        """Double the number of leaves. The existing tree becomes the left subtree of the new root."""
        old_tree = self._tree
        old_leaf_count = self._leaf_count
        empty_frontier = Frontier()
        self._tree = [empty_frontier, old_tree[1]]
        for depth in range(old_leaf_count.bit_length()):
            width = 1 << depth
            self._tree += old_tree[width : 2 * width] + [empty_frontier] * width
        self._node_by_leaf += [""] * old_leaf_count
        self._leaf_count = 2 * old_leaf_count
        self._unused_leaves = list(reversed(range(old_leaf_count, self._leaf_count)))

    def _find_matching_leaf(self, start: int, amount: Amount) -> int:
        """Return the first leaf at or after `start` that covers `amount`, or the leaf count if there is none."""
        if start == self._leaf_count:
            return self._leaf_count
        index = self._leaf_count + start
        while not _frontier_covers(self._tree[index], amount):
            while index & 1:
                index >>= 1
            if not index:
                return self._leaf_count
            index += 1
        while index < self._leaf_count:
            index *= 2
            if not _frontier_covers(self._tree[index], amount):
                index += 1
        return index - self._leaf_count


def _frontier_covers(frontier: Frontier, amount: Amount) -> bool:
    for cpu, memory in frontier:
        if memory >= amount[1]:
            return cpu >= amount[0]
    return False

import itertools

from hypothesis import given
from hypothesis import strategies as st

from kernelforge.compiler.dispatch_tree import Box, Tree
from kernelforge.keys import Span

spans = st.lists(st.integers(1, 8), min_size=2, max_size=2).map(lambda ends: Span(*sorted(ends)))


@given(st.lists(st.builds(Box, st.tuples(spans, spans), st.integers(0, 3)), max_size=8))
def test_the_tree_finds_the_first_box_that_holds_a_key(boxes):
    tree = Tree()
    root = tree.add(boxes)

    def walk(key):
        first, count = root
        for size in key:
            edges = tree.edges[first : first + count]
            assert all(left.hi < right.lo for left, right in itertools.pairwise(edges))
            if not (found := [edge for edge in edges if edge.lo <= size <= edge.hi]):
                return None
            first, count = found[0].next, found[0].edges
        return first

    for key in itertools.product(range(10), repeat=2):
        holders = [box.route for box in boxes if all(map(Span.holds, box.spans, key))]
        assert walk(key) == (holders[0] if holders else None)

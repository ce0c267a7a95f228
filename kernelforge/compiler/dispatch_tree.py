"""The decision tree that takes a call's dimensions to its route: one level for each, searched by bisection."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from kernelforge.keys import Span


class Box(NamedTuple):
    spans: tuple[Span, ...]
    route: int


class Edge(NamedTuple):
    """As `kf_edge` in the launcher."""

    lo: int
    hi: int
    next: int
    edges: int


class Tree:
    def __init__(self) -> None:
        self.edges: list[Edge] = []
        self._nodes: dict[tuple[Edge, ...], tuple[int, int]] = {}

    def add(self, boxes: Sequence[Box], level: int = 0) -> tuple[int, int]:
        """Add a node, and return its first edge and its count of edges. Where boxes overlap, the first wins."""
        if boxes and level == len(boxes[0].spans):
            return boxes[0].route, 0
        cuts = sorted({cut for box in boxes for cut in (box.spans[level].lo, box.spans[level].hi + 1)})
        between: list[list[Box]] = [[] for _ in cuts]
        for box in boxes:
            lo, hi = box.spans[level]
            for index in range(bisect.bisect_left(cuts, lo), bisect.bisect_left(cuts, hi + 1)):
                between[index].append(box)

        edges: list[Edge] = []
        for index, inside in enumerate(between):
            if inside:
                edge = Edge(cuts[index], cuts[index + 1] - 1, *self.add(inside, level + 1))
                if edges and edges[-1].hi + 1 == edge.lo and edges[-1][2:] == edge[2:]:
                    edge = edge._replace(lo=edges.pop().lo)
                edges.append(edge)
        if tuple(edges) not in self._nodes:
            self._nodes[tuple(edges)] = len(self.edges), len(edges)
            self.edges += edges
        return self._nodes[tuple(edges)]

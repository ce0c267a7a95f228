"""A repair to Inductor's C++ back end before torch 2.13. GPUs do not use that back end.

When it reshapes a loop to fuse it, it forgets which reads must come before that loop's write. A graph's input that an
op has written can then get its new values before the graph has read the old ones.
"""

import functools
from typing import Any

import torch


@functools.cache
def keep_reads_before_writes() -> None:
    if torch.__version__ >= "2.13":
        return
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode

    reshape = SchedulerNode.recompute_size_and_body

    def reshape_in_order(node: SchedulerNode, *arguments: Any, **keywords: Any) -> None:
        orderings = [each for each in node.read_writes.reads if not isinstance(each, MemoryDep)]
        reshape(node, *arguments, **keywords)
        for each in orderings:
            node.add_fake_dep(each)
        node.update_mutated_names(node.mutation_renames)

    SchedulerNode.recompute_size_and_body = reshape_in_order  # type: ignore[method-assign,assignment]

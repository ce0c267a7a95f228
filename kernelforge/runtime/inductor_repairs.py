"""Repairs to Inductor. Each is made once for the whole process, when a call that needs it is traced."""

import functools
import operator
from typing import Any

import torch


@functools.cache
def keep_reads_before_writes() -> None:
    """For the C++ back end before torch 2.13, which GPUs do not use.

    When it reshapes a loop to fuse it, it forgets which reads must come before that loop's write. A graph's input that
    an op has written can then get its new values before the graph has read the old ones.
    """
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


@functools.cache
def restore_writes_of_any_dtype() -> None:
    """Inductor's patterns pass over a node with a dtype that it cannot generate code for, such as float8_e8m0fnu.

    One of them turns a functionalised op back into one that writes, and compiling fails without it. Ours need no code.
    """
    from torch._inductor import pattern_matcher

    is_passed_over = getattr(pattern_matcher, "fallback_node_due_to_unsupported_type", None)
    if is_passed_over is None:
        return

    def is_passed_over_unless_ours(node: torch.fx.Node, *arguments: Any, **keywords: Any) -> bool:
        wraps_ours = node.args and getattr(node.args[0], "namespace", None) == "kernelforge"
        return not wraps_ours and is_passed_over(node, *arguments, **keywords)

    pattern_matcher.fallback_node_due_to_unsupported_type = is_passed_over_unless_ours  # type: ignore[attr-defined]


@functools.cache
def trace_long_products() -> None:
    """For written inputs of a graph that are views of one buffer, such as the two halves of a KV cache.

    torch remakes such views from their symbolic strides. It writes a product of three sizes as one `operator.mul` of
    three arguments, and compiling then fails.
    """
    from torch.fx.experimental import proxy_tensor

    build: Any = getattr(proxy_tensor, "_build_proxy_for_sym_expr", None)
    if build is None:
        return

    def build_in_pairs(tracer: Any, expression: Any, out: Any = None) -> Any:
        is_long = getattr(expression, "is_Mul", False) and len(expression.args) > 2
        if not is_long or expression in tracer.sympy_expr_tracker:
            return build(tracer, expression, out)
        factors = tuple(build_in_pairs(tracer, each) for each in expression.as_two_terms())
        if any(factor is None for factor in factors):
            return None
        if out is None:
            return operator.mul(*factors)
        proxy_tensor._sym_register(tracer, operator.mul, factors, out)  # type: ignore[arg-type]
        return out

    proxy_tensor._build_proxy_for_sym_expr = build_in_pairs  # type: ignore[assignment]

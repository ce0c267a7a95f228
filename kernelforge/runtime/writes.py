"""How a written tensor passes through torch's functionalisation and Inductor, and still gets eager's values.

torch turns a custom op that writes into a pure one, and Inductor later turns it back, with a clone of each tensor whose
old values it still needs. Both find a tensor by its offset in its storage. By then that offset may be stale: Inductor
replaces `slice.clone()` by the slice, and a graph's input may start anywhere. The write then lands in the wrong place.

So torch never sees a view or makes a clone here. The op is given each view's base, with the view's place relative to
that base, and makes the view when it runs. Where Inductor has cloned a base, a copy of ours takes the clone's place.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental import proxy_tensor

from kernelforge.errors import ArgumentError
from kernelforge.runtime.old_inductor import keep_reads_before_writes

Function = Callable[..., Any]

#: In a list of layouts, this stands in for the rank of a tensor that is its own base, or is None.
_WHOLE = -1


def copy_of(tensor: Tensor) -> Tensor:
    """It has the same strides, and starts its own storage."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def _layout(tensor: Tensor | None, base: Tensor | None, holder: int) -> list[int | torch.SymInt]:
    """Where a tensor lies in the base that the argument at `holder` passes."""
    if tensor is None or base is None or tensor is base:
        return [holder, _WHOLE]
    offset = tensor.storage_offset() - base.storage_offset()
    return [holder, tensor.dim(), offset, *tensor.shape, *tensor.stride(), *base.stride()]


def _view(op: str, base: Tensor, offset: int, shape: list[int], strides: list[int], traced: list[int]) -> Tensor:
    if any(size > 1 and step != wanted for size, step, wanted in zip(base.shape, base.stride(), traced, strict=True)):
        raise ArgumentError(
            f"{op}: it writes to a view of a tensor with strides {list(base.stride())}, but the graph was traced with"
            f" strides {traced}; trace it again with such a tensor"
        )
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _stand_in(op: str, base: Tensor, offset: int, shape: list[int], strides: list[int], traced: list[int]) -> Tensor:
    return base.new_empty(shape)


def _erase_unused(node: torch.fx.Node) -> None:
    """Remove a node that nothing uses, and then those that only it used."""
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _erase_unused(each)


class Writes:
    """The steps of one op that writes. It has `count` arguments, and `places` are those of the written tensors.

    Each step stands for the op's form on bases. That takes the op's arguments with a base in place of each written
    tensor, then each base again as an input that is only read, and then the layouts. Without layouts, all are whole.
    torch leaves those two lists out where they are None.
    """

    def __init__(self, op: str, count: int, places: Sequence[int], opaque_copy: Function) -> None:
        self._op, self._count, self._places, self._opaque_copy = op, count, places, opaque_copy

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Tensor], Sequence[int]]:
        """The op's own arguments, the bases as they were first passed, and the layouts."""
        originals, layouts, *_ = *arguments[self._count :], None, None
        return arguments[: self._count], originals or (), layouts or ()

    def functionalise(self, on_bases: Function, values: Sequence[Any]) -> Any:
        """Call the form on bases. Of two tensors with one base, only the first passes it."""
        if any(values[place] is not None and values[place].is_cpu for place in self._places):
            keep_reads_before_writes()
        passed, layouts = list(values), []
        bases: dict[int, Tensor] = {}
        copies: dict[int, Tensor] = {}
        for place in self._places:
            tensor, base, holder = values[place], None, place
            if tensor is not None:
                base = tensor if get_base(tensor) is None else get_base(tensor)
                # A detached alias is a base of its own, and torch would keep the write to only one of the two.
                rivals = [each for each in bases.values() if each is not base and _shares_storage(each.elem, base.elem)]  # type: ignore[attr-defined]
                if rivals or base.dtype != tensor.dtype:
                    tensor = base = copies[place] = self._opaque_copy(tensor)
                holder = next((at for at, each in bases.items() if each is base), place)
                bases[holder] = base
            passed[place] = bases.get(place)
            layouts.append(_layout(tensor, base, holder))
        is_plain = all(len(layout) == 2 and layout[0] == at for at, layout in zip(self._places, layouts, strict=True))
        result = on_bases(*passed, list(bases.values()), None if is_plain else [n for each in layouts for n in each])
        for place, copy in copies.items():
            values[place].copy_(copy)
        return result

    def _cloned(self, values: Sequence[Any], originals: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each base that torch has cloned, with the tensor that it was cloned from."""
        bases = [values[place] for place in self._places if values[place] is not None]
        return [pair for pair in zip(bases, originals, strict=False) if not _shares_storage(*pair)]

    def replace_clones(self, mode: proxy_tensor.ProxyTorchDispatchMode, on_bases: Function, *arguments: Any) -> Any:
        """Trace the call as Inductor turns it back. Its clones are removed, since they may read out of bounds."""
        values, originals, layouts = self._split(arguments)
        replaced = []
        for clone, original in self._cloned(values, originals):
            with mode:
                copy = self._opaque_copy(original)
            replaced.append(proxy_tensor.get_proxy_slot(clone, mode.tracer).proxy.node)
            proxy_tensor.set_proxy_slot(clone, mode.tracer, proxy_tensor.get_proxy_slot(copy, mode.tracer))
        result = mode.__torch_dispatch__(on_bases, (), (*values, None, layouts) if layouts else values)  # type: ignore[arg-type]
        for node in replaced:
            _erase_unused(node)
        return result

    def run(self, real: Function, *arguments: Any) -> Any:
        """Make the views, and call the op."""
        values: Sequence[Any] = arguments
        if len(arguments) > self._count:
            values, originals, layouts = self._split(arguments)
            if originals:
                # No compiler has replaced the clones, so their values are not taken on trust.
                for clone, original in self._cloned(values, originals):
                    clone.copy_(original)
            if layouts:
                values = self._with_views(values, layouts, _view)
        try:
            return real(*values)
        except ArgumentError:
            # Inductor may have dropped the clone that kept an input apart from a written tensor.
            if not (shared := self._inputs_in_written_storage(values)):
                raise
        return real(*(value.clone() if place in shared else value for place, value in enumerate(values)))

    def run_fake(self, fake: Function, *arguments: Any) -> Any:
        """The outputs follow from the shapes of the views, wherever those lie."""
        values, _, layouts = self._split(arguments)
        return fake(*(self._with_views(values, layouts, _stand_in) if layouts else values))

    def _with_views(self, values: Sequence[Any], layouts: Sequence[int], view: Function) -> list[Any]:
        numbers, found = iter(layouts), list(values)

        def take(count: int) -> list[int]:
            return list(itertools.islice(numbers, count))

        for place in self._places:
            holder, rank = take(2)
            found[place] = base = values[holder]
            if rank != _WHOLE:
                found[place] = view(self._op, base, next(numbers), take(rank), take(rank), take(base.dim()))
        return found

    def _inputs_in_written_storage(self, values: Sequence[Any]) -> list[int]:
        tensors = {place: value for place, value in enumerate(values) if isinstance(value, Tensor)}
        written = [tensors.pop(place) for place in self._places if place in tensors]
        return [place for place, tensor in tensors.items() if any(_shares_storage(tensor, each) for each in written)]

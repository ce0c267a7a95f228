"""How a written tensor passes through torch's functionalisation and Inductor, and still gets eager's values.

torch turns a custom op that writes into a pure one, and Inductor later turns it back, with a clone of each tensor whose
old values it still needs. Both find a tensor by its offset in its storage. By then that offset may be stale: Inductor
replaces `slice.clone()` by the slice, and a graph's input may start anywhere. The write then lands in the wrong place.

So torch never sees a view or makes a clone here. The op is given each view's base, with the view's place relative to
that base, and makes the view when it runs. Where Inductor has cloned a base, a copy of ours takes the clone's place.
Wherever a pool is copied, a warning says so.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental import proxy_tensor

from kernelforge.errors import ArgumentError
from kernelforge.runtime.copies import copy_bits, opaque_copy, warn_of_copy
from kernelforge.runtime.inductor_repairs import keep_reads_before_writes, restore_writes_of_any_dtype
from kernelforge.runtime.overlap import may_overlap
from kernelforge.runtime.schemas import Schema

Function = Callable[..., Any]
#: The place of the argument that passes a base, and the arguments of `_view` unless the tensor is that base.
_Layout = tuple[int, tuple[Any, ...]]

#: In a list of layouts, this stands in for the rank of a tensor that is its own base, or is None.
_WHOLE = -1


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


class _Call(NamedTuple):
    """The arguments of an op's form on bases."""

    #: Those of the op, with a base in place of each written tensor. Of two with one base, only one passes it.
    values: Sequence[Any]
    label: str
    #: Each base again, as an input that is only read.
    originals: Sequence[Tensor]
    #: Where each written tensor lies, and then any input that is in one of their bases. With none, all are whole.
    layouts: Sequence[int]


class Writes:
    """The steps of one op that writes. Each stands for the op's form on bases."""

    def __init__(self, schema: Schema) -> None:
        signature = schema.signature
        self._schema, self._op = schema, signature.op
        #: What a warning calls each pool, by its place.
        self._pools = {schema.parameters.index(name): f"{signature.op}: {name}" for name in signature.pools}
        # Where one of two written tensors must be copied it is the later, so pools come first.
        self._places = sorted(schema.written, key=lambda place: place not in self._pools)
        #: A `jit` entry's tensors may overlap, so its library does not say when they do.
        self._may_alias = signature.function is not None
        dtypes = {tensor.dtype for form in signature.forms for tensor in form.tensors}
        self._has_narrow_floats = any(dtype.startswith(("float8", "float4")) for dtype in dtypes)

    def _parse(self, arguments: Sequence[Any]) -> _Call:
        # torch leaves the last two out where they are None.
        label, originals, layouts, *_ = *arguments[self._schema.count :], None, None
        return _Call(self._schema.unpack(arguments), label, originals or (), layouts or ())

    def _pool_in(self, tensor: Tensor, values: Sequence[Any]) -> str | None:
        """The pool among a call's values, if any, that lies in a tensor's storage."""
        for place, pool in self._pools.items():
            if values[place] is not None and _shares_storage(values[place], tensor):
                return pool
        return None

    def functionalise(self, on_bases: Function, arguments: Sequence[Any]) -> Any:
        """Call the form on bases, given the op's own arguments."""
        values, label = self._schema.unpack(arguments), arguments[-1]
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
                rivals = [
                    at
                    for at, each in bases.items()
                    if each is not base and _shares_storage(each.elem, base.elem)  # type: ignore[attr-defined]
                ]
                if rivals and self._may_alias:
                    raise self._alias_error(place, rivals[0])
                if rivals or base.dtype != tensor.dtype:
                    # To put a copy back beside a pool, torch may copy all of their buffer.
                    pool = next((self._pools[at] for at in (place, *rivals) if at in self._pools), None)
                    tensor = base = copies[place] = opaque_copy(tensor, pool)
                holder = next((at for at, each in bases.items() if each is base), place)
                bases[holder] = base
            passed[place] = bases.get(place)
            layouts.append(_layout(tensor, base, holder))
        is_plain = all(len(layout) == 2 and layout[0] == at for at, layout in zip(self._places, layouts, strict=True))
        aliases = self._aliases(values, bases) if self._may_alias else []
        numbers = None if is_plain and not aliases else [number for layout in (*layouts, *aliases) for number in layout]
        result = on_bases(*self._schema.pack(passed), label, list(bases.values()), numbers)
        for place, copy in copies.items():
            values[place].copy_(copy)
        return result

    def _aliases(self, values: Sequence[Any], bases: dict[int, Tensor]) -> list[list[int | torch.SymInt]]:
        """The place and the layout of each input that lies in a written tensor's base. It must see those writes."""
        found = []
        inputs = [at for at, each in enumerate(values) if at not in self._places and isinstance(each, Tensor)]
        for place, holder in itertools.product(inputs, bases):
            tensor, written, base = values[place], values[holder], bases[holder]
            if not _shares_storage(getattr(tensor, "elem", tensor), getattr(written, "elem", written)):
                continue
            if (tensor is not base and get_base(tensor) is not base) or tensor.dtype != written.dtype:
                raise self._alias_error(place, holder)
            found.append([place, *_layout(tensor, base, holder)])
        return found

    def _alias_error(self, *places: int) -> ArgumentError:
        names = " and ".join(self._schema.parameters[place] for place in places)
        return ArgumentError(
            f"{self._op}: {names} share memory, but are not views of one tensor in one dtype, so a graph cannot"
            " follow the write; detach or reinterpret them outside the compiled function"
        )

    def _cloned(self, call: _Call) -> list[tuple[Tensor, Tensor, str | None]]:
        """Each base that torch has cloned, the tensor that it was cloned from, and any pool that lies in it."""
        bases = [call.values[place] for place in self._places if call.values[place] is not None]
        return [
            (base, original, self._pool_in(base, call.values) or self._pool_in(original, call.values))
            for base, original in zip(bases, call.originals, strict=False)
            if not _shares_storage(base, original)
        ]

    def replace_clones(
        self, mode: proxy_tensor.ProxyTorchDispatchMode, on_bases: Function, arguments: Sequence[Any]
    ) -> Any:
        """Trace the call as Inductor turns it back. Its clones are removed, since they may read out of bounds."""
        call, replaced = self._parse(arguments), []
        for clone, original, pool in self._cloned(call):
            with mode:
                copy = opaque_copy(original, pool)
            replaced.append(proxy_tensor.get_proxy_slot(clone, mode.tracer).proxy.node)
            proxy_tensor.set_proxy_slot(clone, mode.tracer, proxy_tensor.get_proxy_slot(copy, mode.tracer))
        kept = arguments[: self._schema.count + 1]
        result = mode.__torch_dispatch__(on_bases, (), (*kept, None, call.layouts) if call.layouts else kept)  # type: ignore[arg-type]
        for node in replaced:
            _erase_unused(node)
        return result

    def run(self, real: Function, *arguments: Any) -> Any:
        """Make the views, and call the op."""
        if len(arguments) == self._schema.count + 1 and not (self._schema.is_packed or self._may_alias):
            # The usual call has no views and no clones. A refused one has launched nothing, and is dealt with below.
            try:
                return real(*arguments)
            except ArgumentError:
                pass
        call = self._parse(arguments)
        if call.originals:
            # No compiler has replaced the clones, so their values are not taken on trust.
            for clone, original, pool in self._cloned(call):
                if pool:
                    warn_of_copy(pool)
                copy_bits(clone, original)
        values = self._with_views(call, _view) if call.layouts else call.values
        if self._may_alias:
            return real(*self._kept_apart(call, values), call.label)
        try:
            return real(*values, call.label)
        except ArgumentError as error:
            # Inductor may have dropped the clone that kept an input apart from a written tensor.
            shared = self._inputs_in_written_storage(values)
            shared = [place for place in shared if place not in self._pools or self._overlaps(place, error)]
            if not shared:
                raise
        apart = list(values)
        for place in shared:
            if place in self._pools:
                warn_of_copy(self._pools[place])
            apart[place] = copy_bits(torch.empty_like(values[place]), values[place])
        return real(*apart, call.label)

    def _kept_apart(self, call: _Call, values: Sequence[Any]) -> list[Any]:
        """An input that did not lie in a written tensor in the trace does so only since Inductor dropped its clone."""
        apart, (_, aliases) = list(values), self._layouts(call)
        written = [values[place] for place in self._places if values[place] is not None]
        for place in self._inputs_in_written_storage(values):
            if place not in aliases and any(may_overlap(values[place], each) for each in written):
                apart[place] = copy_bits(torch.empty_like(values[place]), values[place])
        return apart

    def _overlaps(self, place: int, error: ArgumentError) -> bool:
        return f" overlaps {self._schema.parameters[place]} in memory" in str(error)

    def run_fake(self, fake: Function, *arguments: Any) -> Any:
        """The outputs follow from the shapes of the views, wherever those lie."""
        if self._has_narrow_floats:
            restore_writes_of_any_dtype()
        call = self._parse(arguments)
        return fake(*(self._with_views(call, _stand_in) if call.layouts else call.values), call.label)

    def _layouts(self, call: _Call) -> tuple[dict[int, _Layout], dict[int, _Layout]]:
        """By place: those of the written tensors, and those of the inputs in their bases."""
        numbers = iter(call.layouts)

        def take(count: int) -> list[int]:
            return list(itertools.islice(numbers, count))

        def layout() -> _Layout:
            holder, rank = take(2)
            return holder, () if rank == _WHOLE else (
                next(numbers),
                take(rank),
                take(rank),
                take(call.values[holder].dim()),
            )

        return {place: layout() for place in self._places if call.layouts}, {place: layout() for place in numbers}

    def _with_views(self, call: _Call, view: Function) -> list[Any]:
        found, (written, aliases) = list(call.values), self._layouts(call)
        for place, (holder, where) in (written | aliases).items():
            found[place] = view(self._op, call.values[holder], *where) if where else call.values[holder]
        return found

    def _inputs_in_written_storage(self, values: Sequence[Any]) -> list[int]:
        tensors = {place: value for place, value in enumerate(values) if isinstance(value, Tensor)}
        written = [tensors.pop(place) for place in self._places if place in tensors]
        return [place for place, tensor in tensors.items() if any(_shares_storage(tensor, each) for each in written)]

"""Watching what a module's forward does.

The forward runs once on empty CPU tensors, with each of vLLM's layers replaced by a recorder. Between them it may only
make views and copies, take a sigmoid, and multiply two tensors. Whoever reads the trace must account for every call.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kernelforge.integrations.vllm import hooks
from kernelforge.integrations.vllm.plan import LeftToVllm

ROWS = 3
#: The kinds of call that are not layers.
SIGMOID, PRODUCT = "aten.sigmoid.default", "aten.mul.Tensor"

_PRODUCTS = (QKVParallelLinear, MergedColumnParallelLinear, RowParallelLinear, ReplicatedLinear)
_LAYERS = (*_PRODUCTS, VocabParallelEmbedding, RMSNorm, GemmaRMSNorm, SiluAndMul, Attention)
_ROTATING = ("forward", "forward_native", "forward_cuda", "forward_static")
#: In inference mode, a reshape that must copy does not show as a clone.
_COPIES = (torch.ops.aten.clone.default, torch.ops.aten.reshape.default)
_HARMLESS = (torch.ops.aten.empty.memory_format, torch.ops.aten._unsafe_view.default)

#: A layer's class, or its path in hooks.py, or one of the two above.
Kind = type | str


class _Call(NamedTuple):
    kind: Kind | None
    layer: Any
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]


def _kind(module: torch.nn.Module) -> Kind | None:
    """Which of vLLM's layers a module is. A subclass may compute anything, but most of RoPE's only fill its table."""
    own = type(module)
    if issubclass(own, RotaryEmbedding) and all(getattr(own, f) is getattr(RotaryEmbedding, f) for f in _ROTATING):
        return RotaryEmbedding  # type: ignore[no-any-return]
    if (path := hooks.class_path(module)) in (hooks.EXPERTS, hooks.DELTA_NET):
        return path
    return own if own in _LAYERS else None


def _name(kind: Kind | None) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind).rpartition(":")[2]


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if _kind(module):
        yield module
        return
    if not (children := list(module.children())) or isinstance(module, (*_LAYERS, RotaryEmbedding)):
        raise LeftToVllm(f"the model has a {type(module).__name__}")
    for child in children:
        yield from _layers(child)


def _output_shapes(layer: Any, inputs: Sequence[torch.Tensor]) -> list[Sequence[int]]:
    kind = _kind(layer)
    if kind in _PRODUCTS:
        return [(ROWS, layer.output_size if kind is ReplicatedLinear else layer.output_size_per_partition)]
    if kind is VocabParallelEmbedding:
        return [(ROWS, layer.embedding_dim)]
    if kind is SiluAndMul:
        return [(ROWS, inputs[0].shape[-1] // 2)]
    if kind is Attention:
        return [(ROWS, layer.num_heads * layer.head_size)]
    if kind == hooks.EXPERTS:
        return [inputs[0].shape]
    return [tensor.shape for tensor in inputs if tensor.is_floating_point()]


class _Watching(TorchDispatchMode):
    def __init__(self, calls: deque[_Call], copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls, self._copies = calls, copies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_call = str(func) in (SIGMOID, PRODUCT) and all(isinstance(each, torch.Tensor) for each in args)
        is_copy = func in _COPIES
        if not (is_call or is_copy or func.is_view or func in _HARMLESS):
            raise LeftToVllm(f"the model computes {func} between its layers")
        result = func(*args, **(kwargs or {}))
        if is_call:
            self._calls.append(_Call(str(func), None, args, [result]))
        if is_copy and result.data_ptr() != args[0].data_ptr():
            self._copies.append((result, args[0]))
        return result


class Trace:
    """The calls that `module.forward(*arguments)` makes, to be read in order. Raises LeftToVllm."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype, *arguments: torch.Tensor | None) -> None:
        self._dtype, self._calls = dtype, deque[_Call]()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for each in module.modules():
            if each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each):
                raise LeftToVllm(f"other code has hooked its {type(each).__name__}")
        layers = set(_layers(module))
        # This class can have one Triton kernel do the work of its norms and its RoPE. Told not to, it calls them.
        fusing: list[Any] = [
            each
            for each in module.modules()
            if hooks.class_path(each) == hooks.GATED_ATTENTION and getattr(each, "use_fused_qk_norm_rope_gate", False)
        ]
        for layer in layers:
            layer.forward = functools.partial(self._record, layer)
        for each in fusing:
            each.use_fused_qk_norm_rope_gate = False
        try:
            with _Watching(self._calls, self._copies):
                self._result = module.forward(*arguments)
        except LeftToVllm:
            raise
        except Exception as error:
            raise LeftToVllm(f"the model's forward is not a known decoder's: {error!r}") from error
        finally:
            for layer in layers:
                del layer.forward
            for each in fusing:
                each.use_fused_qk_norm_rope_gate = True

    def _record(
        self,
        layer: Any,
        *given: torch.Tensor | None,
        hidden_states: torch.Tensor | None = None,
        router_logits: torch.Tensor | None = None,
    ) -> Any:
        inputs = [tensor for tensor in (*given, hidden_states, router_logits) if tensor is not None]
        outputs = [torch.empty(shape, dtype=self._dtype, device="cpu") for shape in _output_shapes(layer, inputs)]
        self._calls.append(_Call(_kind(layer), layer, inputs, outputs))
        if _kind(layer) in _PRODUCTS and layer.return_bias:
            return outputs[0], None
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _addresses(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where each element lies, or for a copy, where its original does."""
        storage, size = tensor.untyped_storage(), tensor.element_size()
        addresses = storage.data_ptr() + size * torch.arange(storage.nbytes() // size, device="cpu")
        for copy, original in self._copies:
            if copy.untyped_storage().data_ptr() == storage.data_ptr():
                addresses.as_strided(copy.shape, copy.stride()).copy_(self._addresses(original).reshape(copy.shape))
        return addresses.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _is_same(self, given: object, expected: torch.Tensor) -> bool:
        """Whether two tensors are the same elements in the same order, however each row is split into heads."""
        if not isinstance(given, torch.Tensor) or given.dtype != expected.dtype or given.shape[:1] != (ROWS,):
            return False
        return torch.equal(self._addresses(given).reshape(ROWS, -1), self._addresses(expected).reshape(ROWS, -1))

    def __bool__(self) -> bool:
        """Whether any call is still to be read."""
        return bool(self._calls)

    def is_next(self, *kinds: Kind) -> bool:
        return bool(self._calls) and self._calls[0].kind in kinds

    def next_layer(self, kind: Kind) -> Any:
        """Of that kind, among all the calls that are still to be read."""
        return next((call.layer for call in self._calls if call.kind == kind), None)

    def expect(self, kind: Kind, *inputs: torch.Tensor) -> tuple[Any, ...]:
        """The next call's layer, and then its outputs."""
        if not self.is_next(kind):
            found = _name(self._calls[0].kind) if self._calls else "nothing"
            raise LeftToVllm(f"the model calls {found} where a known decoder calls {_name(kind)}")
        call = self._calls.popleft()
        if len(call.inputs) != len(inputs) or not all(map(self._is_same, call.inputs, inputs)):
            raise LeftToVllm(f"the model gives {_name(kind)} other inputs than a known decoder does")
        # With other shapes, the same elements could be broadcast against each other in another way.
        if kind == PRODUCT and any(each.dim() != 2 for each in call.inputs):
            raise LeftToVllm("the model multiplies tensors that are not rows")
        return call.layer, *call.outputs

    def expect_end(self, result: torch.Tensor) -> None:
        if self._calls or not self._is_same(self._result, result) or self._result.shape != result.shape:
            raise LeftToVllm("the model returns something other than a known decoder does")

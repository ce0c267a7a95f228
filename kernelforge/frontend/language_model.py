"""A language model, as the `needs.py` of a family of ops sees it when asked what a spec needs."""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelforge.frontend.loader import builtin_families, known_ops
from kernelforge.keys import Span, Variant


class Rotary(NamedTuple):
    q_heads: int
    kv_heads: int
    head_size: int
    rotary_dim: int
    is_neox: bool


class FeedForward(NamedTuple):
    """A gated MLP, or a layer's experts."""

    #: The width between its projections.
    width: int
    #: As `transformers` names it, or None where the layer does more than multiply by the gate's activation.
    activation: str | None
    experts: int = 0
    #: A token is a row for each expert that it is sent to.
    rows_per_token: int = 1
    #: Whether an expert's weights are [inputs, outputs]. Those of an `nn.Linear` are [outputs, inputs].
    inputs_first: bool = False


class Model(NamedTuple):
    """The share of one GPU."""

    dtype: str
    #: The most tokens in one forward pass.
    tokens: int
    hidden: int
    rotaries: tuple[Rotary, ...]
    feed_forwards: tuple[FeedForward, ...]
    #: The key or the file that shows its weights to be quantised, if one does.
    quantised_by: str | None


#: A variant to build, or a part of the model that the family cannot serve, and why.
Need = Variant | str


def up_to(op: str, dtype: str, options: Mapping[str, str] | None = None, /, **sizes: int) -> Variant:
    """A variant at these sizes, but for its first ranged dimension, which runs from 1."""
    signature = known_ops()[op].signature
    lowest = {name: 1 if name == signature.first_ranged else size for name, size in sizes.items()}
    dims = tuple((dim.name, Span(lowest[dim.name], sizes[dim.name])) for dim in signature.dims)
    return Variant(op, dtype, known_ops()[op].key_options(options or {}), dims)


def needs_of(model: Model) -> Iterator[Need]:
    for package in builtin_families():
        if importlib.util.find_spec(f"{package}.needs"):
            yield from importlib.import_module(f"{package}.needs").needs(model)

"""A language model, as the `model.py` of a family of ops sees it when asked what a spec needs."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelforge.keys import Span, Variant
from kernelforge.ops import known_ops


class Rotary(NamedTuple):
    q_heads: int
    kv_heads: int
    head_size: int
    rotary_dim: int


class FeedForward(NamedTuple):
    """A gated MLP, or a layer's experts."""

    #: The width between its projections.
    width: int
    #: The most rows that it sees: a token counts once for each expert that it is sent to.
    rows: int
    experts: int = 0


class Model(NamedTuple):
    """The share of one GPU."""

    dtype: str
    #: The most tokens in one forward pass.
    tokens: int
    hidden: int
    rotary: Rotary | None
    #: As `transformers` names it.
    activation: str
    feed_forwards: tuple[FeedForward, ...]
    is_quantised: bool


#: A variant to build, or a part of the model that the family cannot serve, and why.
Need = Variant | str


def up_to(op: str, dtype: str, /, **sizes: int) -> Variant:
    """A variant at these sizes, but for its first ranged dimension, which runs from 1."""
    signature = known_ops()[op].signature
    lowest = sizes | dict.fromkeys(filter(None, [signature.first_ranged]), 1)
    return Variant(op, dtype, (), tuple((dim.name, Span(lowest[dim.name], sizes[dim.name])) for dim in signature.dims))


def needs_of(model: Model) -> Iterator[Need]:
    for path in sorted(Path(__file__).parent.glob("*/model.py")):
        yield from importlib.import_module(f"{__package__}.{path.parent.name}.model").needs(model)

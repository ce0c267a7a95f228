"""What an op's `reference.py` states: its maths in torch, realistic inputs, and the peers to time it against."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelforge.keys import Key


class Peer(NamedTuple):
    """Another CUDA implementation of an op."""

    name: str
    #: The module that it needs. Without it, the peer is reported as not installed.
    module: str
    #: Returns a function of the op's inputs, for use at a single shape.
    make: Callable[[], Callable[..., Any]]


class Reference(NamedTuple):
    #: Takes the op's arguments and works in float32, or in float64 when given that.
    compute: Callable[..., Any]
    #: The op's inputs at a key, on the generator's device.
    inputs: Callable[[Key, torch.Generator], tuple[torch.Tensor, ...]]
    peers: tuple[Peer, ...] = ()


def normal(shape: tuple[int, ...], dtype: str, generator: torch.Generator, std: float = 1.0) -> torch.Tensor:
    empty = torch.empty(shape, dtype=getattr(torch, dtype), device=generator.device)
    return empty.normal_(std=std, generator=generator)


def compiled_peer(function: Callable[..., Any]) -> Peer:
    """torch.compile of a function, specialised to the shape that it first sees."""

    def make() -> Callable[..., Any]:
        # Dynamo keeps only a few specialisations of one function, and then stops compiling it.
        torch.compiler.reset()
        return torch.compile(function, dynamic=False, fullgraph=True)

    return Peer("torch.compile", "triton", make)

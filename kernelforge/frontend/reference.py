"""What an op's `reference.py` states: its maths in torch, realistic inputs, checks, and peers to time it against."""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from kernelforge.errors import BuildError, describe_error
from kernelforge.frontend.checks import Check
from kernelforge.frontend.number_formats import PACKED_FP4, pack_fp4
from kernelforge.keys import Key

Inputs = tuple[torch.Tensor, ...]
#: What float32 arithmetic may lose where terms cancel, as a share of the output's root mean square.
ARITHMETIC_SLACK = 3e-5
#: The values of some of an op's scalars, by name.
Scalars = Mapping[str, float | int | bool | None]


def standard_slack(key: Key) -> float:
    return ARITHMETIC_SLACK


class Peer(NamedTuple):
    """Another CUDA implementation of an op."""

    name: str
    #: The module that it needs. Without it, the peer is reported as not installed.
    module: str
    #: Returns a function of the op's arguments, for use at a single shape.
    make: Callable[[], Callable[..., Any]]
    #: Whether it can be timed on these inputs.
    takes: Callable[[Key, Inputs], bool] = lambda key, inputs: True


class Workload(NamedTuple):
    """What to time at a key."""

    #: The least memory traffic of a call.
    bytes_moved: int
    #: Inputs without end. No two sets have a call touch the same memory.
    sets: Iterator[Inputs]


class Reference(NamedTuple):
    #: Takes the op's arguments, writes to those that the op does, and works in float32, or in float64 when given that.
    compute: Callable[..., Any]
    #: The op's inputs at a key, on the generator's device.
    inputs: Callable[[Key, torch.Generator], Inputs]
    peers: tuple[Peer, ...] = ()
    #: For an op whose time depends on its inputs' values. The tuner uses the first.
    workloads: Mapping[str, Callable[[Key, torch.Generator], Workload]] = MappingProxyType({})
    slack: Callable[[Key], float] = standard_slack
    #: Whether `compute` reads a tensor on the host, so that a CUDA graph cannot hold it.
    synchronises: bool = False
    #: For some outputs or written inputs, a check in place of the standard one.
    checks: Mapping[str, Check] = MappingProxyType({})
    #: The results that may differ between runs, as sums by atomics do. True means all of them.
    varies: bool | Collection[str] = False
    #: The values of the op's scalars to check at. The first are timed. A scalar that is left out has its default.
    scalars: Callable[[Key], Sequence[Scalars]] | None = None

    @property
    def takes_out(self) -> bool:
        return _takes_out(self.compute)


@functools.cache
def _takes_out(compute: Callable[..., Any]) -> bool:
    try:
        return "out" in inspect.signature(compute).parameters
    except ValueError:
        # torch's own functions do not say, and all take it.
        return True


def load_reference(package: str, op: str) -> Reference:
    try:
        references = getattr(importlib.import_module(f"{package}.reference"), "REFERENCES", None)
    except Exception as error:
        raise BuildError(f"the reference of {op}: {describe_error(error, package)}") from None
    if not (isinstance(references, Mapping) and isinstance(reference := references.get(op), Reference)):
        raise BuildError(f'reference.py must set REFERENCES = {{"{op}": Reference(compute, inputs)}}')
    return reference


def normal(shape: tuple[int, ...], dtype: str, generator: torch.Generator, std: float = 1.0) -> torch.Tensor:
    """A tensor of any float dtype. For packed FP4 the shape counts bytes, and e8m0, with no sign, gets magnitudes."""
    wanted: torch.dtype = getattr(torch, dtype)
    if not wanted.is_floating_point:
        raise ValueError(f"normal makes floats, not {dtype}; use torch.randint with the generator")
    if wanted == PACKED_FP4:
        return pack_fp4(normal((*shape, 2), "float32", generator, std)).view(shape)
    if wanted.itemsize == 1:
        values, largest = normal(shape, "float32", generator, std), torch.finfo(wanted).max
        if wanted == torch.float8_e8m0fnu:
            values = values.abs()
        return values.clamp(-largest, largest).to(wanted)
    return torch.empty(shape, dtype=wanted, device=generator.device).normal_(std=std, generator=generator)


def compiled_peer(function: Callable[..., Any], name: str = "torch.compile") -> Peer:
    """torch.compile of a function, specialised to the shape that it first sees."""
    return Peer(name, "triton", lambda: torch.compile(function, dynamic=False, fullgraph=True))

"""What an op's `op.py` states. Nothing here, and no `op.py`, imports torch or TileLang."""

import importlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.keys import Config, Key, Options
from kernelforge.signature import ITEM_BYTES, Dim, Form, Keyword, Signature, Tensor
from kernelforge.targets import Target

if TYPE_CHECKING:
    from kernelforge.ops.reference import Reference

FLOAT_DTYPES = ("float16", "bfloat16", "float32")


class Kernel(NamedTuple):
    """One kernel to compile: what a `kernel.py` is asked for."""

    family: Key
    config: Config
    target: Target

    def __str__(self) -> str:
        return f"{self.family.op} {self.family} {self.config} for {self.target.name}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    name: str
    summary: str
    #: The package that holds the op's `kernel.py` and `reference.py`.
    package: str
    dims: tuple[Dim, ...]
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    #: Each option's values, default first.
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The options that a call names. It selects the others through its tensors' dtypes and shapes.
    keywords: tuple[str, ...] = ()
    inputs: tuple[str, ...]
    scalars: tuple[str, ...] = ()
    outputs: tuple[str, ...]
    takes_out: bool = False
    out_may_be: tuple[str, ...] = ()
    #: Every input and output by name, given the dtype and all options.
    tensors: Callable[[str, Mapping[str, str]], Mapping[str, Tensor]]
    strategies: tuple[str, ...]
    #: The configs that the tuner tries for a family.
    configs: Callable[[Key, Target], Sequence[Config]]
    #: The one of those that serves a key until it is tuned.
    default: Callable[[Key, Target], Config]
    #: Configs for the views that a tuned kernel cannot take, in the order in which a call tries them.
    view_configs: Callable[[Key, Target], Sequence[Config]]
    flops: Callable[[Key], int]

    @cached_property
    def signature(self) -> Signature:
        forms = []
        for dtype, *values in itertools.product(self.dtypes, *self.options.values()):
            chosen = dict(zip(self.options, values, strict=True))
            tensors = self.tensors(dtype, chosen)
            ordered = tuple(tensors[name] for name in self.inputs + self.outputs)
            forms.append(Form(dtype, self.key_options(chosen), ordered))
        signature = Signature(
            op=self.name,
            summary=self.summary,
            dims=self.dims,
            inputs=self.inputs,
            scalars=self.scalars,
            keywords=tuple(Keyword(name, self.options[name]) for name in self.keywords),
            outputs=self.outputs,
            takes_out=self.takes_out,
            out_may_be=self.out_may_be,
            forms=tuple(forms),
        )
        signature.check_names()
        return signature

    def key_options(self, chosen: Mapping[str, str]) -> Options:
        """Options as keys hold them. Defaults are left out, so that old keys stay valid when an op gains an option."""
        return tuple(sorted((name, value) for name, value in chosen.items() if value != self.options[name][0]))

    def bytes_moved(self, key: Key) -> int:
        """The traffic of a call that reads each input once and writes each output once."""
        tensors = self.signature.form(key.dtype, key.options).tensors
        return sum(ITEM_BYTES[tensor.dtype] * math.prod(map(key.size, tensor.dims)) for tensor in tensors)

    def reference(self) -> "Reference":
        """The op in plain torch. This imports torch."""
        reference: Reference = importlib.import_module(f"{self.package}.reference").REFERENCES[self.name]
        return reference

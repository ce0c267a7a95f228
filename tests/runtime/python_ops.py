"""Ops that a Python function serves in place of a library, so that a test of tracing has nothing to build."""

import contextlib

import torch

from kernelforge.plugin import Config, Dim, Op, Tensor
from kernelforge.runtime.loads import Load
from kernelforge.runtime.tracing import make_traced
from kernelforge.store.release import NO_RELEASE


def declare(name, inputs, outputs=(), **fields):
    """`inputs` and `outputs` give each tensor's dtype, or a whole `Tensor`. A dtype's shape is [rows, cols]."""
    given = {**inputs, **dict(outputs)}
    tensors = {
        name: each if isinstance(each, Tensor) else Tensor(each, ("rows", "cols")) for name, each in given.items()
    }
    return Op(
        name=name,
        summary="An op for tests.",
        dtypes=(next(iter(tensors.values())).dtype,),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        tensors=lambda dtype, options: tensors,
        strategies=("python",),
        configs=lambda family, target: [Config.of("python")],
        flops=lambda key: 0,
        **{"dims": (Dim("rows", ranged=True), Dim("cols", ranged=True)), **fields},
    )


def traced(op, function):
    """What a tracer follows for the op. It takes all the op's arguments, in order."""
    signature = op.signature
    load = Load(NO_RELEASE, "raise", True, lambda name: signature, lambda name: function, lambda *_, **__: True)
    return make_traced(signature, function, load)


@contextlib.contextmanager
def compiling_afresh(**settings):
    """The keys of torch's caches hold the names of the ops, and not their code."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False, **settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield

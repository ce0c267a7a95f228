"""Ops at the edges of a signature: every dtype, every kind of scalar, sizes that are expressions, and many of each."""

from kernelforge.plugin import Config, Dim, Op, Scalar, Tensor
from kernelforge.signature.dtypes import DTYPES, SCALAR_DTYPES

API_VERSION = 2
MANY = 32
WHOLE_NUMBERS = [dtype for dtype in SCALAR_DTYPES if not dtype.startswith("float")]
SIZES = {"a": "ceildiv(n, 4)", "b": "n * m + 1", "c": "max(n - m, 1)", "y": "min(2 * n, 9) + (m - 7) % 3"}


def declare(name, tensors, outputs, dims=None, **fields):
    return Op(
        name=name,
        summary="An op for tests.",
        dims=dims or (Dim("n", ranged=True),),
        inputs=tuple(name for name in tensors("int64") if name not in outputs),
        outputs=outputs,
        tensors=lambda dtype, options: tensors(dtype),
        strategies=("plain",),
        configs=lambda family, target: [Config.of("plain")],
        flops=lambda key: 0,
        **{"dtypes": ("int64",), **fields},
    )


def vectors(**sizes):
    return lambda dtype: {name: Tensor(dtype, (size,)) for name, size in sizes.items()}


OPS = [
    declare("reverse", vectors(x="n", y="n"), ("y",), dtypes=tuple(DTYPES)),
    declare(
        "echo",
        vectors(x="n", y=str(len(WHOLE_NUMBERS))),
        ("y",),
        scalars={f"as_{dtype}": Scalar(dtype, False if dtype == "bool" else 7) for dtype in WHOLE_NUMBERS},
    ),
    declare(
        "sized",
        lambda dtype: {"x": Tensor(dtype, ("n", "m")), **vectors(**SIZES)(dtype)},
        ("y",),
        dims=(Dim("n", ranged=True), Dim("m", ranged=True)),
    ),
    declare(
        "many",
        vectors(**{f"x{at}": f"d{at}" for at in range(MANY)}, y=str(MANY)),
        ("y",),
        dims=tuple(Dim(f"d{at}", ranged=at < 2) for at in range(MANY)),
        scalars={f"s{at}": Scalar("int32") for at in range(MANY)},
    ),
]

import linecache

import tilelang.language as T

from kernelforge.plugin.dsl import size
from kernelforge.signature.dtypes import DTYPES

from .op import MANY, WHOLE_NUMBERS


def build(kernel):
    threads = {"threads": 1} if kernel.target.is_cuda else {}
    return {"reverse": _reverse, "echo": _echo, "sized": _sized, "many": _many}[kernel.family.op](kernel, threads)


def _reverse(kernel, threads):
    n, known = size("n"), DTYPES[kernel.family.dtype]
    dtype = known.aliases[0] if known.lanes > 1 else known.name
    if known.kind == "float" and known.item_bytes == 1 and (dtype.endswith("fnuz") or not kernel.target.is_cuda):
        dtype = "uint8"

    @T.prim_func
    def reverse(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(1, **threads):
            for at in T.serial(n):
                y[at] = x[n - 1 - at]

    return reverse


def _sized(kernel, threads):
    n, m = size("n"), size("m")
    x_, a_, b_, c_, y_ = (T.Tensor(shape, "int64") for shape in [(n, m), *([size(name)] for name in "abcd")])

    @T.prim_func
    def sized(x: x_, a: a_, b: b_, c: c_, y: y_):
        with T.Kernel(1, **threads):
            for at in T.serial(y.shape[0]):
                y[at] = x[n - 1, m - 1] + at

    return sized


def _from_text(parameters, statements, threads):
    """TileLang reads a function's source, so this gives it one."""
    lines = ["@T.prim_func", f"def function({', '.join(parameters)}):", f"    with T.Kernel(1, **{threads}):"]
    text = "\n".join([*lines, *(f"        {each}" for each in statements), ""])
    name, scope = f"<{hash(text)}>", {"T": T, "size": size, "__name__": __name__}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope)
    return scope["function"]


def _echo(kernel, threads):
    tensors = ["x: T.Tensor((size('n'),), 'int64')", f"y: T.Tensor(({len(WHOLE_NUMBERS)},), 'int64')"]
    statements = [f"y[{at}] = T.cast(as_{dtype}, 'int64')" for at, dtype in enumerate(WHOLE_NUMBERS)]
    return _from_text([*tensors, *(f"as_{dtype}: T.{dtype}" for dtype in WHOLE_NUMBERS)], statements, threads)


def _many(kernel, threads):
    sizes = ["size('d0')", "size('d1')", *(kernel.family.size(f"d{at}") for at in range(2, MANY))]
    tensors = [f"x{at}: T.Tensor(({each},), 'int64')" for at, each in enumerate(sizes)]
    parameters = [*tensors, f"y: T.Tensor(({MANY},), 'int64')", *(f"s{at}: T.int32" for at in range(MANY))]
    statements = [f"y[{at}] = x{at}[x{at}.shape[0] - 1] * s{at}" for at in range(MANY)]
    return _from_text(parameters, statements, threads)

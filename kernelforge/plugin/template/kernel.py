"""The TileLang function for each config. It takes the op's inputs, outputs and scalars, in that order."""

import tilelang.language as T

from kernelforge.plugin.dsl import Kernel, PrimFunc, size, wide


def build(kernel: Kernel) -> PrimFunc:
    dtype, rows, cols = kernel.family.dtype, size("rows"), kernel.family.size("cols")
    # Each parameter needs a T.Tensor of its own.
    a_, b_, y_ = (T.Tensor((rows, cols), dtype) for _ in range(3))

    if kernel.config.strategy == "loop":

        @T.prim_func
        def loop(a: a_, b: b_, y: y_, alpha: T.float32) -> None:
            with T.Kernel(1):
                for row, col in T.grid(rows, cols):
                    y[row, col] = wide(a[row, col]) + alpha * wide(b[row, col])

        return loop

    knobs = dict(kernel.config.knobs)
    width = knobs["threads"] * knobs["each"]

    @T.prim_func
    def tiled(a: a_, b: b_, y: y_, alpha: T.float32) -> None:
        with T.Kernel(rows, T.ceildiv(cols, width), threads=knobs["threads"]) as (row, tile):
            # TileLang skips the elements past the end of a row.
            for lane in T.Parallel(width):
                col = tile * width + lane
                y[row, col] = wide(a[row, col]) + alpha * wide(b[row, col])

    return tiled

import tilelang.language as T

from kernelforge.plugin.dsl import size


def build(kernel):
    rows, cols = size("rows"), kernel.family.size("cols")

    @T.prim_func
    def picky(
        x: T.Tensor((rows, cols), "float32"),
        w: T.Tensor((rows,), "float32"),
        y: T.Tensor((rows, cols), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(1):
            for row, col in T.grid(rows, cols):
                y[row, col] = T.if_then_else(scale == 0, 1.0, scale) * x[row, col] * w[row]

    return picky

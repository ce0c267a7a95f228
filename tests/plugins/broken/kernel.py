import os

import tilelang.language as T

from kernelforge.plugin.dsl import size

MISSING = {"bad_source": "not a name", "bad_symbol": "no_such_function"}


def build(kernel):
    strategy, is_cuda = kernel.config.strategy, kernel.target.is_cuda
    rows, cols = size("rows"), kernel.family.size("cols")
    x_, total_, y_ = (T.Tensor((rows, cols), "float32") for _ in range(3))
    if strategy == "raises":
        raise ValueError("no such luck")
    if strategy == "crashes_the_compiler":
        os.abort()

    @T.prim_func
    def broken(x: x_, total: total_, y: y_):
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1, threads=1):
            for row, col in T.grid(rows, cols):
                total[row, col] += x[row, col]
                y[row, col] = 2 * x[row, col]
            if strategy in MISSING:
                y[0, 0] = T.call_extern("float32", MISSING[strategy], x[0, 0])
            if strategy == "faults":
                y[rows + 2**50, 0] = 0
            if strategy == "hangs":
                # It ends after a minute, in case a test fails to kill it.
                for _ in T.serial(60_000):
                    T.call_extern("int32", "__nanosleep" if is_cuda else "usleep", 1_000_000 if is_cuda else 1000)
            if strategy == "writes_after":
                y[rows, 0] = 0
            if strategy == "writes_after_in_place":
                total[rows, 0] = 0
            if strategy == "one_wrong":
                y[rows - 1, 5] += 0.01
            if strategy == "one_wrong_in_place":
                total[0, 7] += 0.01
            if strategy == "varies":
                # The change is within the tolerance.
                if T.call_extern("int32", "clock" if is_cuda else "rand") % 7 == 0:
                    y[0, 0] *= 1.000002

    return broken

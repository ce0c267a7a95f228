import tilelang.language as T

from kernelforge.plugin.dsl import size, wide


def build(kernel):
    spelling, dtype = kernel.config.strategy, kernel.family.dtype
    rows, cols = size("rows"), kernel.family.size("cols")
    half = T.cast(0.5, dtype)

    @T.prim_func
    def narrow(x: T.Tensor((rows, cols), dtype), y: T.Tensor((rows, cols), dtype)):
        with T.Kernel(1):
            for row, col in T.grid(rows, cols):
                if spelling == "widened":
                    y[row, col] = T.max(wide(x[row, col]), wide(x[row, col + 1])) / 2
                if spelling == "named_widened":
                    larger = T.max(wide(x[row, col]), wide(x[row, col + 1]))
                    y[row, col] = larger / 2
                if spelling == "narrow":
                    y[row, col] = T.max(x[row, col], x[row, col + 1]) * half
                if spelling == "named_narrow":
                    larger = T.max(x[row, col], x[row, col + 1])
                    y[row, col] = larger * half
                if spelling == "named_loads":
                    left, right = x[row, col], x[row, col + 1]
                    y[row, col] = T.max(wide(left), wide(right)) / 2
                if spelling == "widened_late":
                    y[row, col] = wide(T.max(x[row, col], x[row, col + 1])) / 2
                if spelling == "named_widened_late":
                    larger = wide(T.max(x[row, col], x[row, col + 1]) * half)
                    y[row, col] = larger
                if spelling == "compared":
                    y[row, col] = half * T.if_then_else(x[row, col] > x[row, col + 1], x[row, col], x[row, col + 1])
                if spelling == "named_comparison":
                    is_first = x[row, col] > x[row, col + 1]
                    y[row, col] = half * T.if_then_else(is_first, x[row, col], x[row, col + 1])
                if spelling == "local":
                    pair = T.alloc_local((2,), dtype)
                    pair[0], pair[1] = x[row, col], x[row, col + 1]
                    y[row, col] = T.max(wide(pair[0]), wide(pair[1])) / 2
                if spelling == "tiles":
                    pair = T.alloc_local((2,), "float32")
                    T.copy(x[row, col : col + 2], pair)
                    y[row, col] = T.max(pair[0], pair[1]) / 2
                if spelling == "reinterpreted":
                    bits = T.reinterpret(x[row, col + 1], "int16")
                    y[row, col] = T.max(x[row, col], T.reinterpret(bits ^ T.cast(row < 0, "int16"), dtype)) * half
                if spelling == "exact_constant":
                    zero = T.cast(T.max(wide(x[row, col]), 16777215.0), "int32") - 16777215
                    y[row, col] = wide(T.max(x[row, col], x[row, col + 1])) / 2 + zero
                if spelling == "libm":
                    larger = wide(T.max(x[row, col], x[row, col + 1]))
                    y[row, col] = T.copysign(T.hypot(larger, T.float32(0)), larger) / 2

    return narrow

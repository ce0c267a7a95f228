import tilelang.language as T

from kernelforge.plugin.dsl import size


@T.macro
def _sum(x, cu_seqlens, y, window, negate, sequence, col):
    end = T.alloc_var("int32", cu_seqlens[sequence + 1])
    start = T.alloc_var("int32", cu_seqlens[sequence])
    total = T.alloc_var("float32", 0)
    if window >= 0:
        start = T.max(start, end - window)
    for token in T.serial(start, end):
        total += x[token, col]
    y[sequence, col] = T.Select(negate, -total, total)


def build(kernel):
    batch, cols, threads = size("batch"), kernel.family.size("cols"), dict(kernel.config.knobs)["threads"]

    @T.prim_func
    def segment_sum(
        x: T.Tensor((size("tokens"), cols), "float32"),
        cu_seqlens: T.Tensor((batch + 1,), "int32"),
        y: T.Tensor((batch, cols), "float32"),
        window: T.int32,
        negate: T.bool,
    ):
        if kernel.target.is_cuda:
            with T.Kernel(batch, T.ceildiv(cols, threads), threads=threads) as (sequence, across):
                if across * threads + T.get_thread_binding() < cols:
                    _sum(x, cu_seqlens, y, window, negate, sequence, across * threads + T.get_thread_binding())
        else:
            with T.Kernel(1):
                for sequence, col in T.grid(batch, cols):
                    _sum(x, cu_seqlens, y, window, negate, sequence, col)

    return segment_sum

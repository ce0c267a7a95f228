import tilelang.language as T

from kernelforge.plugin.dsl import Kernel, PrimFunc, size, wide


def build(kernel: Kernel) -> PrimFunc:
    dtype, rows, cols = kernel.family.dtype, size("rows"), kernel.family.size("cols")
    # Each parameter needs a T.Tensor of its own.
    x_, residual_, y_, total_ = (T.Tensor((rows, cols), dtype) for _ in range(4))
    weight_ = T.Tensor((cols,), dtype)

    @T.prim_func
    def on_cpu(x: x_, residual: residual_, weight: weight_, y: y_, total: total_, eps: T.float32) -> None:
        with T.Kernel(1):
            for row in T.serial(rows):
                sums, squares = T.alloc_local((cols,), "float32"), T.alloc_local((1,), "float32")
                squares[0] = 0
                for col in T.serial(cols):
                    sums[col] = wide(x[row, col]) + wide(residual[row, col])
                    squares[0] += sums[col] * sums[col]
                for col in T.serial(cols):
                    total[row, col] = sums[col]
                    y[row, col] = sums[col] / T.sqrt(squares[0] / cols + eps) * wide(weight[col])

    if not kernel.target.is_cuda:
        return on_cpu
    threads = dict(kernel.config.knobs)["threads"]
    # TileLang skips the columns past the end of a row, and reads them as 0.
    padded = -(-cols // threads) * threads

    @T.prim_func
    def on_gpu(x: x_, residual: residual_, weight: weight_, y: y_, total: total_, eps: T.float32) -> None:
        with T.Kernel(rows, threads=threads) as row:
            # A fragment is spread over the block's registers, so the row is read only once.
            sums, squares = T.alloc_fragment((padded,), "float32"), T.alloc_fragment((padded,), "float32")
            weights, norm = T.alloc_fragment((padded,), dtype), T.alloc_fragment((1,), "float32")
            if kernel.target.has_pdl:
                T.pdl_sync()
                T.pdl_trigger()
            for col in T.Parallel(padded):
                weights[col] = weight[col]
                sums[col] = wide(x[row, col]) + wide(residual[row, col])
                squares[col] = sums[col] * sums[col]
            T.copy(sums, total[row, 0])
            T.reduce_sum(squares, norm, dim=0)
            for col in T.Parallel(padded):
                y[row, col] = sums[col] * T.rsqrt(norm[0] / cols + eps) * wide(weights[col])

    return on_gpu

import tilelang.language as T

from kernelforge.plugin.dsl import memset, wide

TILE = 64


def build(kernel):
    strategy, splits = kernel.config.strategy, dict(kernel.config.knobs)["splits"]
    rows, n, k, dtype = T.dynamic("rows"), kernel.family.size("n"), kernel.family.size("k"), kernel.family.dtype
    x_, w_ = T.Tensor((rows, k), dtype), T.Tensor((n, k), dtype)
    y_ = T.Tensor((rows, n), "float32" if strategy == "atomic" else dtype)
    pdl, part = kernel.target.has_pdl, k // splits

    @T.macro
    def dot(x, w, split, row, col):
        total = T.alloc_var("float32", 0)
        for at in T.serial(part):
            total += wide(x[row, split * part + at]) * wide(w[col, split * part + at])
        return total

    @T.prim_func
    def on_cpu(x: x_, w: w_, y: y_):
        if strategy == "atomic":
            memset(y)
            with T.Kernel(1):
                for split, row, col in T.grid(splits, rows, n):
                    y[row, col] += dot(x, w, split, row, col)
        else:
            parts = T.alloc_global((splits, rows, n), "float32")
            with T.Kernel(1):
                for split, row, col in T.grid(splits, rows, n):
                    parts[split, row, col] = dot(x, w, split, row, col)
            with T.Kernel(1):
                for row, col in T.grid(rows, n):
                    y[row, col] = _joined(parts, row, col)

    if not kernel.target.is_cuda:
        return on_cpu

    @T.prim_func
    def cooperative(x: x_, w: w_, y: y_, processors: T.int32):
        parts = T.alloc_global((splits, rows, n), "float32")
        with T.Kernel(processors, threads=128) as block:
            thread = block * 128 + T.get_thread_binding()
            for step in T.serial(T.ceildiv(splits * rows * n, processors * 128)):
                at = step * processors * 128 + thread
                if at < splits * rows * n:
                    parts[at % splits, at // splits // n, at // splits % n] = dot(
                        x, w, at % splits, at // splits // n, at // splits % n
                    )
            T.sync_grid()
            for step in T.serial(T.ceildiv(rows * n, processors * 128)):
                at = step * processors * 128 + thread
                if at < rows * n:
                    y[at // n, at % n] = _joined(parts, at // n, at % n)

    @T.macro
    def multiply(x, w, result):
        with T.Kernel(T.ceildiv(n, TILE), T.ceildiv(rows, TILE), splits, threads=128) as (across, down, split):
            x_tile, w_tile = T.alloc_shared((TILE, TILE), dtype), T.alloc_shared((TILE, TILE), dtype)
            total = T.alloc_fragment((TILE, TILE), "float32")
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            T.clear(total)
            for step in T.Pipelined(part // TILE, num_stages=2):
                T.copy(x[down * TILE, split * part + step * TILE], x_tile)
                T.copy(w[across * TILE, split * part + step * TILE], w_tile)
                T.gemm(x_tile, w_tile, total, transpose_B=True)
            for row, col in T.Parallel(TILE, TILE):
                if down * TILE + row < rows and across * TILE + col < n:
                    if strategy == "workspace":
                        result[split, down * TILE + row, across * TILE + col] = total[row, col]
                    elif strategy == "atomic":
                        T.atomic_add(result[down * TILE + row, across * TILE + col], total[row, col])
                    else:
                        result[down * TILE + row, across * TILE + col] = total[row, col]

    @T.prim_func
    def tiled(x: x_, w: w_, y: y_):
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        if strategy == "workspace":
            parts = T.alloc_global((splits, rows, n), "float32")
            multiply(x, w, parts)
            with T.Kernel(T.ceildiv(n, 128), rows, threads=128) as (across, row):
                col = across * 128 + T.get_thread_binding()
                if pdl:
                    T.pdl_sync()
                    T.pdl_trigger()
                if col < n:
                    y[row, col] = _joined(parts, row, col)
        else:
            if strategy == "atomic":
                memset(y)
            multiply(x, w, y)

    return cooperative if strategy == "cooperative" else tiled


def _joined(parts, row, col):
    return sum(parts[split, row, col] for split in range(int(parts.shape[0])))

import tilelang.language as T

from kernelforge.plugin.dsl import size, strided

MISSING = {"bad_source": "not a name", "bad_symbol": "no_such_function"}


def build(kernel):
    cols, strategy = kernel.family.size("cols"), kernel.config.strategy
    if kernel.family.op == "widen":
        return _widen(cols)
    if kernel.family.op == "late_copy":
        return _twice(cols, strategy, "int32", 1)
    return (_twice if kernel.target.is_cuda else _portable_twice)(cols, strategy)


def _skipped(strategy, row, rows):
    return {"skips_a_row": row % 1000 == 999, "wrong_on_odd_rows": rows % 2 == 1}.get(strategy, row < 0)


def _portable_twice(cols, strategy):
    rows = size("rows")

    @T.prim_func
    def twice(x: T.Tensor((rows, cols), "float32"), y: T.Tensor((rows, cols), "float32")):
        with T.Kernel(1):
            for row, col in T.grid(rows, cols):
                if strategy in MISSING:
                    y[row, col] = T.call_extern("float32", MISSING[strategy], x[row, col])
                elif not _skipped(strategy, row, rows):
                    y[row, col] = 2 * x[row, col]

    return twice


def _twice(cols, strategy, dtype="float32", factor=2):
    rows = size("rows")

    @T.prim_func
    def twice(x: T.Tensor((rows, cols), dtype), y: T.Tensor((rows, cols), dtype)):
        with T.Kernel(rows, threads=cols) as row:
            col = T.get_thread_binding()
            value = T.alloc_local((1,), dtype)
            if strategy in ("guesses", "acquires_early"):
                value[0] = T.atomic_load(x[row, col], "relaxed" if strategy == "guesses" else "acquire")
                T.prefetch_l2(x[row, T.cast(value[0], "int32") % cols])
            if strategy == "waits_late":
                value[0] = x[row, col]
            if strategy == "prefetches":
                T.prefetch_l2(x[row, col])
            if strategy == "prefetches_indirectly":
                T.prefetch_l2(x[row, T.cast(x[row, col], "int32") % cols])
            if strategy == "waits_in_a_branch":
                if col == 0:
                    T.pdl_sync()
            else:
                T.pdl_sync()
            T.pdl_trigger()
            if strategy == "slow":
                for _ in T.serial(20):
                    T.call_extern("void", "__nanosleep", 500_000)
            if strategy != "waits_late":
                value[0] = x[row, col]
            if strategy == "greedy":
                staging = T.alloc_shared((1024, cols), "float32")
                staging[row % 1024, col] = value[0]
                T.sync_threads()
                value[0] = staging[row % 1024, cols - 1 - col]
            if not _skipped(strategy, row, rows):
                y[row, col] = factor * value[0]

    return twice


def _widen(cols):
    """y = x + the block's rank in its cluster + the multiprocessor count. A block loads 64 rows by TMA."""
    rows = T.dynamic("rows")

    @T.prim_func
    def widen(x: strided("x", (rows, cols), "float16", 1), y: T.Tensor((rows, cols), "float32"), processors: T.int32):
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        with T.Kernel(T.ceildiv(rows, 128) * 2, threads=128, cluster_dims=2) as block:
            tile = T.alloc_shared((64, cols), "float16")
            loaded = T.alloc_barrier([128])
            T.pdl_sync()
            T.tma_copy(x[block * 64 : block * 64 + 64, 0:cols], tile, barrier=loaded[0])
            T.mbarrier_arrive(loaded[0])
            T.mbarrier_wait_parity(loaded[0], 0)
            for row, col in T.Parallel(64, cols):
                added = T.cast(T.block_rank_in_cluster() + processors, "float32")
                y[block * 64 + row, col] = T.cast(tile[row, col], "float32") + added

    return widen

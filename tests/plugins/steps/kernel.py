import tilelang.language as T

from kernelforge.plugin.dsl import memset, size


def build(kernel):
    strategy, rows, cols = kernel.config.strategy, size("rows"), kernel.family.size("cols")
    x_, y_ = T.Tensor((rows, cols), "float32"), T.Tensor((rows, cols), "float32")

    @T.macro
    def step(source, result, count, adds=False, shift=0, more=0, waits=True):
        if kernel.target.is_cuda:
            with T.Kernel(count, threads=cols) as row:
                if kernel.target.has_pdl and waits:
                    T.pdl_sync()
                    T.pdl_trigger()
                _store(source, result, row, T.get_thread_binding(), adds, shift, more)
        else:
            with T.Kernel(1):
                for row, col in T.grid(count, cols):
                    _store(source, result, row, col, adds, shift, more)

    @T.prim_func
    def staged(x: x_, y: y_):
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        middle = T.alloc_global((rows + (2**40 if strategy == "vast" else 0), cols), "float32")
        if strategy == "cleared":
            memset(middle)
        if strategy == "branches":
            if rows > 4:
                step(x, middle, rows)
                step(middle, y, rows, more=1)
            else:
                step(x, y, rows, more=1)
        else:
            shift = 1 if strategy == "spills" else 0
            step(x, middle, rows, adds=strategy in ("cleared", "uncleared"), shift=shift)
            step(middle, y, rows, shift=-shift, more=1, waits=strategy != "second_never_waits")

    @T.prim_func
    def direct(x: x_, y: y_):
        step(x, y, rows, more=1)
        if strategy == "twice":
            step(x, y, rows, more=1)

    return direct if strategy in ("one", "twice") else staged


@T.macro
def _store(source, result, row, col, adds, shift, more):
    value = source[row + max(-shift, 0), col] + more
    if adds:
        result[row, col] += value
    else:
        result[row + max(shift, 0), col] = value

import tilelang.language as T

from kernelforge.plugin.dsl import Program, memset, size

#: TileLang nests each `elif` deeper, and Python limits that. So each of these has an `if` of its own.
OWN_BODIES = {
    *("host_loop", "host_store", "no_kernel", "tall_grid", "outside_header", "clears_input", "adds_to_input"),
    *("writes_input", "persistent_l2", "growing_shared"),
}


@T.macro
def _copy(source, result, threads=32):
    with T.Kernel(source.shape[0], threads=threads) as row:
        for col in T.Parallel(32):
            result[row, col] = source[row, col]


def build(kernel):
    strategy, rows = kernel.config.strategy, size("rows")
    x_ = T.Tensor((rows, 32), "float16" if strategy == "wrong_dtype" else "float32")
    y_ = x_ if strategy == "one_buffer" else T.Tensor((rows, 32), "float32")
    alpha_ = {"integer_scalar": T.int32, "extra_tensor": T.Tensor((1,), "float32")}.get(strategy, T.float32)
    if strategy == "not_a_function":
        return "a kernel"
    if strategy == "raises":
        raise ValueError("no such luck")
    if strategy == "swapped":

        @T.prim_func
        def swapped(y: y_, x: x_, alpha: alpha_):
            _copy(x, y)

        return swapped

    @T.prim_func
    def function(x: x_, y: y_, alpha: alpha_):
        if strategy == "host_loop":
            for _ in T.serial(rows):
                _copy(x, y)
        if strategy == "host_store":
            _copy(x, y)
            y[0, 0] = 1
        if strategy == "no_kernel":
            memset(y)
        if strategy == "tall_grid":
            with T.Kernel(1, 70_000, threads=32) as (_, row):
                y[row, T.get_thread_binding()] = 0
        if strategy == "outside_header":
            with T.Kernel(rows, threads=32, prelude='#include "/usr/share/outside.h"') as row:
                y[row, T.get_thread_binding()] = 0
        if strategy == "clears_input":
            memset(x)
            _copy(x, y)
        if strategy == "adds_to_input":
            with T.Kernel(rows, threads=32) as row:
                T.atomic_add(x[row, 0], y[row, 0])
        if strategy == "writes_input":
            _copy(y, x)
        if strategy in ("persistent_l2", "growing_shared"):
            with T.Kernel(rows, threads=32) as row:
                staged = T.alloc_shared((rows if strategy == "growing_shared" else 1, 32), "float32")
                if strategy == "persistent_l2":
                    T.annotate_l2_hit_ratio({x: 0.9})
                staged[row % staged.shape[0], T.get_thread_binding()] = x[row, T.get_thread_binding()]
                y[row, T.get_thread_binding()] = staged[row % staged.shape[0], 31 - T.get_thread_binding()]
        if strategy not in OWN_BODIES:
            _copy(x, y, 2048 if strategy == "many_threads" else 32)

    flags = {"outside_folder": "-I/usr/share", "bad_flag": "--no-such-flag"}.get(strategy, ())
    return Program(function, {"tl.cuda_compiler": "nvrtc"} if strategy == "other_compiler" else {}, flags)

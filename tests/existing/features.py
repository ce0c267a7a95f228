"""Small kernels in the ways that people write TileLang. Nothing here knows kernelforge.

Each case takes a device, calls one kernel, and returns what that gave and what it should have given.
"""

import tempfile
from pathlib import Path

import tilelang
import tilelang.language as T
import torch

CASES, GPU_CASES = {}, {}


def case(function):
    CASES[function.__name__] = function
    return function


def gpu_case(function):
    GPU_CASES[function.__name__] = function
    return function


def whole(device, *shape, dtype=torch.float32):
    """Small integers, whose sums and products are exact."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).float().to(dtype).to(device)


@tilelang.jit
def shifted(x, y, amount: float, cols: int = 8):
    rows = T.dynamic("rows")
    x: T.Tensor[[rows, cols], T.float32]
    y: T.Tensor[[rows, cols], T.float32]
    with T.Kernel(rows, threads=32) as row:
        for col in T.Parallel(cols):
            y[row, col] = x[row, col] + amount


@case
def a_run_time_size_and_one_tensor_for_two_parameters(device):
    x, y = whole(device, 5, 8), whole(device, 3, 8)
    want = [x + 2, y + 4, []]
    shifted(x, x, 2.0)
    shifted(y, y, 2.0)
    return [x, y, shifted(y=y, x=torch.nn.Parameter(y), amount=2.0)], want


@tilelang.jit
def row_sums(x):
    rows, cols = T.const("rows, cols")
    x: T.Tensor[[rows, cols], T.float32]
    y = T.empty([rows], T.float32)
    with T.Kernel(1, threads=32):
        for row in T.Parallel(rows):
            y[row] = 0
            for col in T.serial(cols):
                y[row] += x[row, col]
    return y


@case
def sizes_compiled_in_from_the_tensors(device):
    x = whole(device, 4, 6)
    return row_sums(x), x.sum(1)


@case
def a_closure_with_two_outputs_and_sizes_that_are_expressions(device):
    dtype = "int32"

    @tilelang.jit(out_idx=[1, -1])
    def make():
        n = T.dynamic("n")

        @T.prim_func
        def main(
            starts: T.Tensor((n,), dtype),
            lengths: T.Tensor((n,), dtype),
            ends: T.Tensor((n + 1,), dtype),
            copy: T.Tensor((n,), dtype),
        ):
            with T.Kernel(n, threads=1) as i:
                lengths[i] = ends[i + 1] - starts[i]
                copy[i] = starts[i]

        return main

    ends = torch.tensor([0, 2, 7, 8], dtype=torch.int32, device=device)
    return make()(ends[:-1], ends), [ends.diff().int(), ends[:-1]]


@case
def scalars_that_size_the_output(device):
    @tilelang.jit(out_idx=-1)
    def make():
        count = T.dynamic("count")

        @T.prim_func
        def main(
            x: T.Tensor((1,), "float32"), count: count, step: T.float32, on: T.bool, y: T.Tensor((count,), "float32")
        ):
            with T.Kernel(count, threads=1) as i:
                y[i] = T.if_then_else(on, x[0] + step * i, 0)

        return main

    x = whole(device, 1)
    return make()(x, 5, 2, True), x + 2 * torch.arange(5, device=device)


@tilelang.jit
def biased(x, bias, y, has_bias: bool):
    n, m = T.dynamic("n"), T.dynamic("m")
    x: T.Tensor[[n], T.float32]
    bias: T.Tensor[[m], T.float32]
    y: T.Tensor[[n], T.float32]
    with T.Kernel(n, threads=1) as i:
        y[i] = x[i] + bias[0] if has_bias else x[i]


@gpu_case
def none_for_a_tensor_that_is_not_used(device):
    x, y = whole(device, 7), whole(device, 7) * 0
    biased(x, None, y, False)
    return y, x


@case
def a_run_time_stride(device):
    @tilelang.jit(out_idx=[1])
    def make(cols):
        rows, pitch = T.dynamic("rows"), T.dynamic("pitch")

        @T.prim_func
        def main(x: T.StridedTensor((rows, cols), (pitch, 1), "float32"), y: T.Tensor((rows, cols), "float32")):
            with T.Kernel(rows, threads=32) as row:
                for col in T.Parallel(cols):
                    y[row, col] = x[row, col]

        return main

    x = whole(device, 3, 9)[:, 1:4]
    return make(3)(x), x


@case
def booleans_and_narrow_integers(device):
    @T.prim_func
    def main(mask: T.Tensor((6,), "bool"), x: T.Tensor((6,), "int8"), y: T.Tensor((6,), "uint8")):
        with T.Kernel(6, threads=1) as i:
            y[i] = T.cast(T.if_then_else(mask[i], x[i] + 3, 0), "uint8")

    x = whole(device, 6, dtype=torch.int8)
    return tilelang.compile(main, out_idx=[2])(x > 0, x), torch.where(x > 0, x + 3, 0).byte()


@case
def two_launches_and_a_workspace(device):
    @tilelang.jit(out_idx=[1])
    def make(n):
        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            between = T.alloc_global((n,), "float32")
            with T.Kernel(n, threads=1) as i:
                between[i] = x[i] * 2
            with T.Kernel(n, threads=1) as i:
                y[i] = between[n - 1 - i]

        return main

    x = whole(device, 10)
    return make(10)(x), 2 * x.flip(0)


@case
def no_tensor_but_the_output(device):
    @T.prim_func
    def main(y: T.Tensor((4,), "int64")):
        with T.Kernel(4, threads=1) as i:
            y[i] = i

    return tilelang.compile(main, out_idx=[0])().to(device), torch.arange(4, device=device)


@case
def headers_in_a_folder_of_its_own(device):
    """The folder is new each time."""
    with tempfile.TemporaryDirectory() as name:
        qualifier = "__device__" if device == "cuda" else 'extern "C"'
        Path(name, "inner").mkdir()
        Path(name, "inner", "factor.h").write_text("#define FACTOR 3\n")
        Path(name, "times.h").write_text(
            "#pragma once\n#include <factor.h>\n"
            f"{qualifier} inline float times(float x) {{ return x * FACTOR + SHIFT; }}\n"
        )

        @T.prim_func
        def main(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
            with T.Kernel(4, threads=1) as i:
                y[i] = T.call_extern("float32", "times", x[i])

        flags = ["-include", f"{name}/times.h", f"-I{name}/inner -DSHIFT=1"]
        x = whole(device, 4)
        return tilelang.compile(main, out_idx=[1], compile_flags=flags)(x), 3 * x + 1


@gpu_case
def a_prelude_that_includes_a_file_and_an_assertion(device):
    with tempfile.TemporaryDirectory() as name:
        Path(name, "minus.h").write_text("__device__ float minus(float x) { return -x; }\n")

        @T.prim_func
        def main(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
            with T.Kernel(4, threads=1, prelude=f'\n#include "{name}/minus.h"\n') as i:
                T.device_assert(x[i] < 100)
                y[i] = T.call_extern("float32", "minus", x[i])

        x = whole(device, 4)
        return tilelang.compile(main, out_idx=[1])(x), -x


def product(m, n, k, dtype, splits=1):
    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), c: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(m, 64), n // 64, splits, threads=128) as (i, j, split):
            left, right = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for step in T.Pipelined(k // 64 // splits, num_stages=2):
                T.copy(a[i * 64, split * (k // splits) + step * 64], left)
                T.copy(b[j * 64, split * (k // splits) + step * 64], right)
                T.gemm(left, right, sums, transpose_B=True)
            if splits == 1:
                T.copy(sums, c[i * 64, j * 64])
            else:
                T.atomic_add(c[i * 64, j * 64], sums)

    return main


@gpu_case
def fp8_through_tma(device):
    a, b = whole(device, 100, 128, dtype=torch.float8_e4m3fn), whole(device, 64, 128, dtype=torch.float8_e4m3fn)
    kernel = tilelang.compile(product(T.dynamic("m"), 64, 128, "float8_e4m3"), out_idx=[2])
    return kernel(a, b), a.float() @ b.float().T


@gpu_case
def atomic_adds(device):
    a, b = whole(device, 64, 256, dtype=torch.bfloat16), whole(device, 128, 256, dtype=torch.bfloat16)
    c = torch.zeros(64, 128, device=device)
    tilelang.compile(product(64, 128, 256, "bfloat16", splits=2))(a, b, c)
    return c, a.float() @ b.float().T


@gpu_case
def packed_fp4_and_int4(device):
    @T.prim_func
    def main(
        x: T.Tensor((2, 64), "float4_e2m1fn"),
        q: T.Tensor((2, 64), "int4"),
        y: T.Tensor((2, 64), "float32"),
        copy: T.Tensor((2, 64), "int4"),
    ):
        with T.Kernel(2, threads=8) as row:
            for col in T.Parallel(64):
                y[row, col] = T.cast(x[row, col], "float32")
            T.copy(q[row, :], copy[row, :])

    # The low half of each byte is 1.0, and the high half 2.0.
    x, q = torch.full((2, 32), 0x42, dtype=torch.uint8, device=device), whole(device, 2, 32, dtype=torch.int8)
    return tilelang.compile(main, out_idx=[2, 3])(x, q), [torch.tensor([1.0, 2.0], device=device).repeat(2, 32), q]


def gathering():
    @T.prim_func
    def main(table: T.Tensor((2,), T.ptr), y: T.Tensor((2, 4), "float32")):
        with T.Kernel(2, threads=32) as row:
            source = T.make_tensor(table[row], (4,), "float32")
            for col in T.Parallel(4):
                y[row, col] = source[col]

    return main


@gpu_case
def a_table_of_pointers(device):
    rows = [whole(device, 4), whole(device, 4) + 1]
    table = torch.tensor([row.data_ptr() for row in rows], device=device)
    return tilelang.compile(gathering(), out_idx=[1])(table), torch.stack(rows)


@gpu_case
def its_own_layouts(device):
    by_column = T.Fragment((32, 64), forward_fn=lambda i, j: (j, i))
    in_two_copies = T.Fragment((32,), forward_fn=lambda i, copy: (copy * 32 + i, 0), replicate=2)

    @T.prim_func
    def main(x: T.Tensor((32, 64), "float32"), y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile, first = T.alloc_shared((32, 64), "float32"), T.alloc_fragment((32,), "float32")
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile), first: in_two_copies})
            # TileLang has these names for a layout's own variables.
            for _i, _j in T.Parallel(32, 64, loop_layout=by_column):
                tile[_i, _j] = x[_i, _j]
            for i in T.Parallel(32):
                first[i] = tile[i, 0]
            for i in T.Parallel(32):
                tile[i, 1] = first[i]
            T.copy(tile, y)

    x = whole(device, 32, 64)
    return tilelang.compile(main, out_idx=[1])(x), x[:, [0, 0, *range(2, 64)]]


@gpu_case
def a_grid_wide_sync(device):
    @T.prim_func
    def main(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(8, threads=1) as i:
            x[i] += 1
            T.sync_grid()
            y[i] = x[7 - i]

    x = whole(device, 8)
    want = x.flip(0) + 1
    return tilelang.compile(main, out_idx=[1])(x), want


@gpu_case
def its_own_pdl_and_fast_math(device):
    @T.prim_func
    def main(x: T.Tensor((64,), "float32"), y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            T.pdl_sync()
            for i in T.Parallel(64):
                y[i] = T.sin(x[i]) / 3
            T.pdl_trigger()

    x, configs = whole(device, 64), {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    return tilelang.compile(main, out_idx=[1], pass_configs=configs)(x), x.sin() / 3


@gpu_case
def a_convolution_through_im2col(device):
    @T.prim_func
    def main(
        x: T.Tensor((1, 8, 8, 64), "float16"), w: T.Tensor((576, 64), "float16"), y: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            patches, weights = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for tap in T.Pipelined(9, num_stages=2):
                T.im2col(x, patches, 0, tap, 3, 1, 1, 1)
                T.copy(w[tap * 64, 0], weights)
                T.gemm(patches, weights, sums)
            T.copy(sums, y)

    x, w = whole(device, 1, 8, 8, 64, dtype=torch.float16), whole(device, 576, 64, dtype=torch.float16)
    got = tilelang.compile(main, out_idx=[2])(x, w)
    want = torch.conv2d(x.double().permute(0, 3, 1, 2), w.double().view(3, 3, 64, 64).permute(3, 2, 0, 1), padding=1)
    return got, want.view(64, 64).T.float()

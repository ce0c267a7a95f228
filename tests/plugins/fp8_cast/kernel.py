import tilelang.language as T

from kernelforge.plugin.dsl import size, wide

LARGEST = 448


def build(kernel):
    rows, cols, dtype = size("rows"), kernel.family.size("cols"), kernel.family.dtype
    x_, scales_ = T.Tensor((rows, cols), dtype), T.Tensor((rows, cols // 128), "float32")
    height = dict(kernel.config.knobs)["rows"]

    if not kernel.target.is_cuda:

        @T.prim_func
        def on_cpu(x: x_, q: T.Tensor((rows, cols), "uint8"), scales: scales_):
            with T.Kernel(1):
                for row, group in T.grid(rows, cols // 128):
                    peak = T.alloc_var("float32", 1e-10)
                    for col in T.serial(128):
                        peak = T.max(peak, T.abs(wide(x[row, group * 128 + col])))
                    scales[row, group] = peak / LARGEST
                    for col in T.serial(128):
                        q[row, group * 128 + col] = _e4m3_bits(wide(x[row, group * 128 + col]) / scales[row, group])

        return on_cpu

    @T.prim_func
    def cast(x: x_, q: T.Tensor((rows, cols), "float8_e4m3fn"), scales: scales_):
        with T.Kernel(T.ceildiv(rows, height), cols // 128, threads=128) as (down, group):
            values, peaks = T.alloc_fragment((height, 128), "float32"), T.alloc_fragment((height,), "float32")
            if kernel.target.has_pdl:
                T.pdl_sync()
            T.copy(x[down * height, group * 128], values)
            T.reduce_absmax(values, peaks, dim=1)
            for row in T.Parallel(height):
                peaks[row] = T.max(peaks[row], 1e-10) / LARGEST
                scales[down * height + row, group] = peaks[row]
            for row, col in T.Parallel(height, 128):
                q[down * height + row, group * 128 + col] = values[row, col] / peaks[row]

    return cast


def _e4m3_bits(value):
    """Of a value up to the largest. With float32's exponent moved to FP8's, its top bits are FP8's, subnormals too."""
    bits = T.reinterpret(T.abs(value) * 2.0**-120, "uint32")
    magnitude = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    return T.cast(magnitude | T.Select(value < 0, T.uint32(0x80), T.uint32(0)), "uint8")

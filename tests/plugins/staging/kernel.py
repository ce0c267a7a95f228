import tilelang.language as T


def build(kernel):
    dtype, n = kernel.family.dtype, kernel.family.size("n")

    @T.prim_func
    def backwards(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=n):
            staged, thread = T.alloc_shared((n,), dtype), T.get_thread_binding()
            staged[thread] = x[thread]
            y[thread] = staged[n - 1 - thread]

    return backwards

from pathlib import Path

import tilelang
import tilelang.language as T

from kernelforge.plugin.dsl import Program, size

PASS_CONFIGS = {
    "device_flags": {"tl.device_compile_flags": ["-DFACTOR=5"]},
    "fast_math": {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True},
    "registers": {"tl.ptxas_register_usage_level": 10},
}
FLAGS = {"given": ["-DFACTOR=3"], "both": "-DOFFSET=8 -DUNUSED"}


def build(kernel):
    strategy, n = kernel.config.strategy, size("n")
    threads = {"threads": 1} if kernel.target.is_cuda else {}

    @T.prim_func
    def scaled(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        if strategy in ("annotated", "both"):
            T.annotate_compile_flags(["-DFACTOR=2"])
        if strategy == "annotated_fast_math":
            T.annotate_pass_configs({"tl.enable_fast_math": True})
        with T.Kernel(1, prelude=f'#include "{Path(__file__).with_name("factor.h")}"\n', **threads):
            for at in T.serial(n):
                y[at] = T.call_extern("float32", "times_factor", x[at]) / T.sqrt(x[at])

    return Program(scaled, PASS_CONFIGS.get(strategy, {}), FLAGS.get(strategy, ()))

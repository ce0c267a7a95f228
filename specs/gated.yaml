version: 1
kernels:
  - op: [silu_and_mul, gelu_and_mul, gelu_tanh_and_mul]
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..16384, cols: [11008, 14336]}
    tune_at: {rows: [1, 64, 4096, 16384]}

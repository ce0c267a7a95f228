kernels:
  - op: [silu_and_mul, gelu_and_mul, gelu_tanh_and_mul]
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..64, cols: 1024}
    tune_at: {rows: 64}
  - op: silu_and_mul
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, cols: [1, 1234, 3420]}
    tune_at: {rows: 64}

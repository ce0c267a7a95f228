version: 1
kernels:
  - op: add
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..8192, cols: [4096, 10240, 11008]}
    tune_at: {rows: [16, 128, 1024, 8192]}

version: 1
plugins: [add_rms_norm]
kernels:
  - op: add_rms_norm
    dtypes: [bfloat16, float16]
    shapes: {rows: 1..8192, cols: [4096, 8192]}
    tune_at: {rows: [1, 32, 256, 2048]}

version: 1
kernels:
  - op: gla_decode_inplace
    dtypes: [float16, bfloat16, float32]
    shapes: &shapes
      - {batch: 1..256, heads: 32, dim_k: 128, dim_v: 128}
    tune_at: &points {batch: [1, 8, 16, 32, 64, 256]}
  - op: gla_decode_inplace
    dtypes: [float16, bfloat16]
    options: {state_dtype: float32}
    shapes: *shapes
    tune_at: *points

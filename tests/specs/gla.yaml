kernels:
  - op: [gla_decode, gla_decode_inplace]
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {batch: 1..8, heads: 4, dim_k: 64, dim_v: 64}
      - {batch: 1..8, heads: 32, dim_k: 128, dim_v: 128}
      - {batch: 1..3, heads: 3, dim_k: 300, dim_v: 70}
    tune_at: {batch: [1]}
  - op: [gla_decode, gla_decode_inplace]
    dtypes: [bfloat16]
    options: {state_dtype: float32}
    shapes:
      - {batch: 1..3, heads: 2, dim_k: 24, dim_v: 264}
      - {batch: 1..3, heads: 1, dim_k: 1, dim_v: 1}
    tune_at: {batch: 3}

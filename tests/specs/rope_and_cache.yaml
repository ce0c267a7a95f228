# Each variant is compiled for up to eight choices of its table's and its indices' dtypes, so there are few.
kernels:
  - op: rope_and_cache
    dtypes: [float16, float32]
    shapes:
      - {tokens: 1..37, q_heads: 5, kv_heads: 2, head_size: 128, page_size: 16}
    tune_at: &end {tokens: 37}
  - op: rope_and_cache
    dtypes: [bfloat16]
    options: {is_neox: false}
    shapes:
      - {tokens: 1..37, q_heads: 3, kv_heads: 3, head_size: 88, page_size: 5, rotary_dim: 32}
    tune_at: *end

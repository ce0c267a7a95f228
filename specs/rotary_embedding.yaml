version: 1
kernels:
  - op: rotary_embedding
    dtypes: [float16, bfloat16]
    options: {is_neox: [true, false]}
    shapes:
      - {tokens: 1..16384, q_heads: 32, kv_heads: 8, head_size: 128}
    tune_at: {tokens: [1, 64, 512, 8192, 16384]}

kernels:
  - op: rope
    dtypes: [float16, bfloat16, float32]
    options: &pairings {is_neox: [true, false]}
    shapes:
      - {seq_len: 1..100, head_dim: 64, batch: 1..3, heads: 5}
    tune_at: &ends {seq_len: 100, batch: 3}
  - op: rope
    dtypes: [bfloat16]
    options: *pairings
    shapes:
      - {seq_len: 1..100, head_dim: [6, 24, 128]}
    tune_at: *ends
  - op: rotary_embedding
    dtypes: [float16, bfloat16, float32]
    options: *pairings
    shapes:
      - {tokens: 1..37, q_heads: 5, kv_heads: 2, head_size: 64}
    tune_at: {tokens: 37}
  - op: rotary_embedding
    dtypes: [bfloat16]
    options: *pairings
    shapes:
      - {tokens: 1..37, q_heads: 64, kv_heads: 1, head_size: 64}
      - {tokens: 1..37, q_heads: 3, kv_heads: 3, head_size: 80, rotary_dim: [6, 32]}
    tune_at: {tokens: 37}

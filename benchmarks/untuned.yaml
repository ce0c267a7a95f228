# Shapes of other models and of their shards, for untuned.py.
version: 1
kernels:
  - op: linear
    dtypes: bfloat16
    shapes:
      - {rows: 1..64, n: 1152, k: 896}
      - {rows: 1..64, n: 896, k: 4864}
      - {rows: 1..64, n: 4608, k: 3584}
      - {rows: 1..64, n: 3584, k: 18944}
      - {rows: 1..64, n: 1280, k: 8192}
      - {rows: 1..64, n: 10240, k: 8192}
      - {rows: 1..64, n: 2560, k: 9728}
      - {rows: 1..64, n: 1536, k: 1536}
      - {rows: 1..64, n: 7168, k: 5120}
    tune_at: {rows: [1, 8, 16, 32]}
  - op: gated_linear
    dtypes: bfloat16
    shapes:
      - {rows: 1..64, n: 4864, k: 896}
      - {rows: 1..64, n: 18944, k: 3584}
    tune_at: {rows: [1, 8, 16, 32]}
  - op: paged_attention
    dtypes: bfloat16
    shapes:
      - {batch: 1..64, q_heads: 28, kv_heads: 4, head_size: 128, page_size: 16}
      - {batch: 1..64, q_heads: 8, kv_heads: 4, head_size: 256, page_size: 32}
    tune_at: {batch: [1, 8]}
  - op: [rms_norm, fused_add_rms_norm]
    dtypes: bfloat16
    shapes: {rows: 1..8192, cols: [896, 3584, 8192]}
    tune_at: {rows: [1, 64, 512]}
  - op: rope_and_cache
    dtypes: bfloat16
    shapes: {tokens: 1..8192, q_heads: 28, kv_heads: 4, head_size: 128, page_size: 16}
    tune_at: {tokens: [1, 64, 512]}

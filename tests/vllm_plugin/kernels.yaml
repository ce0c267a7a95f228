# For the models of models.py. The products end at 4 rows and the norms at 6, so that batches of up to 8 take each path.
kernels:
  - op: [rms_norm, fused_add_rms_norm]
    dtypes: [bfloat16]
    shapes: {rows: 1..6, cols: 512}
  - op: linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..4, n: [512, 1024], k: [512, 1024]}
  - op: gated_linear
    dtypes: [bfloat16]
    shapes: {rows: 1..4, n: 1024, k: 512}
  - op: silu_and_mul
    dtypes: [bfloat16]
    shapes: {rows: 1..6, cols: 1024}
  - op: rope_and_cache
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..6, q_heads: 8, kv_heads: 4, head_size: 64, page_size: 16}
      - {tokens: 1..6, q_heads: 4, kv_heads: 2, head_size: 128, page_size: 16}
  - op: paged_attention
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..8, q_heads: 8, kv_heads: 4, head_size: 64, page_size: 16}
      - {batch: 1..8, q_heads: 4, kv_heads: 2, head_size: 128, page_size: 16}

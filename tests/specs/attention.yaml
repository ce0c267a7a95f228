kernels:
  - op: paged_attention
    dtypes: [bfloat16]
    shapes: {batch: 1..40, q_heads: 8, kv_heads: 2, head_size: 128, page_size: 16}
    tune_at: {batch: 40}
  - op: paged_attention
    dtypes: [float16, float32]
    shapes: {batch: 1..3, q_heads: 12, kv_heads: 1, head_size: 96, page_size: 24}
    tune_at: {batch: 3}

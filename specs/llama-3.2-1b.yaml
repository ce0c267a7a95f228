# What `kernelforge suggest --engine vllm` gives for Llama-3.2-1B.
version: 1
kernels:
  - op: fused_add_rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: gated_linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: 8192, k: 2048}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: 2048, k: 8192}
      - {rows: 1..64, n: [2048, 3072, 128256], k: 2048}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: paged_attention
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, q_heads: 32, kv_heads: 8, head_size: 64, page_size: 16}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: rope_and_cache
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, q_heads: 32, kv_heads: 8, head_size: 64, page_size: 16, rotary_dim: 64}
    tune_at: {tokens: [1, 8, 64, 512, 8192]}
  - op: silu_and_mul
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 8192}
    tune_at: {rows: [1, 8, 64, 512, 8192]}

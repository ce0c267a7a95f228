# What `kernelforge suggest --engine vllm` gives for Qwen3-30B-A3B-FP8.
version: 1
kernels:
  - op: fused_add_rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: fused_moe_fp8
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..256, experts: 128, top_k: 8, hidden: 2048, inner: 768}
    tune_at: {tokens: [1, 2, 4, 8, 16, 64, 256]}
  - op: linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: [128, 151936], k: 2048}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: linear_fp8
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: 2048, k: 4096}
      - {rows: 1..64, n: 5120, k: 2048}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: paged_attention
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, q_heads: 32, kv_heads: 4, head_size: 128, page_size: 16}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: rope_and_cache
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, q_heads: 32, kv_heads: 4, head_size: 128, page_size: 16, rotary_dim: 128}
    tune_at: {tokens: [1, 8, 64, 512, 8192]}
  - op: topk_softmax
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, experts: 128, top_k: 8}
    tune_at: {tokens: [1, 8, 64, 512, 8192]}

# What `kernelforge suggest --engine vllm` gives for Qwen3-Next-80B-A3B.
version: 1
kernels:
  - op: fused_add_rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: fused_moe
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, experts: 512, top_k: 10, hidden: 2048, inner: 512}
    tune_at: {tokens: [1, 2, 4, 8, 16, 64, 256, 1024, 4096, 16384]}
  - op: gated_delta_decode
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, k_heads: 16, v_heads: 32, dim_k: 128, dim_v: 128}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: gated_delta_inputs
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, k_heads: 16, group: 2, dim_k: 128, dim_v: 128, width: 4}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: gated_linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: 512, k: 2048}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: gated_rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..32768, cols: 128}
    tune_at: {rows: [32, 256, 2048, 8192]}
  - op: linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: [1, 64, 512, 9216, 12288, 151936], k: 2048}
      - {rows: 1..64, n: 2048, k: [512, 4096]}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: paged_attention
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, q_heads: 16, kv_heads: 2, head_size: 256, page_size: 544}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: rms_norm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: rope_and_cache
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, q_heads: 16, kv_heads: 2, head_size: 256, page_size: 544, rotary_dim: 64}
    tune_at: {tokens: [1, 8, 64, 512, 8192]}
  - op: sigmoid_gate
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..16384, cols: 256}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: sigmoid_gate
    dtypes: [bfloat16]
    options: {gate: row}
    shapes:
      - {rows: 1..1024, cols: 2048}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: silu_and_mul
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, cols: 512}
    tune_at: {rows: [1, 8, 64, 512, 8192]}
  - op: topk_softmax
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..8192, experts: 512, top_k: 10}
    tune_at: {tokens: [1, 8, 64, 512, 8192]}

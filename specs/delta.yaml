# Qwen3-Next's Gated DeltaNet, as a server with its own layers would call it.
version: 1
kernels:
  - op: gated_delta_decode
    dtypes: [bfloat16]
    options: {state_dtype: [same, float32]}
    shapes:
      - {batch: 1..1024, k_heads: 16, v_heads: 32, dim_k: 128, dim_v: 128}
    tune_at: {batch: [1, 8, 64, 256]}
  - op: causal_conv1d_update
    dtypes: [bfloat16]
    shapes:
      - {batch: 1..1024, channels: 8192, width: 4}
    tune_at: {batch: [1, 8, 64, 256]}

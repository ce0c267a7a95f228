kernels:
  - op: gated_delta_decode
    dtypes: [float16, bfloat16, float32]
    shapes: {batch: 1..5, k_heads: 2, v_heads: 4, dim_k: 128, dim_v: 32}
    tune_at: {batch: 1}
  - op: gated_delta_decode
    dtypes: [bfloat16]
    options: {state_dtype: float32}
    shapes: {batch: 1..3, k_heads: 3, v_heads: 9, dim_k: 70, dim_v: 13}
    tune_at: {batch: 3}
  - op: causal_conv1d_update
    dtypes: [float16, bfloat16, float32]
    shapes: {batch: 1..5, channels: 1064, width: 4}
    tune_at: {batch: 1}
  - op: gated_delta_inputs
    dtypes: [float16, bfloat16, float32]
    shapes: {batch: 1..5, k_heads: 2, group: 2, dim_k: 128, dim_v: 32, width: 4}
    tune_at: {batch: 1}

kernels:
  - op: fused_moe
    dtypes: [bfloat16]
    shapes:
      - {tokens: 1..130, experts: 6, top_k: 3, hidden: 136, inner: 72}
    tune_at: {tokens: [1, 8, 130]}
  - op: fused_moe
    dtypes: [float16]
    shapes:
      - {tokens: 1..130, experts: 512, top_k: 10, hidden: 64, inner: 16}
    tune_at: {tokens: [1, 8, 130]}
  - op: fused_moe
    dtypes: [float16, float32]
    shapes:
      - {tokens: 1..130, experts: 5, top_k: 2, hidden: 37, inner: 21}
    tune_at: {tokens: 130}

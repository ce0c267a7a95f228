kernels:
  - op: add
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..64, cols: [1, 64, 1234, 3420]}
    tune_at: {rows: [16, 32]}
  - op: add
    dtypes: [float16, bfloat16, float32]
    strategies: [direct]
    shapes:
      - {rows: 1..5, cols: 100..300}
    tune_at: {rows: 5, cols: 300}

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
  - op: &others [sub, mul, div, pow, maximum, minimum]
    dtypes: [float16, bfloat16, float32]
    shapes: &shapes
      - {rows: 1..64, cols: [64, 3420]}
    tune_at: &end {rows: 64}
  - op: add
    dtypes: [float16, bfloat16, float32]
    options: {broadcast: [row, column, scalar]}
    shapes:
      - {rows: 1..64, cols: [3, 64, 1234]}
    tune_at: *end
  - op: *others
    dtypes: [bfloat16]
    options: {broadcast: [row, column, scalar]}
    shapes: *shapes
    tune_at: *end

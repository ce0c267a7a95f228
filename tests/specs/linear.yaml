kernels:
  - op: [linear, gated_linear]
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..70, n: 200, k: 1096}
      - {rows: 1..3, n: 1, k: 1}
    tune_at: {rows: [1, 16]}
  - op: [linear, gated_linear]
    dtypes: [float16, float32]
    shapes: {rows: 1..19, n: 37, k: 75}
    tune_at: {rows: 19}
  - op: [linear, gated_linear]
    dtypes: [float16]
    shapes: {rows: 1..33, n: 131, k: 512}
    tune_at: {rows: 33}

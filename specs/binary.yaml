version: 1
kernels:
  - op: [sub, mul, div, pow, maximum, minimum]
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..8192, cols: 4096}
    tune_at: {rows: [16, 1024, 8192]}
  - op: [add, sub, mul, div, pow, maximum, minimum]
    dtypes: [bfloat16]
    options: {broadcast: [row, column, scalar]}
    shapes:
      - {rows: 1..8192, cols: 4096}
    tune_at: {rows: [16, 1024, 8192]}

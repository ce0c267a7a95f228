version: 1
plugins: ["my_op"]
kernels:
  - op: "my_op"
    dtypes: [bfloat16, float32]
    shapes:
      - {rows: 1..1024, cols: 4096}
    tune_at: {rows: [1, 32]}

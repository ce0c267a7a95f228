kernels:
  - op: sigmoid_gate
    dtypes: [bfloat16, float32]
    shapes: {rows: 1..48, cols: 256}
    tune_at: &end {rows: 48}
  - op: sigmoid_gate
    dtypes: [float16]
    options: {gate: row}
    shapes: {rows: 1..48, cols: 1236}
    tune_at: *end

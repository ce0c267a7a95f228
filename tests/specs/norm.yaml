kernels:
  - op: [rms_norm, fused_add_rms_norm]
    dtypes: [float16, bfloat16, float32]
    shapes:
      - {rows: 1..37, cols: 1024}
    tune_at: &end {rows: 37}
  # Several rows to a warp, narrow vectors with a tail, and a row that is read twice.
  - op: [rms_norm, fused_add_rms_norm]
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..37, cols: [96, 1234, 33000]}
    tune_at: *end
  - op: gated_rms_norm
    dtypes: [bfloat16, float32]
    shapes: {rows: 1..96, cols: 128}
    tune_at: {rows: 96}
  # A row that is read twice.
  - op: gated_rms_norm
    dtypes: [float16]
    shapes: {rows: 1..3, cols: 33000}
    tune_at: {rows: 3}

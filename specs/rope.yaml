version: 1
kernels:
  - op: rope
    dtypes: [float16, bfloat16, float32]
    options: {is_neox: [true, false]}
    shapes:
      - {seq_len: 1..8192, head_dim: [64, 128]}
    tune_at: {seq_len: [256, 2048, 4096, 8192]}

version: 1
kernels:
  - op: grouped_gemm
    dtypes: [float16, bfloat16]
    options: {layout: [nt, nn, tn, tt]}
    shapes:
      - {rows: 1..16384, groups: 4, n: 4864, k: 4096}
    tune_at: {rows: [16, 64, 256, 512, 1024, 2048, 4096, 16384]}

kernels:
  - op: grouped_gemm
    dtypes: [float16, bfloat16]
    options: {layout: [nt, nn, tn, tt]}
    shapes:
      - {rows: 1..400, groups: 3, n: 328, k: 200}
    tune_at: {rows: [16]}
  - op: grouped_gemm
    dtypes: [float16]
    options: {layout: [nt, nn, tn, tt]}
    shapes:
      - {rows: 1..150, groups: 2, n: 36, k: 42}
    tune_at: {rows: 150}
  - op: grouped_gemm
    dtypes: [bfloat16]
    options: {layout: tt}
    shapes:
      - {rows: 1..21, groups: 1, n: 1, k: 1}
    tune_at: {rows: 21}

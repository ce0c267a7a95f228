version: 1
kernels:
  - op: grouped_gemm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..65536, groups: 128, n: 1536, k: 2048}
      - {rows: 1..65536, groups: 128, n: 2048, k: 768}
    tune_at: {rows: [8, 64, 512, 2048, 4096, 8192, 16384, 32768, 65536]}
  - op: grouped_gemm
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..16384, groups: 8, n: 14336, k: 4096}
    tune_at: {rows: [8, 64, 256, 512, 1024, 2048, 4096, 16384]}

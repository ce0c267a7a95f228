# The four products of a layer of Qwen3-8B in FP8, as a server with its own layers would call them. Gate and up are one.
version: 1
kernels:
  - op: linear_fp8
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: [4096, 6144, 24576], k: 4096}
      - {rows: 1..64, n: 4096, k: 12288}
    tune_at: {rows: [1, 8, 16, 32, 64]}
  - op: gemm_fp8
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..8192, n: [4096, 6144, 24576], k: 4096}
      - {rows: 1..8192, n: 4096, k: 12288}
    tune_at: {rows: [64, 128, 256, 512, 1024, 4096]}
  - op: quantize_fp8
    dtypes: [bfloat16]
    shapes: {rows: 1..8192, cols: [4096, 12288]}
    tune_at: {rows: [1, 64, 512, 8192]}

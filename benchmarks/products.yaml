# The four products of a layer of Llama-3-8B and of Llama-3.2-1B, with gate and up as one plain product.
version: 1
kernels:
  - op: linear
    dtypes: [bfloat16]
    shapes:
      - {rows: 1..64, n: [4096, 6144, 28672], k: 4096}
      - {rows: 1..64, n: 4096, k: 14336}
      - {rows: 1..64, n: [2048, 3072, 16384], k: 2048}
      - {rows: 1..64, n: 2048, k: 8192}
    tune_at: {rows: [1, 8, 16, 32, 64]}

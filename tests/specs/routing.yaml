kernels:
  - op: topk_softmax
    dtypes: [bfloat16, float32]
    shapes: {tokens: 1..37, experts: 128, top_k: 8}
    tune_at: &end {tokens: 37}
  # Two vectors to a thread.
  - op: topk_softmax
    dtypes: [bfloat16]
    shapes: {tokens: 1..37, experts: 512, top_k: 10}
    tune_at: *end
  # A row that ends within a warp, and more choices than a warp has threads.
  - op: topk_softmax
    dtypes: [float16]
    shapes: {tokens: 1..37, experts: 70, top_k: 70}
    tune_at: *end

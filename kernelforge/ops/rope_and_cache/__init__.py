"""Rotary position embeddings, with the norms before them and the write to a paged KV cache after them."""

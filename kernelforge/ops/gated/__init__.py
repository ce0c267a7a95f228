"""Gated activations, as the MLP of a transformer has them."""

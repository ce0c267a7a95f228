"""Attention of one new token for each sequence, over a paged cache."""

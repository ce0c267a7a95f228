"""Elementwise ops of two tensors."""

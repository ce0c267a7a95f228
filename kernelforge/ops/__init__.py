"""The built-in ops, and the helpers that their kernels share. Each folder here that has an `op.py` is a family."""

"""A spec's `jit` entries: an existing TileLang function as an op. Only entry.py can be imported without TileLang."""

"""An output gate, as attention and shared experts have it."""

"""Where programs come from: op declarations, their loader and its checks."""

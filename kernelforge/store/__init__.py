"""The cache on disk. Nothing here knows an op or a compiler."""

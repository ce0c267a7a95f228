"""The op that `kernelforge new` copies."""

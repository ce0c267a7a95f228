"""What a plugin's `reference.py` imports, beside torch."""

from kernelforge.frontend.reference import Inputs, Peer, Reference, Workload, compiled_peer, normal

__all__ = ["Inputs", "Peer", "Reference", "Workload", "compiled_peer", "normal"]

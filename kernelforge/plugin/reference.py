"""What a plugin's `reference.py` imports, beside torch."""

from kernelforge.frontend.checks import Call, Check, WrongResultError, within
from kernelforge.frontend.number_formats import pack_fp4, unpack_fp4, widen
from kernelforge.frontend.reference import Inputs, Peer, Reference, Workload, compiled_peer, normal

__all__ = [
    "Call",
    "Check",
    "Inputs",
    "Peer",
    "Reference",
    "Workload",
    "WrongResultError",
    "compiled_peer",
    "normal",
    "pack_fp4",
    "unpack_fp4",
    "widen",
    "within",
]

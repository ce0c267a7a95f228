"""An op's call as typed data. A release carries it, so the runtime needs none of the op's code.

This imports neither torch nor TileLang.
"""

from kernelforge.signature.call import RESERVED_NAMES, Signature, Violation
from kernelforge.signature.dtypes import DTYPES, ITEM_BYTES, DType
from kernelforge.signature.parameters import Dim, Form, Keyword, Scalar, Tensor

__all__ = [
    "DTYPES",
    "ITEM_BYTES",
    "RESERVED_NAMES",
    "DType",
    "Dim",
    "Form",
    "Keyword",
    "Scalar",
    "Signature",
    "Tensor",
    "Violation",
]

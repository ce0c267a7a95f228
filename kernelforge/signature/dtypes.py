"""The one table of dtypes: every one that both torch and TileLang have, under torch's name."""

from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str
    kind: Literal["float", "int", "uint", "bool"]
    #: DLPack's code for its kind of number.
    code: int
    #: Of one number.
    bits: int
    #: How many numbers one of torch's elements holds.
    lanes: int = 1
    #: TileLang's other names for it.
    aliases: tuple[str, ...] = ()
    #: For a packed dtype, TileLang's name for one of its numbers. A kernel may count those along the last axis.
    unpacked: str | None = None

    @property
    def item_bytes(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def integers(self) -> range:
        """The values of an integer dtype."""
        lowest = -(2 ** (self.bits - 1)) if self.kind == "int" else 0
        return range(lowest, lowest + 2**self.bits)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float16", "float", 2, 16),
        DType("bfloat16", "float", 4, 16),
        DType("float32", "float", 2, 32),
        DType("float64", "float", 2, 64),
        DType("float8_e4m3fn", "float", 10, 8, aliases=("float8_e4m3",)),
        DType("float8_e4m3fnuz", "float", 11, 8),
        DType("float8_e5m2", "float", 12, 8),
        DType("float8_e5m2fnuz", "float", 13, 8),
        DType("float8_e8m0fnu", "float", 14, 8),
        DType("float4_e2m1fn_x2", "float", 17, 4, lanes=2, aliases=("float4_e2m1fnx2",), unpacked="float4_e2m1fn"),
        *(DType(f"int{bits}", "int", 0, bits) for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", "uint", 1, bits) for bits in (8, 16, 32, 64)),
        DType("bool", "bool", 6, 8),
    )
}
ITEM_BYTES = {name: dtype.item_bytes for name, dtype in DTYPES.items()}
#: Those that a scalar can have. A call cannot carry an integer past int64.
SCALAR_DTYPES = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "bool")

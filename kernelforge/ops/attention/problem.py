"""What the GPU's and the CPU's kernels share: their parameters, and which tokens a sequence attends to."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, size, strided
from kernelforge.ops.attention.op import padded_head

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

#: Below every finite score, and itself finite, so that subtracting it from another never gives NaN.
LOWEST = -3.4028234663852886e38


class Problem:
    def __init__(self, kernel: "Kernel") -> None:
        family, options = kernel.family, dict(kernel.family.options)
        self.dtype, self._any_strides = family.dtype, kernel.config.strategy != "split"
        self.q_heads, self.kv_heads = family.size("q_heads"), family.size("kv_heads")
        self.head_size, self.page_size = family.size("head_size"), family.size("page_size")
        self.padded_size = padded_head(self.head_size)
        #: The query heads that share a key head.
        self.ratio = self.q_heads // self.kv_heads
        self.batch, self.pages, self.table_width = size("batch"), size("pages"), size("table_width")

        heads = self.batch, self.q_heads, self.head_size
        cache = self.pages, self.page_size, self.kv_heads, self.head_size
        self.query, self.o = self._heads("query", heads), self._heads("o", heads)
        self.key_cache, self.value_cache = self._heads("key_cache", cache), self._heads("value_cache", cache)
        self.block_table = strided(
            "block_table", (self.batch, self.table_width), options.get("table_dtype", "int32"), 2
        )
        self.seq_lens = strided("seq_lens", (self.batch,), options.get("length_dtype", "int32"), 1)

    def _heads(self, name: str, shape: tuple[Expr, ...]) -> Buffer:
        return strided(name, shape, self.dtype, len(shape) if self._any_strides else len(shape) - 1)

    def end(self, length: Expr) -> Expr:
        """Where a sequence ends: at its length, but inside its row of the table."""
        return T.min(T.max(T.cast(length, "int64"), 0), self.table_width * self.page_size)

    def begin(self, end: Expr, window: Expr) -> Expr:
        return T.max(end - T.Select(window > 0, T.cast(window, end.dtype), end), 0)

    def has_page(self, page: Expr) -> Expr:
        return (page >= 0) & (page < self.pages)

    def scale(self, given: Expr, is_none: Expr) -> Expr:
        return T.Select(is_none, T.float32(self.head_size**-0.5), given)

"""What the GPU's and the CPU's kernels share: the sizes and tensors of both ops."""

from typing import TYPE_CHECKING

from kernelforge.frontend.dsl import Buffer, Expr, size, strided

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

Index = tuple[Expr, ...]


class Problem:
    """Heads whose first `2 * half` elements are rotated in pairs, and a table of angles."""

    def __init__(self, kernel: "Kernel") -> None:
        self.options, self.sizes = dict(kernel.family.options), dict(kernel.family.dims)
        self.dtype, self.is_neox = kernel.family.dtype, self.options.get("is_neox") != "false"
        self.table_dtype = self.options.get("table_dtype", self.dtype)
        self._any_strides = kernel.config.strategy != "vectors"
        self.half = self.sizes["head_dim" if kernel.family.op == "rope" else "rotary_dim"] // 2
        self.table_rows = size("table_rows")
        self.table = self.tensor("table", (self.table_rows, 2 * self.half), self.table_dtype)

    def tensor(self, name: str, shape: Index, dtype: str | None = None) -> Buffer:
        return strided(name, shape, dtype or self.dtype, len(shape) if self._any_strides else len(shape) - 1)


class OutOfPlace:
    """The sizes and tensor parameters of rope."""

    def __init__(self, r: Problem) -> None:
        self.shape = size("batch"), size("seq_len"), r.sizes["heads"], r.sizes["head_dim"]
        self.x, self.y = (r.tensor(name, self.shape) for name in ("x", "y"))


class InPlace:
    """The sizes and tensor parameters of rotary_embedding. Its tokens are `outer` runs of `inner`."""

    def __init__(self, r: Problem) -> None:
        self.outer, self.inner = size("outer"), size("inner")
        self.q_heads, self.heads = r.sizes["q_heads"], r.sizes["q_heads"] + r.sizes["kv_heads"]
        #: Either kv_heads, or 0 in a call without a key.
        self.key_heads = size("key_heads")
        self.positions = strided("positions", (self.outer, self.inner), r.options.get("position_dtype", "int64"), 2)
        self.query = r.tensor("query", (self.outer, self.inner, self.q_heads, r.sizes["head_size"]))
        # An absent key is not cut into the same runs.
        self.key = r.tensor("key", (size("key_outer"), size("key_inner"), self.key_heads, r.sizes["head_size"]))

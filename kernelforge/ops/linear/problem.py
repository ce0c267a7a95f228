"""What the kernels of all targets share: their parameters, and how a sum becomes a result."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided, wide
from kernelforge.ops.by_hand import gated
from kernelforge.ops.hardware import LINE
from kernelforge.ops.linear.configs import parts_of

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


class Problem:
    """A family's sizes and tensors. Only the kernel for views takes any strides, and rows in several runs."""

    def __init__(self, kernel: "Kernel") -> None:
        family, self.is_view = kernel.family, kernel.config.strategy == "strided"
        self.dtype, self.parts, self.n, self.k = family.dtype, parts_of(family), family.size("n"), family.size("k")
        self.outer, self.inner = size("outer") if self.is_view else 1, size("inner")
        self.rows = self.outer * self.inner
        #: Either n, or 0 in a call without a bias.
        self.bias_size = size("bias_size")

    def _tensor(self, name: str, *shape: Expr) -> Buffer:
        return strided(name, shape, self.dtype, len(shape) if self.is_view else len(shape) - 1)

    def row(self, number: Expr) -> tuple[Expr, Expr]:
        """A row's place on the first two axes of x and y."""
        number = T.cast(number, "int64")
        return (T.truncdiv(number, self.inner), T.truncmod(number, self.inner)) if self.is_view else (0, number)

    def weight_row(self, left: Expr, block_n: int, number: Expr) -> Expr:
        """A block's rows of the weight: `block_n` of each part. Past the last column, it takes that one again."""
        return number // block_n * T.int64(self.n) + T.min(left + number % block_n, self.n - 1)

    @T.inline
    def prefetch(self, weight: Buffer, left: Expr, block_n: int, first: Expr, depth: int, threads: int) -> None:
        """Warm L2 with `depth` elements of each of a block's rows, while the previous kernel is still at work."""
        lines = -(-depth // LINE)
        for turn in T.serial(-(-self.parts * block_n * lines // threads)):
            at = turn * threads + T.get_thread_binding()
            if at < self.parts * block_n * lines and first + at % lines * LINE < self.k:
                row = self.weight_row(left, block_n, at // lines)
                T.prefetch_l2(weight[row, T.cast(first + at % lines * LINE, "int64")])

    @T.inline
    def prefetch_bias(self, bias: Buffer | None, left: Expr, block_n: int) -> None:
        if bias is not None:
            at = T.get_thread_binding() * 16
            if at < block_n and left + at < self.bias_size:
                T.prefetch_l2(bias[left + at])

    def result(self, sums: Sequence[Expr], bias: Buffer | None, column: Expr) -> Expr:
        """`sums` has the product with each part of the weight."""
        if bias is None:
            return T.cast(gated(*sums), self.dtype)
        with_bias = sums[0] + wide(bias[T.cast(column, "int64")])
        return T.cast(T.if_then_else(self.bias_size > 0, with_bias, sums[0]), self.dtype)

    def function(self, body: Callable[..., None], pass_configs: dict[str, bool]) -> PrimFunc:
        """The op's function around a macro of its parameters. gated_linear passes None for the bias."""
        x_, y_ = self._tensor("x", self.outer, self.inner, self.k), self._tensor("y", self.outer, self.inner, self.n)
        weight_, bias_ = self._tensor("weight", self.parts * self.n, self.k), self._tensor("bias", self.bias_size)

        if self.parts == 2:

            @T.prim_func
            def gated_linear(x: x_, weight: weight_, y: y_, processors: T.int32) -> None:
                T.annotate_pass_configs(pass_configs)
                body(x, weight, None, y, processors)

            return gated_linear

        @T.prim_func
        def linear(x: x_, weight: weight_, bias: bias_, y: y_, processors: T.int32) -> None:
            T.annotate_pass_configs(pass_configs)
            body(x, weight, bias, y, processors)

        return linear

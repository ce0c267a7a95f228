"""A sum times a scale of a and one of b, where the product of the scales may not fit float32 and the result does."""

import tilelang.language as T

from kernelforge.frontend.dsl import Expr

_LEAST_NORMAL, _LARGEST = 2.0**-126, 2.0**128 - 2.0**104


def factors(a_scale: Expr, b_scale: Expr) -> tuple[Expr, Expr]:
    """What to multiply a sum by, in this order: 1 and the product if that is right, else the larger and the smaller.

    Where the product overflows, both scales are above 1. Where it underflows, the larger is below 2^23. So the first
    step leaves float32's range only if the result does.
    """
    product, a_is_larger = a_scale * b_scale, T.abs(a_scale) > T.abs(b_scale)
    larger, smaller = T.Select(a_is_larger, a_scale, b_scale), T.Select(a_is_larger, b_scale, a_scale)
    out_of_range = T.Or(T.abs(product) < T.float32(_LEAST_NORMAL), T.abs(product) > T.float32(_LARGEST))
    apart = T.And(out_of_range, smaller != 0)
    return T.Select(apart, larger, T.float32(1)), T.Select(apart, smaller, product)

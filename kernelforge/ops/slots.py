"""TileLang helpers for kernels whose rows each own a slot of a pool."""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr


def is_in_pool(slot: Expr, pool_size: Expr) -> Expr:
    """Any other slot is padding."""
    return T.And(slot >= 0, slot < pool_size)


def slot_of(slots: Buffer, row: Expr) -> Expr:
    return T.cast(slots[row], "int64")


def guess_slot(slots: Buffer, row: Expr) -> Expr:
    """A row's slot before the wait for the previous kernel, which may yet change it."""
    return T.cast(T.atomic_load(slots[row], "relaxed"), "int64")


@T.macro
def slot_after_loads(slots: Buffer, row: Expr) -> Expr:
    """A row's slot, loaded after all that the warp has asked for so far, and in flight together with that.

    If the slot came first, nvcc would move some of the other loads behind the wait for it.
    """
    T.sync_warp()
    slot = T.alloc_var("int64", slot_of(slots, row))
    return slot

"""The alignment that the launcher asks of a tensor, where the kernel tests the address itself."""

import pytest
from tilelang import tvm

from kernelforge.compiler import analysis

tirx = tvm.tirx
X, OTHER = (tirx.decl_buffer((64,), "float32", name=name) for name in ("x", "other"))
NOTHING = tirx.Evaluate(0)


def is_aligned(mask, buffer=X, at=0):
    address = tirx.reinterpret("uint64", tirx.address_of(buffer[at]))
    return tirx.EQ(tirx.bitwise_and(address, tirx.const(mask, "uint64")), tirx.const(0, "uint64"))


def copy(floats):
    into, source = OTHER.access_ptr("w", extent=floats), X.access_ptr("r", extent=floats)
    return tirx.Evaluate(tirx.call_intrin("handle", tvm.ir.Op.get("tl.ptx_cp_async"), into, source, floats))


def asked_of(body):
    return analysis.alignment(tirx.PrimFunc([X.data, OTHER.data], body), X.data)


@pytest.mark.parametrize("condition", [is_aligned(7), is_aligned(15), tirx.And(OTHER[0] > 0, is_aligned(7))], ids=str)
def test_a_copy_under_the_kernels_own_test_asks_for_nothing_more(condition):
    assert asked_of(tirx.IfThenElse(condition, copy(2), copy(1))) == 4


UNTESTED = {
    "wider than the test": tirx.IfThenElse(is_aligned(7), copy(4), None),
    "other bits": tirx.IfThenElse(is_aligned(8), copy(2), None),
    "another tensor": tirx.IfThenElse(is_aligned(7, OTHER), copy(2), None),
    "another element": tirx.IfThenElse(is_aligned(7, at=1), copy(2), None),
    "one of two conditions": tirx.IfThenElse(tirx.Or(OTHER[0] > 0, is_aligned(7)), copy(2), None),
    "the other branch": tirx.IfThenElse(is_aligned(7), NOTHING, copy(2)),
    "after the branch": tirx.SeqStmt([tirx.IfThenElse(is_aligned(7), copy(2), None), copy(2)]),
}


@pytest.mark.parametrize("case", UNTESTED)
def test_a_copy_that_the_test_does_not_cover_needs_the_launchers_check(case):
    assert asked_of(UNTESTED[case]) == 16

from kernelforge.frontend.loader import known_ops
from kernelforge.signature import Dim, Form, Tensor
from kernelforge.signature.binding import explain, fit


def test_a_violation_blames_only_the_tensor_that_gave_its_dimension():
    """The name of one dimension ends with that of the other."""
    signature = known_ops()["add"].signature._replace(dims=(Dim("k"), Dim("dim_k", multiple=2)))
    form = Form("float32", (), (Tensor("float32", ("k",)), Tensor("float32", ("dim_k",))))
    misfit = fit(signature, form, {0: ("a", [4]), 1: ("b", [3])}, {})
    assert explain([misfit]) == "b has shape [3], but dim_k=3 must be a multiple of 2"

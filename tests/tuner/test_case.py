"""The checks of one key, with torch standing in for kernels that go wrong in ways that are hard to compile."""

import itertools

import pytest
import torch

from kernelforge.frontend.loader import known_ops
from kernelforge.tuner.case import Case, StrayWriteError
from kernelforge.tuner.check import WrongResultError, compare
from tests.helpers import key_of, keywords_at


def case_of(op, device):
    key, declared = key_of(op), known_ops()[op]

    def right(inputs, outputs):
        arguments, keywords = declared.signature.arrange(inputs, keywords_at(key))
        result = declared.reference().compute(*arguments, **keywords)
        for output in outputs:
            output.copy_(result)

    return Case(declared, key, torch.device(device)), right


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@pytest.mark.parametrize(
    ("op", "stray", "where"),
    [
        ("add", lambda inputs, outputs: inputs[1].view(-1)[3:4], "in or around the input b"),
        ("add", lambda inputs, outputs: beside(outputs[0], -1000), "outside y"),
        ("rotary_embedding", lambda inputs, outputs: beside(inputs[1], inputs[1].shape[1]), "outside query"),
    ],
    ids=["an input", "before an output", "between rows"],
)
def test_a_stray_write_is_found_and_undone(device, op, stray, where):
    case, right = case_of(op, device)
    with pytest.raises(StrayWriteError, match=where):
        case.check(lambda *tensors: (right(*tensors), stray(*tensors).fill_(7)))
    assert case.check(right) <= 1


def test_a_copy_from_past_an_input_to_past_an_output_is_found(device):
    case, right = case_of("add", device)

    def overrun(inputs, outputs):
        right(inputs, outputs)
        beside(outputs[0], outputs[0].numel()).copy_(beside(inputs[0], inputs[0].numel()))

    with pytest.raises(StrayWriteError):
        case.check(overrun)


def test_one_bit_in_three_calls_of_a_hundred_is_found(device):
    (case, right), calls = case_of("add", device), itertools.count(1)

    def racy(inputs, outputs):
        right(inputs, outputs)
        outputs[0].view(-1).view(torch.uint8)[0] ^= next(calls) % 33 == 0

    with pytest.raises(WrongResultError, match="run 33 differs from the first in 1 of"):
        case.check(racy, 200)


def test_integers_must_be_equal():
    want = torch.tensor([2**60, 5])
    assert compare("y", want.clone(), want) == 0
    with pytest.raises(WrongResultError, match="1 of 2 elements"):
        compare("y", want + torch.tensor([1, 0]), want)

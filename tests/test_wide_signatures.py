"""Every dtype, typed scalars, sizes that are expressions, and many of each, through a real library."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelforge
from kernelforge import ArgumentError
from kernelforge.signature.dtypes import DTYPES
from tests.helpers import PLUGINS, build, cli_json, write_spec
from tests.plugins.variety.op import MANY, SIZES, WHOLE_NUMBERS

REVERSE = f"op: reverse, dtypes: [{', '.join(DTYPES)}], shapes: {{n: 1..9}}, tune_at: {{n: 9}}"
ENTRIES = [
    REVERSE,
    "op: echo, dtypes: int64, shapes: {n: 1}",
    "op: sized, dtypes: int64, shapes: {n: 1..12, m: 1..12}",
    f"op: many, dtypes: int64, shapes: {{d0: 1..4, {', '.join(f'd{at}: {at + 1}' for at in range(1, MANY))}}}",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("variety")
    build(folder / "cache", write_spec(folder, "variety", *ENTRIES, plugin="variety"), target=target)
    return folder


@pytest.fixture(scope="module")
def kernels(folder):
    return kernelforge.load(folder / "cache")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_each_dtype_is_read_and_written(kernels, device, dtype):
    raw = torch.randint(2 if dtype == "bool" else 100, (7, DTYPES[dtype].item_bytes), dtype=torch.uint8, device=device)
    y = kernels.reverse(raw.flatten().view(getattr(torch, dtype)))
    assert (y.dtype, y.shape) == (getattr(torch, dtype), (7,))
    assert torch.equal(y.view(torch.uint8), raw.flip(0).flatten())


@pytest.mark.slow
def test_they_compile_for_gpus(cache, tmp_path):
    build(cache, write_spec(tmp_path, "variety", *ENTRIES, plugin="variety"), target="sm_90a")
    built = cli_json("ls", "--cache", cache)["variants"]
    assert {row["dtype"] for row in built if row["op"] == "reverse"} == DTYPES.keys()


@pytest.mark.slow
def test_the_tuner_checks_each_dtype(target, cache, tmp_path):
    spec = write_spec(tmp_path, "reverse", REVERSE, plugin="variety")
    points = cli_json("tune", spec, "--target", target, "--cache", cache)["points"]
    assert {point["dtype"]: point["rejected"] for point in points} == {dtype: [] for dtype in DTYPES}
    verify = ("verify", "--numerics", "--target", target, "--cache", cache, "--plugin", PLUGINS / "variety")
    assert cli_json(*verify)["numerics"]["kernels"] == len(DTYPES)


@pytest.mark.parametrize("dtype", WHOLE_NUMBERS)
def test_a_scalar_takes_its_whole_range_and_nothing_else(kernels, device, dtype):
    def echo(value):
        x = torch.zeros(1, dtype=torch.int64, device=device)
        return kernels.echo(x, **{f"as_{dtype}": value})[WHOLE_NUMBERS.index(dtype)].item()

    if dtype == "bool":
        right, default, wrong = [True, False, numpy.True_], False, [0, 1, 1.0]
    else:
        values = DTYPES[dtype].integers
        right, default = [values[0], values[-1], 0, numpy.int64(3), *([-1] if -1 in values else [])], 7
        wrong = [values[0] - 1, values[-1] + 1, 2**70, 1.0, True, "1", torch.tensor(1)]
    assert [echo(value) for value in [*right, None]] == [*right, default]
    for value in wrong:
        with pytest.raises(ArgumentError, match=f"echo: as_{dtype} .*must be"):
            echo(value)


def size_of(name, n, m):
    return eval(SIZES[name], {"n": n, "m": m, "ceildiv": lambda a, b: -(-a // b)})


@given(n=st.integers(1, 12), m=st.integers(1, 12), spoiled=st.sampled_from("abc"), error=st.integers(-1, 1))
def test_the_library_checks_an_expression_as_python_computes_it(kernels, device, n, m, spoiled, error):
    sizes = {name: size_of(name, n, m) for name in "abc"}
    sizes[spoiled] += error
    x, *rest = (torch.ones(shape, dtype=torch.int64, device=device) for shape in [(n, m), *sizes.values()])
    if error:
        with pytest.raises(ArgumentError, match=rf"{spoiled} has shape .* is {size_of(spoiled, n, m)} at n={n}"):
            kernels.sized(x, *rest)
    else:
        assert kernels.sized(x, *rest).tolist() == list(range(1, 1 + size_of("y", n, m)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_op_with_32_inputs_scalars_and_dimensions(kernels, device, is_compiled):
    tensors = [torch.arange(at + 1, device=device) + 5 for at in range(MANY)]
    many = torch.compile(kernels.many, fullgraph=True, backend="aot_eager") if is_compiled else kernels.many
    assert many(*tensors, *range(-1, MANY - 1)).tolist() == [(at + 5) * (at - 1) for at in range(MANY)]
    assert not kernels.supports("many", *tensors[:-1], tensors[0], *range(MANY))

"""Specs, and the commands that read and write them, for ops of any dtype, typed scalars and sizes that are derived."""

import dataclasses
import json

import jsonschema
import pytest
import yaml

from kernelforge import SpecError
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Config, Span, Variant
from kernelforge.progress import Progress
from kernelforge.signature import DTYPES, Dim, Scalar, Tensor
from kernelforge.spec import read_spec
from kernelforge.spec.coverage import gaps
from kernelforge.targets import CPU, TARGETS
from tests.helpers import cli, cli_json, write_spec
from tests.test_coverage import release_of
from tests.test_suggest import line, read_back, write_log

ROWS = Dim("rows", ranged=True)


@pytest.fixture
def declare(monkeypatch):
    """Adds a built-in op `cast`, whose output has some sizes, and which has no kernels for cpu."""

    def declared(dims=(ROWS,), sizes=None, **fields):
        names = tuple(dim.name for dim in dims)
        op = Op(
            name="cast",
            summary="A cast.",
            dims=dims,
            dtypes=tuple(DTYPES),
            inputs=("x",),
            outputs=("y",),
            tensors=lambda dtype, options: {"x": Tensor(dtype, names), "y": Tensor("uint8", sizes or names)},
            strategies=("plain",),
            configs=lambda family, target: [Config.of("plain")] if target.is_cuda else [],
            flops=lambda key: 0,
            **fields,
        )
        monkeypatch.setitem(known_ops(), "cast", op)
        return op

    return declared


@pytest.fixture
def read(tmp_path):
    def from_entry(shapes="rows: 1", dtypes="int8", more=""):
        return read_spec(write_spec(tmp_path, "model", f"op: cast, dtypes: {dtypes}, shapes: {{{shapes}}}, {more}"))

    return from_entry


@pytest.fixture
def suggested(tmp_path):
    """The variants that `suggest` gives for some misses, read back from its spec, and what it left out."""

    def from_misses(*misses):
        document = cli_json("suggest", write_log(tmp_path / "log", *(line("cast", "bool", **each) for each in misses)))
        return [str(each.variant) for each in read_back(document["spec"], tmp_path).requests], document["left_out"]

    return from_misses


def test_every_dtype_can_be_named_as_torch_names_it(declare, read):
    declare()
    for spell in (str, "torch.{}".format, str.upper):
        spec = read(dtypes=f"[{', '.join(map(spell, DTYPES))}]")
        assert {request.variant.dtype for request in spec.requests} == DTYPES.keys()
    assert read(dtypes="[fp64, double, torch.double]") == read(dtypes="float64")


@pytest.mark.parametrize("name", ["fp8", "float8", "e4m3", "float8_e4m3", "fp4", "int", "int4"])
def test_a_name_that_could_mean_several_dtypes_is_refused_with_the_choices(declare, read, name):
    declare()
    with pytest.raises(SpecError, match=f'model.yaml:2: cast has no dtype "{name}".*float8_e4m3fn, float8_e4m3fnuz'):
        read(dtypes=name)


def test_an_options_own_value_wins_over_a_dtypes_short_name(declare, read):
    declare(options={"buffers": ("single", "double")})
    assert read(more="options: {buffers: Double}").requests[0].variant.options == (("buffers", "double"),)


@pytest.mark.parametrize(
    ("size", "good", "bad", "reason"),
    [
        ("rows - 4", "rows: 4..9, k: 1", "rows: 3..9, k: 1", "is negative at rows=3"),
        ("8 - rows", "rows: 1..8, k: 1", "rows: 1..9, k: 1", "is negative at rows=9"),
        ("rows - k", "rows: 4..9, k: 1..4", "rows: 1..9, k: 1..4", "is negative at rows=1, k=4"),
        ("rows // (k // 128)", "rows: 1, k: 128", "rows: 1, k: [128, 64]", "divides by 0 at rows=1, k=64"),
    ],
)
def test_a_size_that_no_tensor_can_have_is_an_error_with_its_line(declare, read, tmp_path, size, good, bad, reason):
    declare((ROWS, Dim("k", ranged=True)), (size,))
    assert read(good).requests
    with pytest.raises(SpecError) as error:
        read(bad)
    assert str(error.value) == f"{tmp_path / 'model.yaml'}:2: cast's size {size} {reason}"


def test_sizes_that_the_op_rules_out_do_not_count_against_a_range(declare, read):
    declare((ROWS, Dim("k", ranged=True, at_most="rows")), ("rows - k",))
    assert read("rows: 1..9, k: 1..4").requests
    declare((ROWS._replace(multiple=8),), ("64 // (rows // 8)",))
    assert read("rows: 1..64").requests


def test_a_range_of_multiples_is_tuned_only_at_multiples(declare, read):
    declare((ROWS._replace(multiple=6),))
    assert read("rows: 1..60").requests[0].points == ((6, 12, 24, 48, 60),)
    assert read("rows: 1..60", more="tune_at: {rows: [1, 6, 20, 59]}").requests[0].points == ((6, 24, 60),)
    with pytest.raises(SpecError, match="rows=64 must be a multiple of 6"):
        read("rows: 1..64")


def test_sizes_between_multiples_are_no_gap(declare):
    declare((ROWS._replace(multiple=8),))

    def rows(lo, hi):
        return Variant("cast", "int8", (), (("rows", Span(lo, hi)),))

    release = release_of([rows(8, 16), rows(24, 32)], "cast")
    assert gaps([rows(1, 40)], known_ops(), release, CPU) == [rows(33, 40)]


@pytest.mark.parametrize(
    ("multiple", "size", "wanted"),
    [
        (3, "rows", "3..18"),
        (1, "rows - 4", "6..9"),
        (1, "12 - rows", "6..9"),
    ],
)
def test_a_suggested_range_is_one_that_a_spec_can_give(declare, suggested, multiple, size, wanted):
    declare((ROWS._replace(multiple=multiple),), (size,))
    assert suggested({"rows": 6}, {"rows": 9}) == ([f"bool rows={wanted}"], [])


def test_misses_that_share_no_range_are_kept_as_they_were_and_an_impossible_one_is_named(declare, suggested):
    declare((ROWS, Dim("k", ranged=True)), ("rows - k",))
    variants, (left_out,) = suggested(*({"rows": n, "k": n} for n in range(1, 5)), {"rows": 1, "k": 2})
    assert variants == [f"bool rows={n} k={n}" for n in range(1, 5)]
    assert left_out.endswith("log:5: no spec can serve it, since cast's size rows - k is negative at rows=1, k=2")


def test_an_empty_call_is_served_by_the_least_multiple(declare, suggested):
    declare((ROWS._replace(multiple=8),))
    assert suggested({"rows": 0}) == (["bool rows=8"], [])


def test_an_op_of_32_dimensions_is_suggested_checked_and_in_the_schema(declare, suggested, tmp_path):
    dims = tuple(Dim(f"d{n}", ranged=True) for n in range(32))
    declare(dims, ("d0 + d31 - 2",))
    sizes = {dim.name: 2 for dim in dims}
    (variant,), _ = suggested(sizes)
    assert variant.startswith("bool d0=1..2 d1=2 ")
    spec = tmp_path / "suggested.yaml"
    assert cli_json("check", spec)["specs"][0]["points"] == 2
    jsonschema.Draft7Validator(cli_json("schema")).validate(yaml.safe_load(spec.read_text()))

    spec = write_spec(tmp_path, "wide", f"op: cast, dtypes: bool, shapes: {dict.fromkeys(sizes, '1..2')}")
    assert "over the limit of 1,000,000 tuning points" in cli("check", spec, status=2).stderr


def test_ops_shows_required_and_typed_scalars_and_multiples(declare):
    declare((ROWS._replace(multiple=8),), scalars={"window": Scalar("int32"), "causal": Scalar("bool", False)})
    listing = cli("ops").stdout
    assert "cast(x, window, *, causal=False) -> y" in listing
    assert "window (int32), causal (bool)" in listing
    assert "rows (may be a range, of multiples of 8)" in listing
    (listed,) = [op for op in cli_json("ops")["ops"] if op["name"] == "cast"]
    assert listed["scalars"] == {"window": "int32", "causal": "bool"}


def test_a_built_in_op_is_left_out_on_a_target_that_it_lacks(declare, read, cache):
    declare()
    spec, notices, progress = read("rows: [1, 2]"), [], Progress()
    progress.notice = notices.append
    assert (spec.on(TARGETS["sm_90a"], progress), notices) == (spec, [])
    assert not spec.on(CPU, progress).requests
    assert notices == ["cast has no cpu kernels for int8 rows=1 and 1 more, so such calls will miss"]
    assert "nothing to build" in cli("build", spec.path, "--target", "cpu", "--cache", cache, status=1).stderr


def test_a_models_op_that_lacks_its_dtype_is_left_out_and_named(tmp_path, monkeypatch):
    narrow = dataclasses.replace(known_ops()["silu_and_mul"], dtypes=("float16", "bfloat16"))
    monkeypatch.setitem(known_ops(), "silu_and_mul", narrow)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "float32"}))
    document = cli_json("suggest", "--model", tmp_path)
    assert "silu_and_mul: it takes float16, bfloat16, and not float32" in document["left_out"]
    ops = {op.name for op in read_back(document["spec"], tmp_path).ops}
    assert ("add" in ops, "silu_and_mul" in ops) == (True, False)

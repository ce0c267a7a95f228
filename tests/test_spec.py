import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelforge import SpecError
from kernelforge.keys import Span, Variant
from kernelforge.spec import Request, find_specs, read_spec
from kernelforge.spec.requests import tuning_points
from tests.helpers import ROOT

GOOD = """\
version: 1
targets: [sm_90a]
kernels:
  - op: gla_decode
    dtypes: [bfloat16, float32]
    shapes:
      - {batch: 1..256, heads: 32, dim_k: 128, dim_v: 128}
      - {batch: 1..2, heads: [4, 8], dim_k: 64, dim_v: 64}
    tune_at: {batch: [1, 8, 64]}
  - op: add
    dtypes: float16
    strategies: [direct]
    options: {broadcast: none}
    shapes: {rows: 3..10, cols: 4096}
"""


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        path = tmp_path / "model.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_spec(path)

    return from_text


def test_lists_multiply_out_and_ranges_are_cut_at_their_points(read):
    spec = read(GOOD)
    assert (spec.name, spec.targets, len(spec.requests)) == ("model", ("sm_90a",), 7)
    buckets = {str(request.variant): [str(b.dims[0][1]) for b in request.buckets()] for request in spec.requests}
    assert buckets["float32 batch=1..256 heads=32 dim_k=128 dim_v=128"] == ["1", "2..8", "9..64", "65..256"]
    assert buckets["bfloat16 batch=1..2 heads=8 dim_k=64 dim_v=64"] == ["1", "2"]
    assert buckets["float16 rows=3..10 cols=4096"] == ["3..4", "5..8", "9..10"]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("heads: 32", "head: 32", 7, 'no dimension "head" (did you mean "heads"?); it has batch, heads, dim_k, dim_v'),
        ("op: add", "op: ad", 10, 'no op "ad" (did you mean "add"?)'),
        ("float32]", "flaot32]", 5, 'did you mean "float32"?'),
        ("[direct]", "[direkt]", 12, 'did you mean "direct"?'),
        ("sm_90a", "sm_90", 2, 'did you mean "sm_90a"?'),
        ("tune_at", "tuneat", 9, 'did you mean "tune_at"?'),
        ("broadcast: none", "broadcast: nine", 13, 'did you mean "none"?'),
        ("{batch: [1, 8, 64]}", "{heads: 1}", 9, 'no ranged dimension "heads"'),
        (", dim_v: 128", "", 7, 'needs the dimension "dim_v"'),
        ("    dtypes: float16\n", "", 10, 'needs the key "dtypes"'),
        ("dtypes: float16", "dtypes:", 11, "dtype is empty"),
        ("dtypes: float16", "dtypes: []", 11, "is empty"),
        ("heads: 32", "heads: 32, heads: 8", 7, '"heads" is given twice'),
        ("heads: 32", "heads: 1..32", 7, "cannot be a range"),
        ("3..10", "10..3", 14, "reversed (did you mean 3..10?)"),
        ("3..10", "0..10", 14, "at least 1"),
        ("4096", "010", 14, "octal"),
        ("4096", "1:30", 14, 'not "1:30", which YAML may read as a number in base 60'),
        ("4096", "0x10", 14, 'not "0x10"'),
        ("4096", "1e3", 14, 'not "1e3"'),
        ("4096", "4,096", 14, 'no dimension "096"'),
        ("4096", "", 14, "cols is empty"),
        ("4096", "~", 14, "cols is empty"),
        ("3..10", "10-3", 14, "reversed"),
        ("3..10", "3...10", 14, 'such as 1..64, not "3...10"'),
        ("3..10", "3..", 14, 'not "3.."'),
        ("heads: 32", "heads: 32, Heads: 8", 7, '"heads" is given twice'),
        ("float16\n", "\u201cfloat16\u201d\n", 11, 'no dtype "\u201cfloat16\u201d"'),
        ("float16\n", "fp8\n", 11, 'no dtype "fp8"'),
        ("float16\n", "float16\x00\n", 11, "not plain text"),
        ("{broadcast: none}", "", 13, "is empty"),
        ("  - op: add", "---\n  - op: add", 10, "single document"),
        (GOOD, "```yaml\n# Nothing yet.\n```\n", 1, "empty"),
        ("4096", "4096.0", 14, 'not "4096.0"'),
        ("4096", "true", 14, 'not "true"'),
        ("4096", "-1", 14, 'not "-1"'),
        ("4096", "[[1]]", 14, "not a list"),
        ("4096", "9" * 5000, 14, "over the limit"),
        ("4096", '"\\e[31m"', 14, r'not "\x1b[31m"'),
        ("4096", "!!python/object/apply:os.getpid []", 14, "plain data"),
        ("version: 1", "version: 2", 1, 'version 1, not "2"'),
        ("    dtypes: float16", "\tdtypes: float16", 11, "not tabs"),
        ("cols: 4096}", "cols: 4096", 15, "not valid YAML"),
        (GOOD, "", 1, "empty"),
        (GOOD, "- 1", 1, "not a list"),
        (GOOD, "&a {<<: *a}", 1, "nesting limit"),
        (GOOD, "[" * 100_000, 1, "nesting limit of 16"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_gives_the_file_the_line_and_the_cause(read, tmp_path, old, new, line, message):
    with pytest.raises(SpecError) as error:
        read(GOOD.replace(old, new))
    assert str(error.value).startswith(f"{tmp_path / 'model.yaml'}:{line}: ")
    assert message in str(error.value)


ROPES = """\
kernels:
  - {op: rope, dtypes: float16, options: {is_neox: [true, false]}, shapes: {seq_len: 1..8, head_dim: 64}}
  - {op: rotary_embedding, dtypes: float16, shapes: {tokens: 1, q_heads: 2, kv_heads: 1, head_size: [64, 80]}}
"""


def test_a_dimension_that_is_left_out_takes_its_default(read):
    assert [str(request.variant) for request in read(ROPES).requests] == [
        "float16 seq_len=1..8 head_dim=64 batch=1 heads=1",
        "float16 is_neox=false seq_len=1..8 head_dim=64 batch=1 heads=1",
        "float16 tokens=1 q_heads=2 kv_heads=1 head_size=64 rotary_dim=64",
        "float16 tokens=1 q_heads=2 kv_heads=1 head_size=80 rotary_dim=80",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("head_dim: 64", "head_dim: 63", ":2: rope's head_dim=63 must be a multiple of 2"),
        ("[64, 80]", "[64, 80], rotary_dim: 80", ":3: rotary_embedding's rotary_dim=80 must be at most head_size=64"),
        ("is_neox: [true, false]", "table_dtype: float32", 'no option "table_dtype"'),
    ],
)
def test_a_variant_that_no_call_can_have_is_refused(read, old, new, message):
    with pytest.raises(SpecError, match=message):
        read(ROPES.replace(old, new))


def test_limits_are_refused_by_name(read):
    sizes = list(range(1, 2000))
    with pytest.raises(SpecError, match="limit of 20,000 variants"):
        read(GOOD.replace("heads: 32, dim_k: 128, dim_v: 128", f"heads: {sizes}, dim_k: {sizes}, dim_v: {sizes}"))
    with pytest.raises(SpecError, match="limit of 1 MiB"):
        read(GOOD + "#" * 2**20)
    with pytest.raises(SpecError, match="not UTF-8"):
        read(GOOD.encode() + b"# \xe9\xff")


spans = st.lists(st.integers(1, 40), min_size=2, max_size=2).map(lambda ends: Span(*sorted(ends)))
wanted_points = st.none() | st.sets(st.integers(1, 50)).map(sorted)


@given(spans, spans, wanted_points, wanted_points)
def test_buckets_cover_a_variant_exactly_once(rows, cols, row_points, col_points):
    def keys(variant):
        return list(itertools.product(*(range(lo, hi + 1) for _, (lo, hi) in variant.dims)))

    variant = Variant("add", "float32", (), (("rows", rows), ("cols", cols)))
    request = Request(variant, (), (tuning_points(rows, row_points), tuning_points(cols, col_points)))
    assert sorted(key for bucket in request.buckets() for key in keys(bucket)) == keys(variant)
    assert request.keys() == [bucket.highest for bucket in request.buckets()]


def test_specs_are_found_by_file_folder_or_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [spec.name for spec in find_specs([])] == sorted(path.stem for path in (ROOT / "specs").iterdir())
    (tmp_path / "add").write_text("name: mine\n" + GOOD)
    assert [spec.name for spec in find_specs(["add", "gla_decode", "./add"])] == ["gla_decode", "mine"]
    with pytest.raises(SpecError, match=r"no \.yaml or \.yml file"):
        find_specs(["."])
    (tmp_path / "a.yaml").write_text(GOOD)
    (tmp_path / "b.YML").write_text(GOOD)
    assert [spec.name for spec in find_specs(["."])] == ["a", "b"]
    (tmp_path / "b.yaml").write_text(GOOD)
    with pytest.raises(SpecError, match='both named "b"'):
        find_specs(["."])
    with pytest.raises(SpecError, match='did you mean "gla_decode"'):
        find_specs(["gla_decod"])


@pytest.mark.parametrize(("page", "variants"), [("README.md", 1), ("docs/reference/specs.md", 14)])
def test_the_documented_specs_are_valid(tmp_path, page, variants):
    (example,) = re.findall(r"```yaml\n([^`]*op: [^`]*)```", (ROOT / page).read_text())
    (tmp_path / "model.yaml").write_text(example)
    assert len(read_spec(tmp_path / "model.yaml").requests) == variants

"""check --covered."""

import itertools
import json

import hypothesis
import pytest
from hypothesis import strategies

from kernelforge.cli import check
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Span, Variant
from kernelforge.spec.coverage import gaps
from kernelforge.store.release import Library, Release, Served
from kernelforge.targets import CPU, TARGETS
from tests.helpers import add_entry, build, cli, write_spec


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(check, "present_gpu", lambda: None)


def release_of(variants, op="add", target="cpu"):
    served = tuple(Served("spec", variant, ()) for variant in variants)
    return Release("id", (Library(target, "x86_64", "", "", known_ops()[op].signature, served),))


def test_it_lists_only_what_no_spec_in_the_cache_serves(cache, tmp_path):
    build(cache, write_spec(tmp_path, "a", add_entry(8, "1..16")), write_spec(tmp_path, "b", add_entry(8, "9..64")))
    flags = "--covered", "--cache", cache
    assert "serves it all on cpu" in cli("check", write_spec(tmp_path, "c", add_entry(8, "4..60")), *flags).stdout

    wanted = write_spec(tmp_path, "c", add_entry(8, "1..100"), add_entry(8, "1..4", "float16"))
    result = cli("check", wanted, *flags, status=1)
    assert [" ".join(row.split()) for row in result.stdout.splitlines() if " add " in row] == [
        "c cpu add float16 rows=1..4 cols=8",
        "c cpu add float32 rows=65..100 cols=8",
    ]
    assert "so checking for cpu; name a GPU's target with --target" in result.stderr
    document = json.loads(cli("check", tmp_path / "a.yaml", *flags, "--target", "sm_90a", "--json", status=1).stdout)
    assert [(each["target"], each["dims"]["rows"]) for each in document["missing"]] == [("sm_90a", [1, 16])]

    (library,) = (cache / "libraries").iterdir()
    library.write_bytes(b"")
    assert f"{library} is damaged" in cli("check", tmp_path / "a.yaml", *flags, status=1).stderr


def test_a_target_needs_the_flag():
    assert "--target goes with --covered" in cli("check", "--target", "cpu", status=2).stderr


def test_a_target_is_served_by_the_code_that_runs_on_it():
    wanted = [Variant("add", "float16", (), (("rows", Span(1, 4)), ("cols", Span(8, 8))))]
    found = {
        name: gaps(wanted, known_ops(), release_of(wanted, target="sm_80"), target) for name, target in TARGETS.items()
    }
    assert [name for name, missing in found.items() if not missing] == ["sm_80", "sm_86", "sm_89"]


def test_an_option_that_no_call_shows_leaves_no_gap():
    dims = tuple((name, Span(4, 4)) for name in ("batch", "heads", "dim_k", "dim_v"))
    built = [Variant("gla_decode", dtype, (), dims) for dtype in ("float16", "float32")]
    wanted = [variant._replace(options=(("state_dtype", "float32"),)) for variant in built]
    assert gaps(wanted, known_ops(), release_of(built, "gla_decode"), CPU) == wanted[:1]


spans = strategies.lists(strategies.integers(1, 8), min_size=2, max_size=2).map(lambda ends: Span(*sorted(ends)))
boxes = strategies.builds(
    lambda rows, cols: Variant("add", "float16", (), (("rows", rows), ("cols", cols))), spans, spans
)


@hypothesis.given(boxes, strategies.lists(boxes, max_size=5))
def test_the_gaps_hold_each_unserved_key_once(wanted, built):
    def keys(variants):
        return [
            key for each in variants for key in itertools.product(*(range(lo, hi + 1) for _, (lo, hi) in each.dims))
        ]

    assert sorted(keys(gaps([wanted], known_ops(), release_of(built), CPU))) == sorted(
        set(keys([wanted])) - set(keys(built))
    )

import collections
import html.parser
import json
import os

import pytest

from kernelforge.bench.ceilings import Ceilings, multiplies_in_fp8
from kernelforge.frontend.loader import known_ops
from kernelforge.frontend.reference import Peer
from kernelforge.ops.binary.reference import REFERENCES
from kernelforge.ops.rope.reference import REFERENCES as ROPES
from tests.helpers import add_entry, cli, cli_json, environment, finish, key_of, start, write_spec


@pytest.mark.slow
def test_bench_shows_strategies_and_torch_and_names_an_absent_peer(target, cache, tmp_path, monkeypatch):
    absent = Peer("rival", "a_module_that_is_not_installed", lambda: None)
    monkeypatch.setitem(REFERENCES, "add", REFERENCES["add"]._replace(peers=(absent,)))
    bench = ("bench", write_spec(tmp_path, "model", add_entry(64)), "--target", target, "--cache", cache)

    results = cli_json(*bench, "--at", "rows=3,8")
    assert [point["dims"]["rows"] for point in results["points"]] == [3, 8]
    for point in results["points"]:
        assert (list(point["strategies"]), list(point["peers"])) == (["direct", "explicit_parallel"], ["torch"])
        assert point["gb_per_second"] == pytest.approx(3 * point["dims"]["rows"] * 64 * 4 / point["microseconds"] / 1e3)
        assert point["speedup"] == pytest.approx(point["peers"]["torch"] / point["microseconds"])
        assert (point["without_pdl"] is None) == (target in ("cpu", "sm_80", "sm_86", "sm_89"))
    assert [time["call"] for time in results["host"]] == ["allocating", "out="]
    assert min(results["ceilings"].values()) > 0

    text = cli(*bench, "--at", "rows=1").stdout
    assert "peer rival: not installed" in text
    assert "* untuned default" in text
    assert cli_json("ls", "--cache", cache)["release"] is None


@pytest.mark.slow
def test_with_no_compiler_it_times_the_release_and_any_candidates(target, cache, tmp_path):
    spec, where = write_spec(tmp_path, "model", add_entry(64)), ("--target", target, "--cache", cache)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tilelang'] = None\n")
    bare = {"PATH": "", "PYTHONPATH": os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])}
    assert "kernel for add float32 rows=1 cols=64, and none can be" in finish(start("bench", spec, *where, **bare), 1)
    for flags, strategies in (([], []), (["--candidates"], ["direct", "explicit_parallel"])):
        cli("build", spec, *flags, *where)
        printed, notices = start("bench", spec, "--at", "rows=3", "--json", *where, **bare).communicate(timeout=300)
        assert "this measures the current release" in notices
        (point,) = json.loads(printed)["points"]
        assert (list(point["strategies"]), point["speedup"] > 0) == (strategies, True)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("rows", "not of the form"),
        ("row=1", 'did you mean "rows"'),
        ("rows=8193", "the specs have rows of 1..8192"),
    ],
)
def test_a_filter_that_matches_nothing_is_an_error(at, message):
    assert message in cli("bench", "add", "--at", at, status=2).stderr


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = collections.Counter(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.slow
def test_the_report_is_one_page_with_the_figures_of_the_run(target, cache, tmp_path, monkeypatch):
    markup = "<script>$x_{$</script>"
    monkeypatch.setitem(REFERENCES, "add", REFERENCES["add"]._replace(peers=(Peer(markup, "absent", lambda: None),)))
    rotary = "op: rotary_embedding, dtypes: float16, shapes: {tokens: 1..2, q_heads: 2, kv_heads: 1, head_size: 16}"
    monkeypatch.setitem(ROPES, "rotary_embedding", ROPES["rotary_embedding"]._replace(peers=()))
    spec, path = write_spec(tmp_path, "model", add_entry([64, 128], "1..4"), rotary), tmp_path / "new" / "report.html"
    spec.write_text(f"name: {json.dumps(markup)}\n{spec.read_text()}")
    results = cli_json("bench", spec, "--target", target, "--cache", cache, "--report", path)

    page = Page(path)
    assert (page.tags["svg"], page.tags["script"], page.tags["img"]) == (3, 0, 0)
    assert all(value.startswith(("#", "data:")) for name, value in page.attributes if name.endswith(("href", "src")))
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))
    assert page.texts.count("Share of the measured roofline") == 3
    assert page.texts.count("Strategies: time over the served time") == 2
    assert {markup, "Method", "explicit_parallel", "in place"} <= set(page.texts)
    assert f"peer {markup}: not installed (it needs absent)" in page.texts
    assert any(f"tilelang {results['versions']['tilelang']}" in text for text in page.texts)
    for point in results["points"]:
        assert {f"{point['microseconds']:,.2f}", f"{point['share_of_roofline']:.0%}"} <= set(page.texts)


@pytest.mark.parametrize(
    ("path", "message"),
    [(f"{__file__}/page.html", "is not a folder"), ("/", "is a directory"), ("/dev/null", "plain file")],
)
def test_a_report_that_cannot_be_written_stops_the_run_before_it_starts(cache, path, message):
    assert message in cli("bench", "add", "--report", path, "--cache", cache, status=2).stderr
    assert not cache.exists()


def test_of_the_built_in_ops_only_gemm_fp8_multiplies_in_fp8():
    assert [name for name, op in known_ops().items() if multiplies_in_fp8(op, key_of(name))] == ["gemm_fp8"]


def test_a_product_in_fp8_is_held_to_the_ceiling_of_fp8(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelforge.bench.run.measure_ceilings", lambda *_, **__: Ceilings(1e9, 800.0, 1600.0))
    entry = "op: [gemm_fp8, linear_fp8], dtypes: bfloat16, shapes: {rows: 16, n: 200, k: 384}"
    points = cli_json("bench", write_spec(tmp_path, "model", entry), "--target", "cpu", "--cache", cache)["points"]
    ceilings = {point["op"]: point["tflops"] / point["share_of_roofline"] for point in points}
    assert ceilings == pytest.approx({"gemm_fp8": 1600, "linear_fp8": 800})

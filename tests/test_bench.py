import pytest

from kernelforge.ops.binary.reference import REFERENCES
from kernelforge.ops.reference import Peer
from tests.helpers import add_entry, cli, cli_json, write_spec


def test_bench_shows_strategies_and_torch_and_names_an_absent_peer(target, cache, tmp_path, monkeypatch):
    absent = Peer("rival", "a_module_that_is_not_installed", lambda: None)
    monkeypatch.setitem(REFERENCES, "add", REFERENCES["add"]._replace(peers=(absent,)))
    bench = ("bench", write_spec(tmp_path, "model", add_entry(64)), "--target", target, "--cache", cache)

    results = cli_json(*bench, "--at", "rows=2,8")
    assert [point["dims"]["rows"] for point in results["points"]] == [2, 8]
    for point in results["points"]:
        assert (list(point["strategies"]), list(point["peers"])) == (["direct", "explicit_parallel"], ["torch"])
        assert point["gb_per_second"] == pytest.approx(3 * point["dims"]["rows"] * 64 * 4 / point["microseconds"] / 1e3)
        assert point["speedup"] == pytest.approx(point["peers"]["torch"] / point["microseconds"])
        assert (point["without_pdl"] is None) == (target in ("cpu", "sm_80", "sm_89"))
    assert [time["call"] for time in results["host"]] == ["allocating", "out="]
    assert min(results["ceilings"].values()) > 0

    text = cli(*bench, "--at", "rows=1").stdout
    assert "peer rival: not installed" in text
    assert "* untuned default" in text
    assert cli_json("ls", "--cache", cache)["release"] is None


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("rows", "not of the form"),
        ("row=1", 'did you mean "rows"'),
        ("rows=3", "rows has points at 16, 128, 1024, 8192"),
    ],
)
def test_a_filter_that_matches_nothing_is_an_error(at, message):
    assert message in cli("bench", "add", "--at", at, status=2).stderr

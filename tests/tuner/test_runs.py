"""Whole tuning runs: interrupted, short of time, spread over machines, and with no compiler."""

import os
import shutil
import signal
import time

import pytest

from kernelforge.store.tuning import read_records, write_records
from tests.helpers import add_entry, cli, cli_json, contents, environment, finish, flip, start, write_spec
from tests.store.test_tuning import record

#: A plugin whose reference does what a file beside the cache says, at 4 rows.
HOOK = """

def hooked(key, generator):
    import os, pathlib, time
    order = pathlib.Path({order!r})
    if key.size("rows") == 4 and order.exists():
        action = order.read_text()
        order.with_name("reached").touch()
        exec(action)
    return inputs(key, generator)


REFERENCES = {{"axpy": Reference(compute, hooked)}}
"""


@pytest.fixture
def hooked(tmp_path):
    """A spec of four points, and the file of what the third is to do."""
    cli("new", tmp_path / "axpy")
    with (tmp_path / "axpy" / "reference.py").open("a") as file:
        file.write(HOOK.format(order=str(tmp_path / "order")))
    entry = "op: axpy, dtypes: float32, shapes: {rows: 1..8, cols: 8}"
    return write_spec(tmp_path, "model", entry, plugin=tmp_path / "axpy"), tmp_path / "order"


def measured(*arguments):
    return [point["measured"] for point in cli_json(*arguments)["points"]]


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_repeats_nothing(hooked, cache):
    spec, order = hooked
    tune, reached = ("tune", spec, "--target", "cpu", "--cache", cache), order.with_name("reached")
    for flags, stop, status in (((), signal.SIGKILL, -signal.SIGKILL), (("--force",), signal.SIGINT, 1)):
        order.write_text("time.sleep(200)")
        reached.unlink(missing_ok=True)
        tuner, wanted = start(*tune, *flags), [1 + len(flags)] * 2
        while tuner.poll() is None and not (
            reached.exists() and [each.revision for each in read_records(cache / "tuning", "axpy")[:2]] == wanted
        ):
            time.sleep(0.05)
        os.killpg(tuner.pid, stop)
        # Its workers share its stderr, so this also waits for them.
        finish(tuner, status)
        order.unlink()
        result = cli(*tune, *flags)
        assert ("2 points already had" in result.stdout, "compiling" in result.stderr) == (True, not flags)
    assert measured(*tune, "--force") == [True] * 4


@pytest.mark.slow
def test_a_budget_stops_even_a_measurement_and_builds_what_there_is(hooked, cache):
    spec, order = hooked
    tune = ("tune", spec, "--target", "cpu", "--cache", cache)
    order.write_text("raise ValueError")
    cli(*tune, status=1)
    order.write_text("time.sleep(1000)")
    stopped = cli_json(*tune, "--budget", 3)
    assert (stopped["left"], len(stopped["points"]), stopped["compiled"]) == (1, 3, 1)
    order.unlink()
    assert measured(*tune) == [False, False, True, False]
    for bad in ("0", "nan", "soon"):
        assert "--budget" in cli(*tune, "--budget", bad, status=2).stderr


@pytest.mark.slow
def test_a_killed_worker_rejects_nothing_and_new_configs_or_a_new_reference_are_measured(hooked, cache):
    spec, order = hooked
    tune = ("tune", spec, "--target", "cpu", "--cache", cache)
    order.write_text("order.unlink(); os.kill(os.getpid(), 9)")
    assert [point["rejected"] for point in cli_json(*tune)["points"]] == [[]] * 4
    assert not order.exists()

    op = spec.with_name("axpy") / "op.py"
    op.write_text(op.read_text().replace('[Config.of("loop")]', '[Config.of("loop"), Config.of("loop", more=1)]'))
    assert measured(*tune) == [True] * 4
    with op.with_name("reference.py").open("a") as reference:
        reference.write("MENDED = True\n")
    assert measured(*tune) == [True] * 4


@pytest.mark.slow
@pytest.mark.cold
def test_measuring_begins_while_other_families_compile(cache, tmp_path):
    """The second family's kernel is not lowered until the first has a record."""
    cli("new", tmp_path / "axpy")
    kernel, saved = tmp_path / "axpy" / "kernel.py", cache / "tuning" / "cpu" / "*json"
    wait = f"    while kernel.family.size('cols') == 16 and not __import__('glob').glob({str(saved)!r}):\n"
    kernel.write_text(
        kernel.read_text().replace("    dtype, ", f"{wait}        __import__('time').sleep(0.1)\n    dtype, ")
    )
    spec = write_spec(
        tmp_path, "m", "op: axpy, dtypes: float32, shapes: {rows: 1, cols: [8, 16]}", plugin=kernel.parent
    )
    assert measured("tune", spec, "-j", 2, "--budget", 120, "--target", "cpu", "--cache", cache) == [True, True]


@pytest.mark.slow
def test_candidates_are_tuned_where_there_is_no_compiler_and_the_records_come_back(target, cache, tmp_path):
    spec, host = write_spec(tmp_path, "model", add_entry(rows="1..2")), tmp_path / "host"
    cli("build", spec, "--candidates", "--target", target, "--cache", cache)
    shutil.copytree(cache, host)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tilelang'] = None\n")
    bare = {"PATH": "", "PYTHONPATH": os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])}

    def tune(spec, status=0):
        return finish(start("tune", spec, "--target", target, "--cache", host, **bare), status)

    assert "there is no compiler here, so nothing was built" in tune(spec)
    other = write_spec(tmp_path, "other", add_entry(dtype="float16"))
    assert "no candidates for add float16; make them with `kernelforge build --candidates" in tune(other, 1)

    assert cli_json("merge", host, "--cache", cache) == {"read": 2, "taken": 2}
    assert "tilelang" in read_records(cache / "tuning", "add")[0].versions
    assert measured("tune", spec, "--target", target, "--cache", cache) == [False, False]
    flip(next((cache / "candidates").iterdir()))
    assert measured("tune", spec, "--force", "--target", target, "--cache", cache) == [True, True]
    assert any(name.startswith("candidates/") for name in cli_json("gc", "--min-age", 0, "--cache", cache)["removed"])


def test_records_merge_in_any_order_and_the_later_one_wins(tmp_path):
    def measure(machine, moment, *records):
        write_records(tmp_path / machine / "tuning", [each._replace(measured_at=moment) for each in records])

    for moment in (100, 101, 102):
        measure("a", moment, record(1, 5.0), record(2))
    measure("b", 200, record(1, 7.0), record(3))
    measure("b", 200, record(1)._replace(gpu="Other GPU"))
    cli("merge", tmp_path / "a", tmp_path / "b" / "tuning", "--cache", tmp_path / "ab")
    cli("merge", *(tmp_path / "b" / "tuning").iterdir(), tmp_path / "a", "--cache", tmp_path / "ba")
    assert contents(tmp_path / "ab") == contents(tmp_path / "ba")
    found = [(each.gpu, each.timings[0].microseconds) for each in read_records(tmp_path / "ab" / "tuning", "add")]
    assert found == [("Other GPU", 1), ("Some GPU", 7), ("Some GPU", 1), ("Some GPU", 1)]
    assert cli_json("merge", tmp_path / "a", "--cache", tmp_path / "ab") == {"read": 2, "taken": 0}
    (tmp_path / "empty").mkdir()
    assert "holds no tuning records" in cli("merge", tmp_path / "empty", "--cache", tmp_path / "ab", status=1).stderr

import json
import os
import warnings

import pytest
import torch

import kernelforge
from kernelforge import KernelMissError, MissLogWarning
from kernelforge.runtime.misses import log as miss_log
from tests.helpers import cli_json, python

pytestmark = pytest.mark.filterwarnings("ignore::kernelforge.FallbackWarning")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "misses.jsonl"


def serving(log):
    """A function that misses at a size, in a newly loaded release."""
    kernels = kernelforge.load(on_miss="fallback", miss_log=log)

    def miss(rows, op="add"):
        a = torch.ones(1, 2).expand(rows, 2)
        assert getattr(kernels, op)(a, a).shape == a.shape

    return miss


def logged(log):
    return [json.loads(line)["dims"]["rows"] for line in log.read_text().splitlines()]


def test_each_key_is_written_once_whichever_process_met_it(log):
    first, second = serving(log), serving(str(log))
    assert not log.exists()
    for miss, rows in ((first, 3), (first, 3), (second, 5), (second, 3), (first, 5), (serving(log), 5)):
        miss(rows)
    assert logged(log) == [3, 5]
    line = {"op": "add", "dtype": "float32", "options": {}, "dims": {"rows": 3, "cols": 2}, "target": "cpu"}
    assert json.loads(log.read_text().splitlines()[0]) == line


def test_a_miss_that_raises_is_logged_at_the_path_that_load_was_given(cache_for, log, monkeypatch):
    monkeypatch.chdir(log.parent)
    kernels = kernelforge.load(cache_for("cpu"), miss_log=log.name)
    monkeypatch.chdir(cache_for("cpu"))
    with pytest.raises(KernelMissError):
        kernels.add(*torch.ones(2, 65, 64))
    assert logged(log) == [65]


@pytest.mark.slow
def test_eight_processes_write_whole_lines_and_lose_no_key(log):
    program = """
        import os, sys, warnings, torch, kernelforge
        warnings.simplefilter("ignore")
        kernels = kernelforge.load(on_miss="fallback", miss_log=sys.argv[1])
        kernels.add(*torch.ones(2, 1, 2))
        for worker in range(8):
            if not os.fork():
                for rows in range(1 + 100 * worker, 301 + 100 * worker):
                    kernels.add(*torch.ones(2, rows, 2))
                os._exit(0)
        assert not any(os.wait()[1] for _ in range(8))
    """
    python(program, log)
    rows = [json.loads(line)["dims"]["rows"] for line in log.read_text().splitlines() if line]
    assert set(rows) == set(range(1, 1001))


def test_a_log_that_is_rotated_or_emptied_starts_again(log):
    miss = serving(log)
    miss(1)
    for new, clear in enumerate(
        [lambda: log.write_text(""), lambda: log.rename(log.with_suffix(".old")), log.unlink], 2
    ):
        clear()
        for rows in range(new, 0, -1):
            miss(rows)
        assert logged(log) == list(range(new, 0, -1))


def test_a_line_that_a_crash_cut_short_spoils_no_other(log):
    log.write_text('{"op": "add", "dty')
    serving(log)(7)
    assert json.loads(log.read_text().splitlines()[1])["dims"]["rows"] == 7


def test_a_log_is_bounded_and_keeps_room_for_a_late_op(log, monkeypatch):
    monkeypatch.setattr(miss_log, "MOST_BYTES", 4000)
    miss = serving(log)
    for rows in range(1, 1000):
        miss(rows)
    miss(3, "mul")
    variants = cli_json("suggest", log)["variants"]
    assert [(each["op"], each["dims"]["rows"]) for each in variants] == [("add", [1, 1024]), ("mul", [1, 4])]
    with pytest.warns(MissLogWarning, match="has reached its limit"):
        for power in range(12):
            miss(2**power, "sub")
            miss(2**power, "div")
    assert 3800 < log.stat().st_size <= 4000


def full_pipe(path):
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, bytes(1 << 20))
    return pipe


UNWRITABLE = {
    "No such file": lambda log: log.symlink_to(log.parent / "absent" / "log"),
    "Is a directory": lambda log: log.mkdir(),
    "No space left": lambda log: log.symlink_to("/dev/full"),
    "temporarily unavailable": full_pipe,
}


@pytest.mark.parametrize("filter", ["always", "error"])
@pytest.mark.parametrize("problem", UNWRITABLE)
def test_a_failure_to_write_is_told_once_fails_no_call_and_is_made_good(log, caplog, problem, filter):
    pipe, miss = UNWRITABLE[problem](log), serving(log)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(filter, MissLogWarning)
        for rows in (1, 2, 1):
            miss(rows)
    (told,) = [str(each.message) for each in caught] + caplog.messages
    assert f"cannot write the miss log {log}" in told
    assert problem in told
    if pipe:
        os.close(pipe)
    (log.rmdir if log.is_dir() else log.unlink)()
    miss(2)
    assert logged(log) == [2]

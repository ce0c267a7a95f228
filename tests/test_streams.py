"""Commands whose stdout or stderr is full, closed, left by its reader, or in an encoding that lacks characters."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelforge.runtime.misses.log import MissedKey
from tests.helpers import add_entry, cli, cli_json, environment, write_spec
from tests.store.test_format1 import FIXTURE, RELEASE
from tests.store.test_tuning import record

NAME = "模型 é"


def run(*arguments, redirect="", stdout=subprocess.PIPE, **variables):
    command = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "kernelforge", *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), stdout=stdout, stderr=subprocess.PIPE, timeout=100)
    return done.returncode, done.stdout, done.stderr.decode("latin-1")


@pytest.mark.parametrize(
    ("redirect", "cause"), [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")]
)
@pytest.mark.parametrize("arguments", [["ls"], ["ls", "--json"], ["--version"]], ids=" ".join)
def test_lost_output_is_one_line_and_exits_with_1(arguments, redirect, cause):
    wanted = 1, b"", f"error: cannot write to stdout: {cause}\n"
    assert run(*arguments, redirect=redirect, KERNELFORGE_CACHE=FIXTURE) == wanted


def test_a_reader_that_has_left_gets_no_message_and_no_success():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert run("ls", "--cache", FIXTURE, stdout=pipe) == (1, None, "")


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&-", "<&- >&- 2>&-"])
def test_lost_messages_do_not_stop_the_work_and_do_not_exit_with_0(cache, redirect):
    status, stdout, _ = run("pull", FIXTURE, "--json", "--cache", cache, redirect=redirect)
    assert (status, cli_json("verify", "--cache", cache)["release"]) == (1, RELEASE)
    assert " >&-" in redirect or json.loads(stdout)["release"] == RELEASE


def test_a_stream_that_goes_unused_changes_nothing_and_a_failure_keeps_its_code():
    assert run("ls", "--cache", FIXTURE, redirect="2>&-") == (0, cli("ls", "--cache", FIXTURE).stdout_bytes, "")
    assert run("ls", "--no-such-flag", redirect="2>/dev/full") == (2, b"", "")


def test_a_table_spells_out_what_the_encoding_lacks_and_json_stays_exact(tmp_path):
    spec = write_spec(tmp_path, "model", add_entry())
    spec.write_text(f"name: {NAME}\n{spec.read_text()}", encoding="utf-8")
    status, table, messages = run("check", spec, PYTHONIOENCODING="latin-1")
    assert (status, messages) == (0, "")
    _, headers, _, row, *_ = table.decode("latin-1").splitlines()
    assert row.startswith(r"\u6a21\u578b é") and row.index(str(spec)) == headers.index("file")
    assert json.loads(run("check", spec, "--json", PYTHONIOENCODING="latin-1")[1])["specs"][0]["name"] == NAME


def test_a_suggested_spec_is_utf8_under_any_encoding(tmp_path):
    (tmp_path / "log").write_bytes(MissedKey(*record(3).key, "cpu").to_line() + b"\nnot a key\n")
    log = shutil.move(tmp_path / "log", tmp_path / NAME)
    status, spec, _ = run("suggest", log, PYTHONIOENCODING="latin-1")
    assert (status, spec.decode()) == (0, cli("suggest", log).stdout)
    assert NAME in spec.decode()

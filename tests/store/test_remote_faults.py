"""Remotes that refuse a listing or a write, and back ends other than folders and S3."""

import functools
import http.server
import io
import os
import sys
import threading
import types

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from kernelforge.store import documents, remote, transfer
from kernelforge.store.documents import Generation
from kernelforge.store.remote import Remote
from tests.helpers import cli, cli_json, contents
from tests.store.test_format1 import FIXTURE, RELEASE

EARLIER = "0fc579dcdbbd847e"


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    for module in (remote, transfer):
        monkeypatch.setattr(module, "pause", lambda attempt: None)


@pytest.fixture
def memory(tmp_path):
    """A remote that holds the earlier release."""
    cli("push", url := f"memory://{tmp_path}", "--release", EARLIER, "--cache", FIXTURE)
    return url


def error_of(*arguments):
    return cli(*arguments, status=1).stderr.splitlines()[-1]


def spoil_listing(monkeypatch, folder, answer):
    real = MemoryFileSystem.ls

    def ls(self, path, detail=True, **keywords):
        found = real(self, path, detail, **keywords)
        return answer(found) if path.endswith(folder) else found

    monkeypatch.setattr(MemoryFileSystem, "ls", ls)


def deny(found):
    raise PermissionError("Access Denied")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(deny, "Access Denied"), (lambda found: [], "the listing lacks generations/00000001.json, which exists")],
    ids=["refused", "empty"],
)
def test_a_listing_that_fails_is_the_error_of_push_and_pull(memory, cache, monkeypatch, answer, cause):
    spoil_listing(monkeypatch, "generations", answer)
    wanted = f"error: cannot list {memory}/generations: {cause}"
    assert error_of("push", memory, "--cache", FIXTURE) == error_of("pull", memory, "--cache", cache) == wanted
    assert Remote(memory).read(documents.manifest_file(RELEASE)) is None


@pytest.mark.parametrize("folder", ["tuning", "tuning/cpu"])
def test_pull_never_leaves_out_records_that_it_cannot_list(memory, cache, monkeypatch, folder):
    spoil_listing(monkeypatch, folder, deny)
    assert error_of("pull", memory, "--cache", cache) == f"error: cannot list {memory}/{folder}: Access Denied"


def test_push_gives_up_on_a_listing_that_stays_behind(memory, monkeypatch):
    for release in (RELEASE, EARLIER):
        cli("push", memory, "--release", release, "--cache", FIXTURE)
    spoil_listing(monkeypatch, "generations", lambda found: found[:1])
    assert "the listing lacks generations/00000002.json" in error_of("push", memory, "--cache", FIXTURE)


def test_push_gives_up_on_rivals_that_always_come_first(memory, monkeypatch):
    real = MemoryFileSystem.pipe_file

    def overtaken(self, path, data, mode):
        if mode == "create":
            real(self, path, Generation(EARLIER).to_bytes())
        real(self, path, data, mode=mode)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", overtaken)
    assert "came first 100 times" in error_of("push", memory, "--cache", FIXTURE)


def refusal(status, code):
    """What s3fs raises for such an answer from the server."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    answer = {"Error": {"Code": code, "Message": f"the server says {code}"}}
    return translate_boto_error(ClientError({**answer, "ResponseMetadata": {"HTTPStatusCode": status}}, "PutObject"))


def refuse_generations(monkeypatch, error, times, stored=None):
    """The first writes of a generation fail, while `stored` may land in their place. Returns all that were tried."""
    real, tried = MemoryFileSystem.pipe_file, []

    def pipe_file(self, path, data, mode):
        if mode == "create":
            tried.append(path)
            if len(tried) <= times:
                if stored:
                    real(self, path, Generation(stored).to_bytes())
                raise error
        real(self, path, data, mode=mode)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    return tried


@pytest.mark.parametrize("answer", [(409, "ConditionalRequestConflict"), (412, "PreconditionFailed"), (412, "412")])
@pytest.mark.parametrize(
    ("stored", "history"),
    [(EARLIER, [EARLIER, EARLIER, RELEASE]), (None, [EARLIER, RELEASE]), (RELEASE, [EARLIER, RELEASE])],
    ids=["a rival won", "the rival failed too", "it was sent twice"],
)
def test_a_lost_race_on_s3_is_read_back_and_tried_again(memory, monkeypatch, answer, stored, history):
    refuse_generations(monkeypatch, refusal(*answer), 1, stored)
    assert cli_json("push", memory, "--cache", FIXTURE)["release"] == RELEASE
    pushed = Remote(memory)
    assert [pushed.generation(number + 1).release for number in range(pushed.highest())] == history


@pytest.mark.parametrize(("status", "code", "tries"), [(409, "OperationAborted", 8), (403, "AccessDenied", 1)])
def test_only_a_conflict_is_tried_again_and_not_for_ever(memory, monkeypatch, status, code, tries):
    tried = refuse_generations(monkeypatch, refusal(status, code), 1000)
    assert error_of("push", memory, "--cache", FIXTURE).endswith(f"the server says {code}")
    assert (len(tried), Remote(memory).highest()) == (tries, 1)


class SshClient:
    """In place of paramiko's. Like that one, it refuses keywords that it does not know. Its server is this machine."""

    stat, mkdir, remove, posix_rename = os.stat, os.mkdir, os.remove, os.rename

    def set_missing_host_key_policy(self, policy):
        pass

    def connect(self, hostname, port=22, username=None, password=None):
        assert (hostname, username) == ("127.0.0.1", "me")

    def open_sftp(self):
        return self

    def open(self, path, mode, bufsize):
        return io.FileIO(path, mode)

    def listdir_iter(self, path):
        for entry in os.scandir(path):
            fields = {name: getattr(entry.stat(), name) for name in dir(entry.stat()) if name.startswith("st_")}
            yield types.SimpleNamespace(filename=entry.name, **fields)


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    policies = dict.fromkeys(["AutoAddPolicy", "RejectPolicy", "WarningPolicy", "MissingHostKeyPolicy"], object)
    monkeypatch.setitem(sys.modules, "paramiko", types.SimpleNamespace(SSHClient=SshClient, **policies))
    return f"sftp://me@127.0.0.1{tmp_path}/remote"


def test_a_release_and_its_records_travel_over_sftp(sftp, cache, tmp_path):
    cli("push", sftp, "--cache", FIXTURE)
    assert cli_json("pull", sftp, "--cache", cache)["release"] == RELEASE
    assert contents(cache / "tuning") == contents(FIXTURE / "tuning")
    assert not Remote(sftp).write(documents.generation_file(1), b"late", exclusive=True)
    assert (Remote(sftp).generation(1).release, list(tmp_path.rglob(".*"))) == (RELEASE, [])


def test_a_broken_sftp_connection_leaves_no_half_of_a_file(sftp, cache, monkeypatch):
    class Breaking(io.FileIO):
        def write(self, data):
            if b'"restores"' in data:
                super().write(data[:10])
                raise EOFError("the connection was dropped")
            return super().write(data)

    cli("push", sftp, "--release", EARLIER, "--cache", FIXTURE)
    monkeypatch.setattr(SshClient, "open", lambda self, path, mode, bufsize: Breaking(path, mode))
    assert "the connection was dropped" in error_of("push", sftp, "--cache", FIXTURE)
    assert cli_json("pull", sftp, "--cache", cache)["release"] == EARLIER


def test_a_web_server_that_lists_its_folders_can_be_pulled_from(cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=FIXTURE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert cli_json("pull", f"http://127.0.0.1:{server.server_port}", "--cache", cache)["release"] == RELEASE
        finally:
            server.shutdown()
    assert contents(cache / "tuning") == contents(FIXTURE / "tuning")

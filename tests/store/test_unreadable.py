"""A folder of tuning records that this user may not list is an error. It is never taken for an empty one."""

import errno
import os
import shutil

import pytest

from tests.helpers import add_spec, cli, cli_json
from tests.store.test_format1 import FIXTURE


@pytest.fixture
def forbid(monkeypatch):
    """Refuse to list a folder. Its mode would not do that for root."""

    def guarded(list_folder, folder):
        def attempt(path="."):
            if str(path) == str(folder):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return list_folder(path)

        return attempt

    def refuse(folder):
        monkeypatch.setattr(os, "listdir", guarded(os.listdir, folder))
        monkeypatch.setattr(os, "scandir", guarded(os.scandir, folder))

    return refuse


@pytest.mark.parametrize("pattern", ["tuning", "tuning/*"])
@pytest.mark.parametrize("command", ["build", "merge", "push", "verify"])
def test_the_folder_is_named(command, pattern, forbid, tmp_path):
    cache = shutil.copytree(FIXTURE, tmp_path / "cache")
    arguments = {
        "build": [add_spec(cache, 8), "--target", "cpu", "--cache", cache],
        "merge": [cache, "--cache", tmp_path / "merged"],
        "push": [tmp_path / "remote", "--cache", cache],
        "verify": ["--cache", cache],
    }
    folder = min(cache.glob(pattern))
    forbid(folder)
    assert f"cannot read {folder}: Permission denied" in cli(command, *arguments[command], status=1).output


def test_records_may_be_on_a_volume_of_their_own(forbid, tmp_path):
    volume = shutil.copytree(FIXTURE / "tuning", tmp_path / "volume")
    before = cli_json("merge", volume, "--cache", tmp_path / "before")
    (volume / "lost+found").mkdir()
    forbid(volume / "lost+found")
    assert cli_json("merge", volume, "--cache", tmp_path / "after") == before

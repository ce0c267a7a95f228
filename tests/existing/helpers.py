import contextlib
import importlib.util
import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import kernelforge
from tests.helpers import environment

FEATURES = Path(__file__).with_name("features.py")
_serials = itertools.count()


def fresh(path):
    """A module as a new process would have it, with no kernel remembered."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{next(_serials)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("import tilelang\nimport tilelang.language as T\nimport torch\n" + textwrap.dedent(source))
    return path


@contextlib.contextmanager
def missing(recording):
    """The first kernel that is asked for within this is recorded, and nothing is compiled."""
    kernelforge.intercept(recording.parent / "no-cache", record=recording)
    with pytest.raises(kernelforge.KernelMissError, match="it is now recorded"):
        yield


def command(*arguments, status=0, cwd=None, stdin=None, **variables):
    """Run kernelforge in a new process."""
    words = [sys.executable, "-m", "kernelforge", *map(str, arguments)]
    done = subprocess.run(
        words, env=environment(**variables), cwd=cwd, input=stdin, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done

"""Reading the manual's pages, and running their examples as a reader would.

| A block of | Is |
|---|---|
| `sh` | Run. A page's blocks run in order, in one shell and one new folder. |
| `sh`, after `<!-- not run: REASON -->` | Never run |
| `python` or `yaml`, whose first line is a comment such as `# model.yaml` | Written to that file |

`python -m tests.docs.pages [--installed] PAGE...` runs pages and shows their output. With `--installed` they use the
`kernelforge` and `python` on PATH, such as those of a wheel, in place of this checkout's.
They see no GPU without `--gpu`.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.vllm_step import MODELS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?:^<!-- not run: (?P<excuse>[^\n]+) -->\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S
)


class Block(NamedTuple):
    #: Why it is not run.
    excuse: str | None
    language: str
    text: str

    @property
    def is_run(self):
        return self.language == "sh" and not self.excuse

    @property
    def filename(self):
        named = re.match(r"# ([\w/]+\.(?:py|yaml))\n", self.text)
        return named and named[1]


def blocks(page):
    return [Block(*found.groups()) for found in BLOCK.finditer(page.read_text(encoding="utf-8"))]


def script(page):
    steps = ["set -euo pipefail"]
    for block in blocks(page):
        if block.filename:
            steps.append(f"install -D -m 644 <(printf %s {shlex.quote(block.text)}) {block.filename}")
        elif block.is_run:
            steps.append(f"printf '$ %s' {shlex.quote(block.text)}\n{block.text}")
    return "\n".join(steps)


def _checkout_commands(folder):
    """A `kernelforge` that uses the tests' compile cache, and a `python` that imports this checkout."""
    folder.mkdir()
    for name, arguments in (("kernelforge", ["-m", "tests.compile_cache"]), ("python", [])):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, *arguments])} "$@"\n')
        (folder / name).chmod(0o755)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": paths}


def run(page, folder, *, on_gpu=False, installed=False):
    """The reader is taken to have the project's examples, and a model's folder `Qwen3-8B`."""
    work = folder / "work"
    shutil.copytree(ROOT / "examples", work / "examples")
    (work / "Qwen3-8B").mkdir()
    (work / "Qwen3-8B" / "config.json").write_text(json.dumps(MODELS["qwen3-8b"]))
    variables = {"KERNELFORGE_CACHE": str(folder / "cache"), "TILELANG_CACHE_DIR": str(folder / "tilelang")}
    if not installed:
        variables |= _checkout_commands(folder / "bin")
    if not on_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run(
        ["bash", "-c", script(page)],
        cwd=work,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--installed", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    arguments, failed = parser.parse_args(), []
    for page in arguments.pages:
        with tempfile.TemporaryDirectory() as folder:
            done = run(page, Path(folder), on_gpu=arguments.gpu, installed=arguments.installed)
        print(f"==== {page}: exit code {done.returncode}\n{done.stdout}", flush=True)
        if done.returncode:
            failed.append(str(page))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""What the scripts here share."""

import subprocess
import sys
import tempfile
from pathlib import Path

_scratch = tempfile.TemporaryDirectory(prefix="kernelforge-benchmark-")


def scratch() -> Path:
    """A new folder, which goes when the script ends."""
    return Path(tempfile.mkdtemp(dir=_scratch.name))


def run_kernelforge(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "kernelforge", *map(str, arguments)], text=True)


def build(spec: str) -> Path:
    """A new cache with this spec, for the device present."""
    folder = scratch()
    (folder / "spec.yaml").write_text(spec)
    run_kernelforge("build", folder / "spec.yaml", "--cache", folder)
    return folder


def resident_megabytes() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) * 1024 / 1e6

"""Working out what `drop` removes from a release."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import printable, unknown_name
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.recording import is_recording
from kernelforge.spec import read_path
from kernelforge.store.release import Release
from kernelforge.targets import Target


class Removal(NamedTuple):
    #: The name of each spec, with that of each target to remove it from.
    specs: list[tuple[str, str]]
    #: The ops of those that were given as files. Another spec's library may need them, to be linked again.
    ops: list[Op]


def find_removal(release: Release, given: Sequence[str], targets: Sequence[Target]) -> Removal:
    """`given` has specs' names or files. No targets means all. Raises ValueError for a spec that is not there."""
    wanted = [target.name for target in targets]
    held = [(spec, target) for spec, target in sorted(release.specs) if not wanted or target in wanted]
    known = sorted({spec for spec, _ in held})
    from_files = {
        each: read_path(Path(each))
        for each in given
        if each not in known and (os.path.isfile(each) or is_recording(Path(each)))
    }
    names = [from_files[each].name if each in from_files else each for each in given]
    for name in names:
        if name not in known:
            owner = f"release {release.id} on {', '.join(wanted)}" if wanted else f"release {release.id}"
            raise ValueError(printable(unknown_name(owner, "spec", name, known)))
    return Removal(
        specs=[(spec, target) for spec, target in held if spec in names],
        ops=[op for spec in from_files.values() for op in spec.ops],
    )

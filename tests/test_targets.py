import re

import pytest

from kernelforge.targets import TARGETS, best_target
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("capability", "built", "wanted"),
    [
        ((8, 6), ["sm_80", "sm_86", "sm_89"], "sm_86"),
        ((8, 9), ["sm_80", "sm_86"], "sm_86"),
        ((8, 0), ["sm_86"], None),
        ((10, 0), ["sm_100f", "sm_100a"], "sm_100a"),
        ((10, 0), ["sm_100f"], "sm_100f"),
        ((10, 3), ["sm_100a", "sm_100f"], "sm_100f"),
        ((10, 3), ["sm_100a"], None),
        ((11, 0), TARGETS, None),
        ((12, 0), ["sm_120f", "sm_120a"], "sm_120a"),
        ((12, 1), TARGETS, "sm_120f"),
    ],
)
def test_a_gpu_gets_its_own_target_before_its_familys(capability, built, wanted):
    assert best_target(capability, built) == TARGETS.get(wanted)


def test_the_docs_give_each_gpu_the_target_that_it_would_choose():
    rows = re.findall(
        r"^\| [^|]+ \| (\d+)\.(\d) \| `(\w+)`", (ROOT / "docs" / "reference" / "install.md").read_text(), re.MULTILINE
    )
    assert {name for *_, name in rows} == set(TARGETS) - {"cpu"}
    assert [best_target((int(major), int(minor))).name for major, minor, _ in rows] == [name for *_, name in rows]

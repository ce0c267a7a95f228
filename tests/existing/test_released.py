"""A recording and a cache as the first version with these wrote them. Never make them again.

So a program's digest must not change either, or every kernel of a released cache would miss.
"""

import shutil

import torch

import kernelforge
from tests.existing.helpers import fresh
from tests.helpers import ROOT, build, cli_json
from tests.store.test_format1 import load_if_it_fits

FIXTURE = ROOT / "tests" / "fixtures" / "existing"
RELEASE = "e48b83aa4866ec0d"


def test_the_cache_serves_a_whole_program_and_an_entry(device, target):
    if (kernels := load_if_it_fits(FIXTURE / "cache", RELEASE, device, target)) is None:
        return
    x = torch.ones(2, device=device)
    assert kernels.scaled(x, factor=3.0).tolist() == [3, 3]
    kernelforge.intercept(FIXTURE / "cache")
    scaled = fresh(FIXTURE / "program.py").scaled
    assert [scaled(x, 2.0).tolist(), scaled(x, 4.0).tolist()] == [[2, 2], [4, 4]]


def test_the_recording_builds_into_that_cache(cache):
    shutil.copytree(FIXTURE / "cache", cache)
    assert build(cache, FIXTURE / "seen")["recordings"][0]["kernels"] == 1
    assert cli_json("check", FIXTURE / "seen", "--covered", "--target", "sm_90a", "--cache", cache)["missing"] == []

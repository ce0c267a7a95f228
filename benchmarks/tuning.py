"""Tuning from an empty cache, and how near its winners are to those of an exhaustive search.

Usage: python -m benchmarks.tuning [SPEC...]

The shipped records are hidden, since their winners would start with an advantage. The exhaustive search takes a seeded
sample of the points, and times every right config in every round.
"""

import json
import random
import subprocess
import sys
import time

from benchmarks.common import scratch
from kernelforge.compiler.candidates import families, find_candidates
from kernelforge.frontend.loader import Parcel
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.store.tuning import read_records
from kernelforge.tuner.device import find_device
from kernelforge.tuner.jobs import Job
from kernelforge.tuner.measuring import Measurement
from kernelforge.tuner.points import find_points
from kernelforge.tuner.race import medians

SAMPLE, ROUNDS = 40, 101
_WITHOUT_RECORDS = "from kernelforge import cli, shipped; shipped.TUNING /= 'none'; cli.main()"


def main(*names: str) -> None:
    cache, start = Cache(scratch()), time.perf_counter()
    command = [sys.executable, "-c", _WITHOUT_RECORDS, "tune", *names, "--cache", str(cache.path), "--json"]
    tuned = json.loads(subprocess.check_output(command))
    rejected = sum(len(point["rejected"]) for point in tuned["points"])
    seconds = time.perf_counter() - start
    print(f"{len(tuned['points'])} points on {tuned['device']} in {seconds:.0f} s; {rejected} rejections")

    specs, target = find_specs(names), find_device().target
    points, by_family, losses = find_points(specs, target), families(specs, target), []
    for point in random.Random(0).sample(points, min(SAMPLE, len(points))):
        record = next(each for each in read_records(cache.tuning, point.key.op) if each.key == point.key)
        library = find_candidates(cache, by_family[point.op.signature.family(point.key)])
        assert library
        winner, configs = record.timings[0].config, tuple(each for each in point.configs if each not in record.rejected)
        job = Job(Parcel.of(point.op), target, point.key, (), library, configs, (), winner, None)
        times = medians(Measurement(job).samples(), ROUNDS)
        losses.append(times[winner] / min(times.values()) - 1)
        print(f"{losses[-1]:6.1%}  {point.key.op} {point.key}: {winner} of {len(configs)}")
    print(f"the winners are {sum(losses) / len(losses):.2%} slower on average, and {max(losses):.2%} at worst")


if __name__ == "__main__":
    main(*sys.argv[1:])

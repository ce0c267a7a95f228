"""A benchmark's results as plain data, with the figures that follow from them. Every output is made from this."""

import datetime
import importlib
import os
import platform
from collections.abc import Mapping

import torch

from kernelforge.bench.ceilings import Ceilings, multiplies_in_fp8
from kernelforge.bench.run import Results, Row
from kernelforge.compiler.candidates import missing_tool
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Json
from kernelforge.tuner.device import Device


def _point(row: Row, op: Op, ceilings: Ceilings) -> Json:
    most_tflops = (multiplies_in_fp8(op, row.key) and ceilings.fp8_matmul_tflops) or ceilings.matmul_tflops
    bandwidth, tflops = row.bytes_moved / row.microseconds / 1e3, row.flops / row.microseconds / 1e6
    return {
        **row.key.to_json(),
        "config": row.choice.config.to_json(),
        "tuned_on": row.choice.tuned_on,
        "stale": row.choice.stale,
        **{name: getattr(row, name) for name in ("microseconds", "without_pdl", "strategies", "peers")},
        "speedup": min(row.peers.values()) / row.microseconds if row.peers else None,
        "gb_per_second": bandwidth,
        "tflops": tflops,
        "share_of_copy": bandwidth / ceilings.copy_gb_per_second,
        "share_of_roofline": max(bandwidth / ceilings.copy_gb_per_second, tflops / most_tflops),
    }


def _hardware(device: Device) -> str:
    host = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    if not device.target.is_cuda:
        return host
    gpu = torch.cuda.get_device_properties(device.torch)
    memory = f"{gpu.total_memory / 2**30:.0f} GiB of memory, {gpu.L2_cache_size / 2**20:.0f} MiB of L2"
    return f"{gpu.multi_processor_count} multiprocessors, {memory}; the host has {host}"


def _versions(results: Results, ops: Mapping[str, Op]) -> dict[str, str]:
    """Those of the tools, and of the packages of the peers that ran."""
    ran = {(row.key.op, name) for row in results.rows for name in row.peers}
    modules = {peer.module for op in results.absent for peer in ops[op].reference().peers if (op, peer.name) in ran}
    versions = {module: str(getattr(importlib.import_module(module), "__version__", "")) for module in sorted(modules)}
    has_compiler = not missing_tool(results.device.target)
    return {
        "python": platform.python_version(),
        **(results.device.versions() if has_compiler else {"torch": str(torch.__version__)}),
        **{m: v for m, v in versions.items() if v},
    }


def to_document(results: Results, ops: Mapping[str, Op]) -> Json:
    return {
        "date": datetime.date.today().isoformat(),
        "device": results.device.model,
        "target": results.device.target.name,
        "hardware": _hardware(results.device),
        "versions": _versions(results, ops),
        "ceilings": {name: rate for name, rate in results.ceilings._asdict().items() if rate},
        "points": [_point(row, ops[row.key.op], results.ceilings) for row in results.rows],
        "host": [{**time._asdict(), "key": time.key.to_json()} for time in results.host],
        "absent_peers": results.absent,
        "workloads": results.workloads,
    }

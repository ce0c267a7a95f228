"""`--ray`, on a cluster of two nodes on loopback. See tests/stand_in/cluster.py."""

import os
import socket
import subprocess
import sys
import tempfile
from typing import NamedTuple

import pytest
import torch

from kernelforge import BuildError
from kernelforge.compiler.gpu import Gpu
from kernelforge.store.tuning import read_records
from kernelforge.targets import TARGETS
from kernelforge.tuner.worker_devices import choose_places
from tests.helpers import add_entry, build, cli, cli_json, contents, environment, finish, python, start, write_spec

#: For a plugin: notes where it runs, and the first time that is under Ray, kills Ray's own worker.
HOOK = """

def hook(name):
    import os, pathlib
    notes = pathlib.Path({notes!r})
    with (notes / name).open("a") as log:
        print(__file__, file=log)
    pid = os.getpid()
    while pid > 1 and not (notes / f"{{name}}-killed").exists():
        pid = int(pathlib.Path(f"/proc/{{pid}}/stat").read_text().rpartition(")")[2].split()[1])
        if pid > 1 and pathlib.Path(f"/proc/{{pid}}/cmdline").read_bytes().startswith(b"ray::"):
            (notes / f"{{name}}-killed").touch()
            os.kill(pid, 9)
            __import__("time").sleep(100)
"""


class Ray(NamedTuple):
    address: str
    folder: str
    variables: dict

    def run(self, *arguments, status=0):
        return finish(start(*arguments, "--ray", self.address, **self.variables), status)


@pytest.fixture(scope="module")
def ray():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        variables = {"HOME": folder, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": 0}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        # In spite of its name, this is what keeps Ray on loopback.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = 0
        command, pipe = [sys.executable, "-m", "tests.stand_in.cluster", folder], subprocess.PIPE
        with subprocess.Popen(command, env=environment(**variables), stdin=pipe, stdout=pipe, text=True) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield Ray(address, folder, variables)


@pytest.fixture
def spec(tmp_path):
    cli("new", plugin := tmp_path / "axpy")
    for name, first_line in (("kernel", "    dtype, rows"), ("reference", "    return tuple(")):
        text = (plugin / f"{name}.py").read_text().replace(first_line, f"    hook({name!r})\n{first_line}")
        (plugin / f"{name}.py").write_text(text + HOOK.format(notes=str(tmp_path)))
    entry = "op: axpy, dtypes: float32, shapes: {rows: 1..16, cols: [8, 24]}"
    return write_spec(tmp_path, "model", entry, plugin=plugin)


def ran_on_the_nodes(ray, log):
    """Whether each run was from a copy of the plugin in a node's own folder."""
    return {line.startswith((f"{ray.folder}/a/", f"{ray.folder}/b/")) for line in log.read_text().splitlines()} == {
        True
    }


@pytest.mark.slow
@pytest.mark.cold
def test_a_build_gives_the_bytes_of_a_local_one_though_a_worker_is_killed(ray, spec, tmp_path):
    arguments = spec, "--target", "cpu", "--target", "sm_90a"
    ray.run("build", *arguments, "--cache", tmp_path / "remote")
    assert (tmp_path / "kernel-killed").exists() and ran_on_the_nodes(ray, tmp_path / "kernel")
    cli("build", *arguments, "--cache", tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


@pytest.mark.slow
def test_tuning_loses_nothing_when_a_worker_is_killed(ray, spec, device, target, cache, tmp_path):
    (tmp_path / "kernel-killed").touch()
    place = ("--target", "cpu") if device == "cpu" else ("--gpu", torch.cuda.get_device_name())
    ray.run("tune", spec, *place, "--cache", cache)
    assert (tmp_path / "reference-killed").exists() and ran_on_the_nodes(ray, tmp_path / "reference")
    assert [(len(each.timings), each.rejected) for each in read_records(cache / "tuning", "axpy")] == [(1, {})] * 10
    cli("merge", cache, "--cache", tmp_path / "local")
    assert build(tmp_path / "local", spec, target=target)["release"] == cli_json("ls", "--cache", cache)["release"]


@pytest.mark.slow
def test_a_worker_has_its_gpu_to_itself_and_a_node_with_other_tools_is_refused(ray, tmp_path):
    program = """
        import os, sys
        from concurrent.futures import ThreadPoolExecutor, wait
        from kernelforge.cli import main
        from kernelforge.compiler import toolchain
        from kernelforge.workers.cluster import connect

        with connect(sys.argv[1]) as cluster, ThreadPoolExecutor(1) as thread:
            node, _ = cluster.nodes()
            first = cluster.worker_on(node, "json", gpus=1)
            print(first.call(os.getenv, "CUDA_VISIBLE_DEVICES") is not None)
            second = thread.submit(cluster.worker_on(node, "json", gpus=1).call, int, "2")
            print(len(wait([second], 3).done))
            first.close()
            print(second.result())

        sys.stderr = sys.stdout
        toolchain.compile_versions = lambda target: {"tilelang": "0.0.1"}
        main(["build", sys.argv[2], "--target", "cpu", "--ray", sys.argv[1]], standalone_mode=False)
        main(["tune", sys.argv[2], "--gpu", "Z100", "--ray", sys.argv[1]], standalone_mode=False)
    """
    output = python(program, ray.address, write_spec(tmp_path, "model", add_entry()), **ray.variables)
    assert output.splitlines()[:3] == ["True", "0", "2"]
    assert "differs from this command in tilelang: it has 0.1.16, not 0.0.1" in output
    assert 'the cluster has no GPU named "Z100"' in output


def test_an_address_with_no_cluster_is_named_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        assert f"no Ray cluster answers at {address}" in cli("build", "add", "--ray", address, status=1).stderr
    assert "--ray takes the HOST:PORT" in cli("tune", "add", "--ray", "local", status=1).stderr


def test_only_the_nodes_of_one_model_measure():
    sxm, pcie, a100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0)), Gpu("NVIDIA H100 PCIe", (9, 0)), Gpu("NVIDIA A100", (8, 0))
    nodes = {"a": sxm, "b": pcie, "c": sxm, "d": a100, "e": None}
    assert choose_places(nodes, None, "hbm3") == ["a", "c"]
    assert choose_places(nodes, TARGETS["sm_80"], None) == ["d"]
    with pytest.raises(BuildError, match="has NVIDIA H100 80GB HBM3 and NVIDIA H100 PCIe; name one with --gpu"):
        choose_places(nodes, TARGETS["sm_90a"], "H100")
    with pytest.raises(BuildError, match="has no GPU that runs sm_120a; it has NVIDIA A100, "):
        choose_places(nodes, TARGETS["sm_120a"], None)

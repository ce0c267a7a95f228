import gc
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, CacheError, KernelMissError
from kernelforge.runtime import dispatch, native
from kernelforge.store.cache import Cache
from tests.helpers import add_entry, build, flip, python, write_spec


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(seeded, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        kernelforge.load(seeded).preload("cpu")
        flip(Cache(seeded).manifest_path(Cache(seeded).current().id))
        with pytest.raises(CacheError):
            kernelforge.load(seeded)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_server_needs_no_compiler_and_starts_no_process(device, target, cache, tmp_path):
    build(cache, write_spec(tmp_path, "model", add_entry(8, "1..8192")), target=target)
    program = """
        import sys
        blocked = "tilelang", "yaml", "click", "rich", "kernelforge.compiler", "kernelforge.ops", "kernelforge.spec"
        sys.modules.update(dict.fromkeys(blocked))
        import torch
        inputs = [torch.randn(rows, 8, device=sys.argv[2]) for rows in (1, 17, 7857, 8192)]
        events = []
        watched = "subprocess", "os.exec", "os.fork", "os.system", "os.posix_spawn", "socket", "os.mkdir"
        sys.addaudithook(lambda event, _: event.startswith(watched) and events.append(event))
        import kernelforge
        kernels = kernelforge.load(sys.argv[1])
        assert "tvm_ffi" not in sys.modules
        print(all(torch.equal(kernels.add(a, a), a + a) for a in inputs), events)
        print([line for line in open("/proc/self/maps") if "tilelang" in line.rpartition("site-packages")[2]])
    """
    before = sorted(cache.rglob("*"))
    for path in (*before, cache):
        path.chmod(0o555)
    try:
        output = python(program, cache, device, HOME=None, PATH="", PYTHONDONTWRITEBYTECODE=1)
    finally:
        for path in (cache, *before):
            path.chmod(0o755)
    assert output.splitlines() == ["True []", "[]"]
    assert sorted(cache.rglob("*")) == before


def test_import_and_load_leave_torch_and_cuda_alone(cache_for):
    program = """
        import sys, kernelforge
        print(kernelforge.load().release, *{"torch", "tvm_ffi", "yaml", "click", "tilelang"} & set(sys.modules))
        assert "libcuda" not in open("/proc/self/maps").read()
    """
    assert python(program, KERNELFORGE_CACHE=cache_for("cpu")).split() == [Cache(cache_for("cpu")).current().id]


def test_the_default_cache_is_the_users_cache_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELFORGE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CacheError, match=f"{tmp_path}/kernelforge does not exist; run `kernelforge build`"):
        kernelforge.load()
    assert not os.listdir(tmp_path)


def test_a_loaded_release_outlives_its_cache_and_an_old_one_can_be_named(cache, tmp_path):
    old = build(cache, write_spec(tmp_path, "model", add_entry(8)))["release"]
    build(cache, write_spec(tmp_path, "model", add_entry(16)))
    loaded = {8: kernelforge.load(cache, release=old), 16: kernelforge.load(str(cache))}
    with pytest.raises(CacheError, match=rf'no release "\.\./format"; it has .*{old}'):
        kernelforge.load(cache, release="../format")
    shutil.rmtree(cache)
    for cols, kernels in loaded.items():
        a, other = torch.randn(2, cols), torch.randn(2, 24 - cols)
        assert torch.equal(kernels.add(a, a), a + a)
        assert not kernels.supports("add", other, other)


def test_a_miss_gives_the_key_the_nearest_variant_and_a_line_that_mends_it(cache, tmp_path):
    build(cache, write_spec(tmp_path, "model", add_entry([8, 16], "1..256")))
    a = torch.randn(300, 8)
    with pytest.raises(KernelMissError) as miss:
        kernelforge.load(cache).add(a, a)
    assert str(miss.value).splitlines() == [
        "no add kernel for float32 rows=300 cols=8 on cpu",
        "  nearest: float32 rows=1..256 cols=8 (spec model): rows is out of range",
        "  add this to a spec and run `kernelforge build`:",
        "    - {op: add, dtypes: [float32], shapes: [{rows: 257..512, cols: 8}]}",
    ]
    (tmp_path / "more.yaml").write_text("kernels:\n" + str(miss.value).splitlines()[-1])
    build(cache, tmp_path / "more.yaml")
    assert torch.equal(kernelforge.load(cache).add(a, a), a + a)


def test_a_built_in_op_that_was_not_built_is_a_miss(cache, tmp_path):
    build(cache, write_spec(tmp_path, "model", add_entry()))
    kernels = kernelforge.load(cache)
    token, state = torch.zeros(4, 3, 2, 8, dtype=torch.float16), torch.zeros(3, 2, 8, 8)
    with pytest.raises(
        KernelMissError, match=r"options: \{state_dtype: float32\}, shapes: \[\{batch: 1\.\.4, heads: 2"
    ):
        kernels.gla_decode(*token, state)
    with pytest.raises(ArgumentError, match="state has shape"):
        kernels.gla_decode(*token, state[0])
    with pytest.raises(AttributeError, match='did you mean "add"'):
        kernels.ad(state, state)
    assert not kernels.supports("gla_decode", *token, state)
    assert not kernels.supports("no_such_op")


@pytest.fixture(scope="module")
def for_hopper(tmp_path_factory):
    """A cache with `add_entry()` for sm_90a alone."""
    folder = tmp_path_factory.mktemp("hopper")
    build(folder, write_spec(folder, "model", add_entry()), target="sm_90a")
    return folder


@pytest.mark.parametrize("on_miss", ["raise", "fallback"])
def test_a_cache_for_another_device_says_what_was_built_and_what_was_found(for_hopper, monkeypatch, on_miss):
    kernels, a = kernelforge.load(for_hopper, on_miss=on_miss), torch.zeros(2, 8)
    for action in (lambda: kernels.add(a, a), lambda: kernels.preload("cpu")):
        with pytest.raises(CacheError, match=r"built for sm_90a, but the tensors are on the cpu; .* --target cpu"):
            action()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(dispatch, "capability_of", lambda device: (8, 6))
    with pytest.raises(CacheError, match=r"built for sm_90a, but cuda:0 is sm_86; .* --target sm_86"):
        kernels.preload("cuda:0")


def test_an_op_that_was_built_for_other_targets_alone_names_them(for_hopper, cache, tmp_path):
    shutil.copytree(for_hopper, cache)
    build(cache, write_spec(tmp_path, "laptop", add_entry().replace("add", "sub")))
    with pytest.raises(KernelMissError, match="no add kernels for cpu; it has them for sm_90a"):
        kernelforge.load(cache).add(torch.ones(2, 8), torch.ones(2, 8))


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [({"on_miss": "torch"}, "on_miss must be"), *(({"miss_log": bad}, "miss_log must be") for bad in (2, "", "a\0"))],
)
def test_load_names_a_bad_argument(cache_for, keywords, problem):
    with pytest.raises(ArgumentError, match=f"^load: {problem}"):
        kernelforge.load(cache_for("cpu"), **keywords)


@pytest.mark.parametrize("bad", ["gpu", "meta", "cuda:99", 99, -1, None])
def test_preload_names_a_bad_device(cache_for, bad):
    with pytest.raises(ArgumentError, match=r"^preload: "):
        kernelforge.load(cache_for("cpu")).preload(bad)


def test_tensors_may_be_passed_by_name(kernels, device):
    kernels.preload(device)
    a = torch.randn(2, 64, device=device)
    assert torch.equal(kernels.add(b=a, a=a), a + a)


def test_threads_share_a_release_from_its_first_call(device, target, cache_for):
    kernels = kernelforge.load(cache_for(target))

    def work(rows):
        a = torch.full((rows, 64), float(rows), device=device)
        return all(torch.equal(kernels.add(a, a), a + a) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 33)))


@pytest.mark.slow
def test_a_fork_while_other_threads_miss_leaves_the_child_able_to_call(cache_for, tmp_path):
    program = """
        import os, signal, sys, threading, warnings, torch, kernelforge
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        kernels = kernelforge.load(sys.argv[1], on_miss="fallback", miss_log=sys.argv[2])
        missed, served = torch.ones(99, 64), torch.ones(2, 64)
        kernels.add(missed, missed)

        def keep_missing(rows):
            while True:
                rows += 2
                kernels.add(*[served[:1].expand(rows, 64)] * 2)

        for rows in (100, 101):
            threading.Thread(target=keep_missing, args=[rows], daemon=True).start()
        for _ in range(20):
            if not os.fork():
                signal.alarm(30)
                os._exit(int(kernels.add(missed, missed)[0, 0] + kernels.mul(served, served)[0, 0]))
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """
    assert python(program, cache_for("cpu"), tmp_path / "log").split() == ["3"] * 20


def test_a_call_runs_its_own_library_whatever_became_of_the_descriptors(cache_for, tmp_path):
    program = """
        import ctypes, os, sys, torch, kernelforge
        kernels, a, b = kernelforge.load(sys.argv[1]), torch.full((1, 64), 5.0), torch.full((1, 64), 2.0)
        for op in ("add", "sub", "mul", "add"):
            print(int(getattr(kernels, op)(a, b)[0, 0]))
            os.closerange(3, 1024)
        # Other code maps its libraries from memory too. Neither gets the other's.
        with open(os.memfd_create("theirs"), "wb") as theirs:
            theirs.write(open(sys.argv[2], "rb").read())
            theirs.flush()
            print(hasattr(ctypes.CDLL(f"/proc/self/fd/{theirs.fileno()}"), "other"))
        print(int(kernels.maximum(a, b)[0, 0]))
    """
    other = tmp_path / "other.so"
    subprocess.run(["g++", "-shared", "-x", "c", "-o", other, "-"], input=b"int other;", check=True)
    assert python(program, cache_for("cpu"), other).split() == ["7", "3", "10", "7", "True", "5"]


def test_a_process_that_may_start_no_thread_loads(cache_for, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    wanted = Cache(cache_for("cpu")).snapshot()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Cache(cache_for("cpu")).snapshot() == wanted


def test_a_lack_of_proc_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_DESCRIPTORS", str(tmp_path / "absent"))
    with pytest.raises(CacheError, match=r"cannot load some: .* /proc must be mounted"):
        native.map_library("some", b"not mapped yet")


def test_an_amd_gpu_is_never_taken_for_nvidias(for_hopper, monkeypatch):
    """Under ROCm, an MI200 is a cuda device of capability 9.0. Here the CPU plays that device."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(CacheError, match="built for ROCm, so cuda:0 is an AMD GPU"):
        kernelforge.load(for_hopper).preload("cuda:0")
    kernelforge.load(for_hopper, on_miss="fallback").preload("cuda:0")

    monkeypatch.setattr(dispatch, "is_rocm", lambda device: True)
    a = torch.randn(2, 8)
    with pytest.raises(CacheError, match="ROCm"):
        kernelforge.load(for_hopper).add(a, a)
    with pytest.warns(kernelforge.FallbackWarning, match="no kernels for ROCm, so torch serves add"):
        assert torch.equal(kernelforge.load(for_hopper, on_miss="fallback").add(a, a), a + a)


@pytest.mark.slow
def test_a_python_without_memfd_create_serves_and_a_lack_of_descriptors_is_named(seeded):
    program = """
        import os, resource, sys, torch, kernelforge
        from kernelforge.runtime.native import map_library
        vars(os).pop("memfd_create", None)
        print(float(kernelforge.load(sys.argv[1]).add(*torch.ones(2, 1, 100)).mean()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        try:
            map_library("more", b"")
        except kernelforge.CacheError as error:
            print(error)
    """
    assert python(program, seeded) == "2.0\ncannot load more on this machine: [Errno 24] Too many open files\n"

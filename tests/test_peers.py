"""The peers from vLLM and FlashInfer, with stand-ins in torch that have those libraries' parameters and rules."""

import sys

import pytest
import torch

from kernelforge.bench import run
from kernelforge.frontend.loader import known_ops
from kernelforge.frontend.reference import Peer
from kernelforge.keys import Key
from kernelforge.ops import peers
from kernelforge.ops.binary.reference import REFERENCES
from kernelforge.tuner.check import as_tuple
from kernelforge.tuner.timing import find_workload
from tests.helpers import add_entry, call, cli_json, inputs_at, python, write_spec

REFERENCE = {name: op.reference().compute for name, op in known_ops().items()}
HEADS = {"q_heads": 4, "kv_heads": 2, "head_size": 64}
SIZES = {
    "rms_norm": {"rows": 3, "cols": 64},
    "fused_add_rms_norm": {"rows": 3, "cols": 64},
    "rope": {"seq_len": 5, "head_dim": 64, "batch": 2, "heads": 3},
    "rotary_embedding": {"tokens": 5, **HEADS, "rotary_dim": 32},
    "rope_and_cache": {"tokens": 5, **HEADS, "page_size": 4, "rotary_dim": 32},
}


class Vllm:
    fused_add_rms_norm = staticmethod(lambda x, r, weight, eps: REFERENCE["fused_add_rms_norm"](x, r, weight, eps=eps))
    rms_norm = staticmethod(lambda out, x, weight, eps: REFERENCE["rms_norm"](x, weight, eps=eps, out=out))
    rotary_embedding = staticmethod(REFERENCE["rotary_embedding"])

    @staticmethod
    def fused_qk_norm_rope(qkv, q_heads, k_heads, v_heads, head_size, eps, q_norm, k_norm, table, is_neox, positions):
        assert qkv.is_contiguous()
        query, key, _ = qkv.view(len(qkv), -1, head_size).split([q_heads, k_heads, v_heads], 1)
        for heads, weight in ((query, q_norm), (key, k_norm)):
            REFERENCE["rms_norm"](heads, weight, eps=eps, out=heads)
        REFERENCE["rotary_embedding"](positions, query, key, head_size, table, is_neox)

    @staticmethod
    def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale):
        assert (slots.dtype, cache_dtype, k_scale.dtype, v_scale.item()) == (torch.int64, "auto", torch.float32, 1)
        places = slots // key_cache.shape[1], slots % key_cache.shape[1]
        key_cache[places], value_cache[places] = key, value


class FlashInfer:
    fused_add_rmsnorm = staticmethod(Vllm.fused_add_rms_norm)
    rmsnorm = staticmethod(lambda x, weight, eps, out=None: REFERENCE["rms_norm"](x, weight, eps=eps, out=out))

    @staticmethod
    def apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, table, is_neox):
        assert table.dtype == torch.float32
        REFERENCE["rotary_embedding"](positions, query, key, head_size, table, is_neox)

    @staticmethod
    def apply_rope_with_cos_sin_cache(positions, query, key, *others):
        copies = query.clone(), key.clone()
        FlashInfer.apply_rope_with_cos_sin_cache_inplace(positions, *copies, *others)
        return copies

    @staticmethod
    def append_paged_kv_cache(key, value, sequences, positions, caches, pages, starts, last_lengths):
        # It would convert any others at every call, which would be timed.
        assert {each.dtype for each in (sequences, positions, pages, starts, last_lengths)} == {torch.int32}
        places = pages[starts[sequences] + positions // caches[0].shape[1]], positions % caches[0].shape[1]
        caches[0][places], caches[1][places] = key, value


class DeepGemm:
    set_pdl = staticmethod(lambda is_on: None)

    @staticmethod
    def m_grouped_bf16_gemm_nt_contiguous(a, b, d, groups):
        assert (groups.dtype, groups.shape) == (torch.int32, (len(a),))
        for tile, product, group in zip(a.split(128), d.split(128), groups[::128], strict=True):
            product.copy_(tile.float() @ b[group].float().T)

    @staticmethod
    def m_grouped_bf16_gemm_nn_contiguous(a, b, d, groups):
        DeepGemm.m_grouped_bf16_gemm_nt_contiguous(a, b.mT, d, groups)


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(peers.os, "environ", {})
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", Vllm)
    monkeypatch.setitem(sys.modules, "flashinfer", FlashInfer)
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", DeepGemm)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("op", "workload"), [*((op, None) for op in SIZES), ("rope_and_cache", "normed")], ids=lambda value: value or ""
)
def test_a_peer_does_the_work_of_its_op(op, workload):
    declared, key = known_ops()[op], Key(op, "float16", (), tuple(SIZES[op].items()))

    def fresh():
        return next(find_workload(declared, key, torch.device("cpu"), workload).sets)

    wanted = call(REFERENCE[op], key, fresh())
    rivals = [peer for peer in declared.reference().peers if peer.module != "triton" and peer.takes(key, fresh())]
    assert {peer.module for peer in rivals} == {"vllm", "flashinfer"}
    for peer in rivals:
        inputs = fresh()
        arguments, keywords = declared.signature.arrange(inputs, declared.signature.settings(key))
        returned = as_tuple(peer.make()(*arguments, **keywords))
        # What a peer does not return, it has written in place.
        got = [*returned, *(inputs[declared.inputs.index(name)] for name in declared.mutates[len(returned) :])]
        if op == "rope":
            got = [torch.cat(returned, 1) if returned else inputs[0]]
        for ours, theirs in zip(wanted, got, strict=True):
            # A peer of several kernels rounds between them.
            torch.testing.assert_close(theirs.reshape(ours.shape), ours, rtol=0, atol=2**-7)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_deep_gemm_is_timed_only_where_it_does_the_same_work(monkeypatch, layout):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    declared, sizes = known_ops()["grouped_gemm"], {"rows": 384, "groups": 3, "n": 16, "k": 8}
    key = Key(declared.name, "bfloat16", declared.key_options({"layout": layout}), tuple(sizes.items()))
    (peer,) = (peer for peer in declared.reference().peers if peer.name == "DeepGEMM")
    a, b, uneven = inputs_at(key, "cpu")
    tiles = a, b, uneven.new_tensor([256, 256, 384])
    assert not peer.takes(key, (a, b, uneven)) and not peer.takes(key._replace(dtype="float16"), tiles)
    assert peer.takes(key, tiles) == (layout in ("nt", "nn"))
    if peer.takes(key, tiles):
        torch.testing.assert_close(call(peer.make(), key, tiles), call(REFERENCE[key.op], key, tiles))


def test_flashinfer_is_not_given_what_it_cannot_read():
    for op, dtype, sizes in [
        ("silu_and_mul", "float16", {"rows": 1, "cols": 12}),
        ("rms_norm", "float32", SIZES["rms_norm"]),
        ("rope", "float16", SIZES["rope"] | {"heads": 1}),
        ("rotary_embedding", "float16", SIZES["rotary_embedding"] | {"head_size": 96}),
    ]:
        key = Key(op, dtype, (), tuple(sizes.items()))
        (peer,) = (peer for peer in known_ops()[op].reference().peers if peer.module == "flashinfer")
        assert not peer.takes(key, inputs_at(key, "cpu"))


def test_reports_and_downloads_are_off_before_an_import_unless_the_user_has_chosen(tmp_path):
    for name in ("vllm", "flashinfer"):
        (tmp_path / f"{name}.py").write_text("import os\nSEEN = dict(os.environ)\n")
    program = """
        from kernelforge.ops.peers import flashinfer_module, vllm_module
        print(flashinfer_module().SEEN["FLASHINFER_NO_DOWNLOAD"])
        print(*map(vllm_module("vllm").SEEN.get, ["VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "VLLM_LOOPBACK_IP"]))
    """
    unset = dict.fromkeys(["FLASHINFER_NO_DOWNLOAD", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP"])
    printed = python(program, cwd=tmp_path, VLLM_LOOPBACK_IP="127.0.0.2", **unset)
    assert printed.split() == ["1", "1", "127.0.0.1", "127.0.0.2"]


@pytest.mark.slow
@pytest.mark.parametrize("good_calls", [0, 1], ids=["at once", "when it is timed"])
def test_a_peer_that_fails_is_named_and_the_others_are_timed(cache, tmp_path, monkeypatch, good_calls):
    answers = iter([None] * good_calls)
    rivals = Peer("broken", "torch", lambda: lambda a, b: next(answers)), Peer("sound", "torch", lambda: torch.add)
    monkeypatch.setitem(REFERENCES, "add", REFERENCES["add"]._replace(peers=rivals))
    monkeypatch.setattr(run, "_absent_peers", lambda op, device: {})
    spec = write_spec(tmp_path, "model", add_entry(64))
    results = cli_json("bench", spec, "--target", "cpu", "--cache", cache, "--at", "rows=3,8")
    assert [list(point["peers"]) for point in results["points"]] == [["torch", "sound"]] * 2
    assert "failed at float32 rows=3" in str(results)

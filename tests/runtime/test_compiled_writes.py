"""Under torch.compile, an op that writes gives eager's values, whatever the written tensor is.

The property test draws seeded programs. `python -m tests.runtime.test_compiled_writes CACHE DEVICE FIRST END` runs
those of any range of seeds.
"""

import contextlib
import random
import sys
from typing import NamedTuple

import pytest
import torch

import kernelforge
from tests.runtime.python_ops import compiling_afresh

pytestmark = pytest.mark.slow

HEADS, DIM, POOL = 4, 64, 9

#: Each takes a tensor, and gives one of the shape that the next form or the op wants. The second function says what
#: shape it needs for that.
FORMS = {
    "clone": (lambda t, shape: t.clone(), lambda shape: shape),
    "detach": (lambda t, shape: t.detach(), lambda shape: shape),
    "contiguous": (lambda t, shape: t.contiguous(), lambda shape: shape),
    "times one": (lambda t, shape: t * 1, lambda shape: shape),
    "alias": (lambda t, shape: t[:], lambda shape: shape),
    "layer": (lambda t, shape: t[1], lambda shape: (3, *shape)),
    "later rows": (lambda t, shape: t[shape[0] :], lambda shape: (2 * shape[0], *shape[1:])),
    "first rows": (lambda t, shape: t[: shape[0]], lambda shape: (shape[0] + 2, *shape[1:])),
    "columns": (lambda t, shape: t[..., 8 : 8 + shape[-1]], lambda shape: (*shape[:-1], shape[-1] + 24)),
    "split": (lambda t, shape: t.split([16, shape[-1]], -1)[1], lambda shape: (*shape[:-1], shape[-1] + 16)),
    "unflattened": (lambda t, shape: t.unflatten(0, shape[:2]), lambda shape: (shape[0] * shape[1], *shape[2:])),
    "transposed": (lambda t, shape: t.transpose(0, 1), lambda shape: (shape[1], shape[0], *shape[2:])),
    "bits": (lambda t, shape: t.view(torch.int16).view(t.dtype), lambda shape: shape),
}
ROOTS = {
    "input": lambda t: t,
    "input with an offset": lambda t: t,
    "pointwise": lambda t: t + 1,
    "product": lambda t: t @ torch.eye(t.shape[-1], dtype=t.dtype, device=t.device),
}


def rotate(kernels, given, query, key):
    kernels.rotary_embedding(given["positions"], query, key, DIM, given["table"], True)


def rotate_fused(kernels, given, qkv, forms):
    query, key, _ = qkv.split([320, 128, 128], -1)
    query, key = (FORMS[form][0](part, None) for part, form in zip((query, key), forms, strict=True))
    rotate(kernels, given, query, key)
    return query * 2, key * 2


def decode(kernels, given, pool):
    token = given["token"]
    return kernels.gla_decode_inplace(token, token, token, token, pool, given["slots"], scale=0.5)


def multiply_into_a_clone(kernels, given, wide):
    """The product may not overlap its input, so this is valid only because of the clone."""
    return kernels.grouped_gemm(wide[:, :200], given["weights"], given["ends"], out=wide.clone())


#: The shape of the written tensor at a count of tokens, and the call.
CALLS = {
    "add": (lambda n: (n, DIM), lambda k, g, t, _: k.add(g["token"][:, 0], g["token"][:, 1], out=t)),
    "add in place": (lambda n: (n, DIM), lambda k, g, t, _: k.add(t, g["token"][:, 1], out=t)),
    "silu_and_mul": (lambda n: (n, 1024), lambda k, g, t, _: k.silu_and_mul(g["wide"], out=t)),
    "rope": (lambda n: (1, n, 5, DIM), lambda k, g, t, _: k.rope(t, g["table"], out=t)),
    "grouped_gemm": (lambda n: (n, 328), lambda k, g, t, _: multiply_into_a_clone(k, g, t)),
    "query alone": (lambda n: (n, 5, DIM), lambda k, g, t, _: rotate(k, g, t, None)),
    "fused qkv": (lambda n: (n, 576), rotate_fused),
    "pool": (lambda n: (POOL, HEADS, DIM, DIM), lambda k, g, t, _: decode(k, g, t)),
}


class Step(NamedTuple):
    call: str
    root: str
    forms: tuple[str, ...]
    #: What is done to the query and the key of a fused buffer.
    parts: tuple[str, str] = ("alias", "alias")
    #: Whether a clone from before the call is read after it.
    keeps_old: bool = False
    repeats: int = 1

    def shapes(self, tokens):
        """That of the root, and then the one after each form."""
        shapes = [CALLS[self.call][0](tokens)]
        for form in reversed(self.forms):
            shapes.insert(0, FORMS[form][1](shapes[0]))
        return shapes

    def run(self, kernels, given, tensor):
        root = tensor = ROOTS[self.root](tensor)
        for form, shape in zip(self.forms, self.shapes(len(given["token"]))[1:], strict=True):
            tensor = FORMS[form][0](tensor, shape)
        old = tensor.clone() if self.keeps_old else None
        results = [CALLS[self.call][1](kernels, given, tensor, self.parts) for _ in range(self.repeats)]
        # The root is read only now and then, since that keeps Inductor from writing into a part of it.
        return results[-1], tensor * 2, None if old is None else old * 2, root * 2 if len(self.forms) % 2 else None


def draw_step(draw):
    call = draw.choice([*CALLS, "fused qkv", "pool"])
    while True:
        forms = tuple(draw.choices(list(FORMS), k=draw.randint(0, 3)))
        parts = tuple(draw.choices(["alias", "clone", "detach", "contiguous"], k=2))
        step = Step(call, draw.choice(list(ROOTS)), forms, parts, draw.random() < 0.3, draw.choice([1, 1, 2]))
        # A form may need more axes than the tensor has.
        with contextlib.suppress(IndexError):
            step.shapes(1)
            return step


def arguments(steps, tokens, offset, device):
    """Small integers, so that torch's own steps are exact however Inductor fuses them."""
    generator = torch.Generator().manual_seed(tokens)

    def numbers(*shape, skip=0):
        flat = torch.randint(-4, 1, (skip + torch.Size(shape).numel(),), generator=generator)
        return flat.to(device, torch.float16)[skip:].view(shape)

    given = {
        "positions": torch.arange(1, tokens + 1, device=device),
        "slots": torch.arange(2, tokens + 2, dtype=torch.int32, device=device),
        "ends": torch.tensor([0, 1, tokens], dtype=torch.int32, device=device),
        "table": kernelforge.rope_table(16, DIM, device=device),
        "token": numbers(tokens, HEADS, DIM),
        "wide": numbers(tokens, 2048),
        "weights": numbers(3, 328, 200) / 256,
    }
    return given, [numbers(*step.shapes(tokens)[0], skip=offset if "offset" in step.root else 0) for step in steps]


def assert_as_eager(kernels, device, steps, *, tokens, dynamic, mode=torch.no_grad, backend="inductor"):
    """The second call has other offsets, for which Dynamo does not compile again, and with dynamic shapes more rows."""

    def model(given, tensors):
        return [step.run(kernels, given, tensor) for step, tensor in zip(steps, tensors, strict=True)]

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    for count, offset in ((tokens, 4096), (tokens + 1 if dynamic and tokens > 1 else tokens, 64)):
        with mode():
            ours, theirs = (arguments(steps, count, offset, device) for _ in range(2))
            got, wanted = compiled(*ours), model(*theirs)
        for at, step in enumerate(steps):
            # All of an input's storage is compared, so that a write beside the tensor shows too.
            both = [(results[at], given[1][at]._base) for results, given in ((got, ours), (wanted, theirs))]
            torch.testing.assert_close(*both, rtol=0, atol=0, msg=lambda text, step=step: f"{step}: {text}")


def check_seed(kernels, device, seed):
    draw = random.Random(seed)
    steps = [draw_step(draw) for _ in range(6)]
    tokens, dynamic, mode = (1, 5)[seed % 2], seed % 4 > 1, draw.choice([torch.no_grad, torch.inference_mode])
    # vLLM asks for the first version of torch's functionalisation.
    with compiling_afresh(enable_auto_functionalized_v2=seed % 3 > 0):
        assert_as_eager(kernels, device, steps, tokens=tokens, dynamic=dynamic, mode=mode)


@pytest.mark.parametrize("seed", range(8))
def test_any_written_tensor_gets_eagers_values(kernels, device, seed):
    check_seed(kernels, device, seed)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_cloned_and_detached_parts_of_a_product_at_one_token(kernels, device, backend):
    """With a plain custom op, Inductor puts each of these writes in the wrong place."""
    parts = [("clone", "clone"), ("detach", "detach"), ("alias", "detach")]
    steps = [Step("fused qkv", "product", (), each) for each in parts] + [Step("pool", "input", ("layer", "clone"))]
    with compiling_afresh(), pytest.warns(kernelforge.PoolCopyWarning, match="gla_decode_inplace: pool is a pool"):
        assert_as_eager(kernels, device, steps, tokens=1, dynamic=False, backend=backend)


@pytest.mark.filterwarnings("error::kernelforge.PoolCopyWarning")
def test_a_layer_of_a_pool_is_written_where_it_lies(kernels, device):
    with compiling_afresh():
        steps = [Step("pool", "input", ("layer",))]
        assert_as_eager(kernels, device, steps, tokens=3, dynamic=False, backend="inductor")


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_share_a_buffer_may_lie_elsewhere_in_the_next_call(kernels, device, dynamic):
    def model(given, query, key):
        rotate(kernels, given, query, key)
        return query * 2, key * 2

    torch.compiler.reset()
    compiled, (given, _) = torch.compile(model, fullgraph=True, dynamic=dynamic), arguments([], 3, 0, device)
    for query_at, key_at in ((0, 320), (0, 448), (192, 64)):
        buffers = [given["wide"][:, :576].clone() for _ in range(2)]
        parts = [(each[:, query_at : query_at + 320], each[:, key_at : key_at + 128]) for each in buffers]
        with compiling_afresh():
            got = compiled(given, *parts[0])
        torch.testing.assert_close((got, buffers[0]), (model(given, *parts[1]), buffers[1]), rtol=0, atol=0)


if __name__ == "__main__":
    for each in range(int(sys.argv[3]), int(sys.argv[4])):
        check_seed(kernelforge.load(sys.argv[1]), sys.argv[2], each)
        print("seed", each, "gives eager's values", flush=True)

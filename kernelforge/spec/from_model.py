"""From a Hugging Face `config.json` to the spec that its model needs."""

import json
import os
import re
from pathlib import Path
from typing import Any

from kernelforge.errors import SpecError, printable, quote
from kernelforge.keys import Json, Variant
from kernelforge.ops import known_ops
from kernelforge.ops.declaration import FLOAT_DTYPES
from kernelforge.ops.model import FeedForward, Model, Rotary, needs_of
from kernelforge.spec.reader import MAX_SIZE
from kernelforge.spec.suggestion import Suggestion

KNOWN_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_MOST_BYTES = 16 << 20
_ROPE_KEYS = ("rope_parameters", "rope_scaling")
#: Keys that show a kind of layer. One that is set, and that nothing here reads, is reported.
_LAYER_KEYS = re.compile(r"expert|moe_|^linear_|^mamba_|^vision_config$|^audio_config$")
_NO_OPS = "attention, norms, embeddings, dense products and any routing of tokens: kernelforge has no op for them"


class _Config:
    """As in `transformers`, a value of null counts as missing."""

    def __init__(self, path: Path) -> None:
        if os.path.isdir(path):
            path /= "config.json"
        self._name, self._read = printable(str(path)), set[str]()
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
            document = json.loads(data) if len(data) <= _MOST_BYTES else None
        except OSError as error:
            raise self.error(f"{error.strerror}; --model takes a config.json on this machine, or its folder") from None
        except (RecursionError, ValueError) as error:
            raise self.error(f"this is not JSON: {error}") from None
        if not isinstance(document, dict):
            raise self.error(f"a model's config is a JSON object of at most {_MOST_BYTES >> 20} MiB")
        # A multimodal config holds that of its language model.
        layers = document, document["text_config"] if isinstance(document.get("text_config"), dict) else {}
        self.values: Json = {name: value for layer in layers for name, value in layer.items() if value is not None}

    def error(self, problem: str) -> SpecError:
        return SpecError(f"{self._name}: {problem}")

    def get(self, *names: str, default: Any = None) -> Any:
        """The value under the first of these names that the config has."""
        self._read.update(names)
        return next((self.values[name] for name in names if name in self.values), default)

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        if (value := self.get(*names, default=default)) is None:
            raise self.error(f'it has no "{names[0]}"; --model reads Llama-, Qwen- and Mixtral-style configs')
        if type(value) is not int or not least <= value <= MAX_SIZE:
            name = next((name for name in names if name in self.values), names[0])
            raise self.error(f"{name} must be a positive integer, not {quote(str(value))}")
        return value

    def share(self, tp: int, *names: str, default: int | None = None, least: int = 1) -> int:
        """One GPU's part of a size."""
        if (size := self.size(*names, default=default, least=least)) % tp:
            raise self.error(f"--tp {tp} does not divide {next(n for n in names if n in self.values)}={size}")
        return size // tp

    def unread(self) -> list[str]:
        return [
            key for key, value in self.values.items() if value and key not in self._read and _LAYER_KEYS.search(key)
        ]


def _rotary(config: _Config, tp: int) -> Rotary | str:
    """The heads that are rotated, or why they are left out."""
    parameters = config.get(*_ROPE_KEYS)
    parameters = parameters if isinstance(parameters, dict) else {}
    heads, q_heads = config.size("num_attention_heads"), config.share(tp, "num_attention_heads")
    if config.get("kv_lora_rank"):
        return "RoPE: in latent attention, its shapes depend on the server"
    if "mrope_section" in parameters:
        return "RoPE: this model's has several positions for each token"
    kv_heads = config.size("num_key_value_heads", default=heads)
    if kv_heads % tp and tp % kv_heads:
        raise config.error(f"--tp {tp} neither divides num_key_value_heads={kv_heads} nor is a multiple of it")
    default = 128 if config.get("model_type") == "qwen3" else config.size("hidden_size") // heads
    head_size = config.size("head_dim", default=default)
    share = parameters.get("partial_rotary_factor") or config.get("partial_rotary_factor", default=1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise config.error(f"partial_rotary_factor must be above 0 and at most 1, not {quote(str(share))}")
    # With more GPUs than key heads, each GPU has a copy of one.
    return Rotary(q_heads, max(kv_heads // tp, 1), head_size, int(head_size * share))


def _feed_forwards(config: _Config, tokens: int, tp: int) -> tuple[FeedForward, ...]:
    experts = config.size("num_local_experts", "num_experts", default=0, least=0)
    layers = []
    if experts:
        width = config.share(tp, "moe_intermediate_size", "intermediate_size")
        layers.append(FeedForward(width, tokens * config.size("num_experts_per_tok"), experts))
        if shared := config.share(tp, "shared_expert_intermediate_size", default=0, least=0):
            layers.append(FeedForward(shared, tokens))
    if not experts or config.get("mlp_only_layers") or config.size("decoder_sparse_step", default=1) > 1:
        layers.append(FeedForward(config.share(tp, "intermediate_size"), tokens))
    return tuple(layers)


def suggest_from_model(path: Path, *, tokens: int, tp: int, dtype: str | None) -> Suggestion:
    config = _Config(path)
    kind, hidden = str(config.get("model_type", default="unnamed")), config.size("hidden_size")
    if kind not in KNOWN_TYPES and not config.get("rope_theta", *_ROPE_KEYS):
        raise config.error(f"a {quote(kind)} model with no RoPE is not Llama-, Qwen- or Mixtral-style")
    if (dtype := dtype or config.get("dtype", "torch_dtype")) not in FLOAT_DTYPES:
        found = f"its dtype is {quote(str(dtype))}" if dtype else "it states no dtype"
        raise config.error(f"{found}; give --dtype as one of {', '.join(FLOAT_DTYPES)}")

    rotary = _rotary(config, tp)
    model = Model(
        dtype=str(dtype),
        tokens=tokens,
        hidden=hidden,
        rotary=rotary if isinstance(rotary, Rotary) else None,
        activation=str(config.get("hidden_activation", "hidden_act", default="silu")),
        feed_forwards=_feed_forwards(config, tokens, tp),
        is_quantised=bool(config.get("quantization_config")),
    )
    needs = [*([rotary] if isinstance(rotary, str) else []), *needs_of(model)]
    variants = sorted({need for need in needs if isinstance(need, Variant)})
    for variant in variants:
        sizes = dict(variant.highest.dims)
        for name, size in sizes.items():
            if not 0 < size <= MAX_SIZE:
                raise config.error(f"{variant.op}'s {name}={size} must be from 1 to 2**40")
        if violation := known_ops()[variant.op].signature.violation(sizes):
            raise config.error(f"{variant.op}'s {violation.reason}")

    notes = [f"For a {quote(kind)} model in {dtype}, with --max-tokens {tokens} and --tp {tp}."]
    if kind not in KNOWN_TYPES:
        notes.append("That type was read as Llama's: check that its MLP is gated, and that its RoPE is NeoX's.")
    left_out = [_NO_OPS, *(need for need in needs if isinstance(need, str))]
    if unread := config.unread():
        left_out.append(f"the layers that {', '.join(map(quote, unread))} describe")
    return Suggestion(tuple(notes), tuple(variants), (), tuple(left_out))

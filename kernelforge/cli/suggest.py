"""The suggest command."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, print_json
from kernelforge.frontend.declaration import FLOAT_DTYPES
from kernelforge.frontend.loader import available_ops, load_folders
from kernelforge.integrations.huggingface.suggest import ENGINES, suggest_from_model
from kernelforge.spec.from_misses import suggest_from_misses
from kernelforge.store.cache import Cache


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT


@click.command()
@click.argument("logs", metavar="[MISS_LOG]...", nargs=-1, type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--model",
    type=click.Path(),
    metavar="MODEL",
    help="In place of logs: a Hugging Face model on this machine, such as a Llama, Qwen, Gemma or DeepSeek."
    " Give its folder, its config.json, or its id in the Hugging Face cache.",
)
@click.option(
    "--engine",
    type=click.Choice(ENGINES, case_sensitive=False),
    help="Give what the vLLM plug-in asks for, or add the norms and products of a Llama in transformers.",
)
@click.option(
    "--block-size",
    type=click.IntRange(1),
    default=16,
    show_default=True,
    metavar="N",
    help="vLLM's --block-size: the tokens in a page of its KV cache.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=8192,
    show_default=True,
    metavar="N",
    help="The most tokens in one forward pass, over the whole batch.",
)
@click.option(
    "--tp", type=click.IntRange(1), default=1, show_default=True, metavar="N", help="GPUs in tensor parallel."
)
@click.option("--dtype", type=click.Choice(FLOAT_DTYPES), help="The model's dtype. Default: the config's.")
@options.plugins
@options.common
def suggest(
    logs: Sequence[Path],
    model: str | None,
    engine: str | None,
    block_size: int,
    max_tokens: int,
    tp: int,
    dtype: str | None,
    plugins: Sequence[Path],
    cache: Cache,
    as_json: bool,
) -> None:
    """Print a spec that covers logged misses, or a model."""
    if bool(logs) == bool(model):
        raise click.UsageError("give either miss logs or --model")
    if model and plugins:
        raise click.UsageError("--plugin goes with miss logs")
    if engine != "vllm" and _is_given("block_size"):
        raise click.UsageError("--block-size goes with --engine vllm")
    if model:
        suggestion = suggest_from_model(
            model, tokens=max_tokens, tp=tp, dtype=dtype, engine=engine, page_size=block_size
        )
    else:
        for name in ("engine", "max_tokens", "tp", "dtype"):
            if _is_given(name):
                raise click.UsageError(f"--{name.replace('_', '-')} goes with --model")
        suggestion = suggest_from_misses(logs, available_ops(load_folders(plugins)), plugins)

    if as_json:
        variants = [variant.to_json() for variant in suggestion.variants]
        print_json({"spec": suggestion.to_yaml(), "variants": variants, "left_out": suggestion.left_out})
        return
    click.echo(suggestion.to_yaml(), nl=False)
    # On a terminal, the spec's own comments have just said all this.
    if not sys.stdout.isatty():
        for text in suggestion.left_out:
            Terminal().notice(f"left out {text}")
        if not suggestion.variants:
            Terminal().notice("there is nothing to build")

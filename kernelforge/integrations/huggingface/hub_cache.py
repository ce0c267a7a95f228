"""Finds the model that a user names, as a path or in Hugging Face's cache. Nothing is downloaded."""

import os
import re
from pathlib import Path

from kernelforge.errors import SpecError, printable
from kernelforge.integrations.huggingface.config import MODEL_FORMS

_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def _cache_folder() -> Path:
    """Where `huggingface_hub` keeps models."""
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _ids_with_name(cache: Path, name: str) -> list[str]:
    """The cached models of any owner that have this name, in any letter case."""
    try:
        folders = sorted(os.listdir(cache))
    except OSError:
        return []
    ids = [each.removeprefix("models--").replace("--", "/") for each in folders if each.startswith("models--")]
    return [each for each in ids if each.rpartition("/")[2].lower() == name.lower()]


def find_model(given: str) -> Path:
    """A config.json or its folder. A path wins over an id, as it does in `transformers` and vLLM."""
    if os.path.lexists(given) or given.endswith(".json") or not _MODEL_ID.fullmatch(given):
        return Path(given)
    cache = _cache_folder()
    repository = cache / f"models--{given.replace('/', '--')}"
    if not os.path.isdir(repository):
        alike = _ids_with_name(cache, given.rpartition("/")[2])
        hint = f" (did you mean {printable(' or '.join(alike))}?)" if alike else ""
        raise SpecError(
            f"{given}: no such file or folder, and no such model in {printable(str(cache))}{hint}; {MODEL_FORMS}"
        )

    try:
        commit = (repository / "refs" / "main").read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        commit = ""
    snapshot = repository / "snapshots" / commit
    if not commit.isalnum() or not os.path.isfile(snapshot / "config.json"):
        raise SpecError(
            f"{given}: {printable(str(repository))} has no config.json of the main branch;"
            f" run `hf download {given} config.json`, or give the folder of a snapshot"
        )
    return snapshot

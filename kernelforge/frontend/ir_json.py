"""A function's IR as JSON, and back. This imports TileLang.

TileLang 0.1.12 writes every layout in one set of variables, its placeholders, which it knows by identity. TVM's JSON
would bring back copies of them, and a layout in those means nothing. So each is saved as its place in that set.
"""

import functools
import json
import os
from typing import Any

import tilelang.language as T
import tvm_ffi
from tilelang import tvm
from tvm_ffi.dataclasses import py_class

_PLACEHOLDER = "kernelforge.Placeholder"
_MOST_AXES = 16


@functools.cache
def _placeholders() -> list[Any]:
    """There are none in a TileLang whose layouts each have their own variables."""
    one, other = (T.Fragment((2,), forward_fn=lambda i, copy: (copy, i), replicate=2).forward_thread for _ in range(2))
    if not one.same_as(other):
        return []
    return [one, *T.Layout((2,) * _MOST_AXES, lambda *indices: list(indices)).get_forward_vars()]


@py_class(_PLACEHOLDER)
class _Placeholder(tvm_ffi.Object):  # type: ignore[misc]
    """TVM loads a node of this type as whatever its function returns."""

    @staticmethod
    def __data_from_json__(place: int) -> Any:
        return _placeholders()[place]


def save(function: Any) -> str:
    """It holds no folder's name."""
    graph = json.loads(tvm.ir.save_json([function, *_placeholders()]))
    nodes = graph["nodes"]
    graph["root_index"], *indices = nodes.pop()["data"]
    for place, index in enumerate(indices):
        nodes[index] = {"type": _PLACEHOLDER, "data": place}
    for node in (node for node in nodes if node["type"] == "ir.SourceName"):
        node["data"] = os.path.basename(node["data"])
    return json.dumps(graph, separators=(",", ":"))


def load(text: str) -> Any:
    """TVM can read it only once this module has registered `_Placeholder`."""
    return tvm.ir.load_json(text)

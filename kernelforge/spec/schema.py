"""A JSON Schema of specs, for editors. It has the plain spellings, and leaves rules between values to the reader."""

from collections.abc import Iterable, Mapping

from kernelforge.frontend.declaration import Op
from kernelforge.frontend.jit.entry import STRATEGIES
from kernelforge.keys import Json
from kernelforge.spec.jit_entries import PLACE
from kernelforge.spec.reader import VERSION
from kernelforge.spec.sizes import MAX_SIZE
from kernelforge.targets import TARGETS

_NUMBER = "[1-9][0-9]*(_[0-9]+)*"


def _some(item: Json) -> Json:
    """One, or a list of them."""
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": 1}]}


def _names(names: Iterable[str]) -> Json:
    return _some({"enum": [{"true": True, "false": False}.get(name, name) for name in names]})


def _mapping(properties: Json, required: Iterable[str] = ()) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _entry(op: Op) -> Json:
    """The rules for an entry that names this op, but for the name itself."""
    dims = {dim.name: {"$ref": f"#/definitions/{'ranges' if dim.ranged else 'sizes'}"} for dim in op.dims}
    return {
        "dtypes": _names(op.dtypes),
        "shapes": _some(_mapping(dims, (dim.name for dim in op.dims if dim.default is None))),
        "options": _mapping({name: _names(values) for name, values in op.options.items()}),
        "strategies": _names(op.strategies),
        "tune_at": _mapping({dim.name: {"$ref": "#/definitions/sizes"} for dim in op.dims if dim.ranged}),
    }


def _jit_entry() -> Json:
    def by_name(description: str, values: Json) -> Json:
        return {"description": description, "type": "object", "additionalProperties": values}

    place = {"type": "string", "pattern": f"^{PLACE.pattern}$"}
    literals = _some({"type": ["number", "boolean", "null", "string"]})
    properties = {
        "name": {"description": "The op's name. Default: the function's.", "type": "string"},
        "jit": {"description": "A TileLang function, as module:name or file.py:name", **place},
        "args": by_name("Its compile-time arguments. Lists and ranges multiply out.", literals),
        "dynamic": by_name("The ranges of its run-time sizes", {"$ref": "#/definitions/ranges"}),
        "tune": by_name("The arguments that the tuner chooses", literals),
        "tune_at": by_name("For a dynamic size, the sizes to tune at", {"$ref": "#/definitions/sizes"}),
        "strategies": {"description": "The strategies that may serve it", **_names(STRATEGIES)},
        "reference": {"description": "The function in torch", **place},
        "inputs": {"description": "A function of (sizes, generator) that gives a call's arguments", **place},
    }
    return _mapping(properties, ["jit"])


def spec_schema(ops: Mapping[str, Op]) -> Json:
    families: list[tuple[list[str], Json]] = []
    for name, op in sorted(ops.items()):
        own = _entry(op)
        if alike := next((names for names, rules in families if rules == own), None):
            alike.append(name)
        else:
            families.append(([name], own))

    described = {
        "op": "An op, or a list of ops with the same dimensions",
        "dtypes": "The dtypes to build",
        "shapes": "Mappings of the op's dimensions. Lists multiply out.",
        "options": "Values for the op's options",
        "strategies": "The strategies that may serve it",
        "tune_at": "For a ranged dimension, the sizes to tune at",
    }
    entry = _mapping({key: {"description": text} for key, text in described.items()}, ("op", "dtypes", "shapes"))
    entry["properties"]["op"] |= _names(sorted(ops))
    entry["allOf"] = [
        {
            "if": {
                "properties": {"op": {"anyOf": [{"enum": names}, {"type": "array", "contains": {"enum": names}}]}},
                "required": ["op"],
            },
            "then": {"properties": rules},
        }
        for names, rules in families
    ]
    root = {
        "version": {"description": "The spec format", "const": int(VERSION)},
        "name": {"description": "What the cache knows this spec by", "type": ["string", "number"]},
        "targets": {"description": "What to build for, unless --target says", **_names(TARGETS)},
        "plugins": {"description": "Folders of your own ops, relative to this file", **_some({"type": "string"})},
        "kernels": _some(
            {
                "if": {"required": ["jit"]},
                "then": {"$ref": "#/definitions/jit"},
                "else": {"$ref": "#/definitions/entry"},
            }
        ),
    }
    # The bounds apply to a number, and the pattern to a string.
    size = {"type": ["integer", "string"], "minimum": 1, "maximum": MAX_SIZE, "pattern": f"^{_NUMBER}$"}
    span = size | {"pattern": rf"^{_NUMBER}( *\.\. *{_NUMBER})?$"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "kernelforge spec",
        **_mapping(root, ["kernels"]),
        "definitions": {"entry": entry, "jit": _jit_entry(), "sizes": _some(size), "ranges": _some(span)},
    }

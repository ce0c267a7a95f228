"""Which of its tensors a traced function may read and write. In doubt, it may."""

from typing import Any, NamedTuple

from tilelang import tvm

tirx = tvm.tirx
_READS, _WRITES = 1, 2
#: The intrinsics that take a place in a tensor and say what they do there, with the place of the argument that says so.
_MASKS = {"tl.region": 1, "tl.tileop.region": 1, "tl.access_ptr": -1, "tirx.tvm_access_ptr": -1}
_ONLY_READING = ("tl.__ldg", "tl.prefetch_l2")


class Accesses(NamedTuple):
    #: The places of parameters.
    read: frozenset[int]
    written: frozenset[int]
    #: Whether it makes tensors of addresses that it is given as numbers.
    follows_pointers: bool
    multiplies_matrices: bool


def find_accesses(function: Any) -> Accesses:
    places = {
        function.buffer_map[each].data: at for at, each in enumerate(function.params) if each in function.buffer_map
    }
    found: list[Any] = []
    tirx.stmt_functor.post_order_visit(function.body, found.append)
    masks, named = dict.fromkeys(places.values(), 0), set[Any]()

    def note(pointer: Any, mask: int) -> None:
        if pointer in places:
            masks[places[pointer]] |= mask

    calls = [(str(getattr(node.op, "name", "")), node) for node in found if isinstance(node, tirx.Call)]
    for name, call in calls:
        takes_places = name in _MASKS or "address_of" in name or name.startswith("tl.tileop.")
        stated = call.args[_MASKS[name]] if name in _MASKS else None
        mask = int(stated) if isinstance(stated, tirx.IntImm) else _READS if name in _ONLY_READING else _READS | _WRITES
        for position, argument in enumerate(call.args):
            is_place = takes_places and (position == 0 or name not in _MASKS)
            if isinstance(argument, tirx.Var):
                note(argument, mask)
            elif is_place and isinstance(argument, tirx.BufferLoad | tirx.BufferRegion):
                note(argument.buffer.data, mask)
                named.add(argument)
    for node in found:
        if isinstance(node, tirx.BufferStore):
            note(node.buffer.data, _WRITES)
        elif isinstance(node, tirx.BufferLoad) and node not in named:
            note(node.buffer.data, _READS)
        elif isinstance(node, tirx.Bind) and isinstance(node.value, tirx.Var):
            note(node.value, _READS | _WRITES)
        elif isinstance(node, tirx.SBlock):
            for match in node.match_buffers:
                note(match.source.buffer.data, _READS | _WRITES)
    return Accesses(
        read=frozenset(place for place, mask in masks.items() if mask & _READS),
        written=frozenset(place for place, mask in masks.items() if mask & _WRITES),
        follows_pointers=any(
            name == "tirx.reinterpret" and str(call.dtype) == "handle" and str(call.args[0].dtype) != "handle"
            for name, call in calls
        ),
        multiplies_matrices=any("gemm" in name or "mma" in name for name, _ in calls),
    )

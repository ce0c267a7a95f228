"""A program: a traced TileLang function with its options. The compiler does not know where one came from."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from kernelforge.errors import BuildError

#: The host call by which a function asks for a memset. It takes an address, a byte and a length.
MEMSET = "kernelforge.memset"


class Program(NamedTuple):
    """The options are those of `tilelang.compile`, and add to the ones that the function states itself."""

    function: Any
    pass_configs: Mapping[Any, Any] = MappingProxyType({})
    compile_flags: Sequence[str] | str = ()

    def all_pass_configs(self) -> dict[str, Any]:
        """By name. Those that were given win over the function's own."""
        merged = {**self.function.attrs.get("tilelang_pass_configs", {}), **(self.pass_configs or {})}
        return {str(getattr(name, "value", name)): value for name, value in merged.items()}

    def all_compile_flags(self) -> list[str]:
        """The function's own come first. One string may hold several flags."""
        given = [self.compile_flags] if isinstance(self.compile_flags, str) else self.compile_flags or ()
        return [str(flag) for flag in (*self.function.attrs.get("tilelang_compile_flags", ()), *given)]


def trace_op(package: str, kernel: object) -> tuple[Program, Path]:
    """Run an op's `build` for one `Kernel`. Also returns the op's folder, which holds any headers of its own."""
    from tilelang import tvm

    module = importlib.import_module(f"{package}.kernel")
    built = module.build(kernel)
    program = built if isinstance(built, Program) else Program(built)
    if not isinstance(program.function, tvm.tirx.PrimFunc):
        found = type(program.function).__name__
        raise BuildError(f"build() must return a function made with @T.prim_func, not {found}")
    return program, Path(str(module.__file__)).parent

"""The libraries that the tuner measures: one for each family, with every config that compiles.

They are found by the kernel's source and not by the tools, so a machine that has no compiler can use them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import as_completed
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.buckets import plan_trials
from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import allowed_configs
from kernelforge.compiler.compiling import Compiler, open_compiler
from kernelforge.compiler.digest import digest
from kernelforge.compiler.link import link, link_parts
from kernelforge.compiler.lowered import Lowered
from kernelforge.compiler.objects import kernel_source, object_parts, traced_programs
from kernelforge.compiler.staleness import NO_CODE, config_fingerprint
from kernelforge.errors import BuildError, CacheError, KernelError
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Config, Key
from kernelforge.spec import Spec, ops_of
from kernelforge.store import files
from kernelforge.store.cache import Cache
from kernelforge.targets import Target


class Family(NamedTuple):
    """The kernels that a spec's keys share: each config, with each choice of the implied options."""

    op: Op
    key: Key
    target: Target
    configs: tuple[Config, ...]

    def kernels(self, configs: Iterable[Config]) -> list[Kernel]:
        return [Kernel(each, config, self.target) for each in self.op.signature.expand(self.key) for config in configs]

    @property
    def name(self) -> str:
        programs = traced_programs(self.op, self.kernels(self.configs))
        return digest(kernel_source(self.op), self.op.signature, self.key, self.target, *programs)


class Candidates(NamedTuple):
    binary: bytes
    #: The configs that compiled. The library holds their kernels, sorted.
    configs: tuple[Config, ...]
    #: Why each of the others did not.
    failures: Mapping[Config, str]
    versions: dict[str, str]
    #: Those of all the configs, by name.
    fingerprints: Mapping[str, str]


def families(specs: Sequence[Spec], target: Target) -> dict[Key, Family]:
    ops, configs = ops_of(specs), dict[Key, set[Config]]()
    for request in (request for spec in specs for request in spec.requests):
        key = (op := ops[request.variant.op]).signature.family(request.variant.lowest)
        configs.setdefault(key, set()).update(allowed_configs(op, key, target, request.strategies))
    return {key: Family(ops[key.op], key, target, tuple(sorted(configs[key]))) for key in sorted(configs)}


def missing_tool(target: Target) -> str | None:
    try:
        toolchain.compile_versions(target), toolchain.link_versions()
    except BuildError as error:
        return str(error)
    return None


def _tools(op: Op, target: Target) -> str:
    return digest(object_parts(op, target), link_parts(target))


def find_candidates(cache: Cache, family: Family, *, any_tools: bool = False) -> Candidates | None:
    """A damaged file counts as absent."""
    try:
        line, _, binary = files.read_sealed(cache.candidates_path(family.name)).partition(b"\n")
    except CacheError:
        return None
    header = files.decode(cache.path, line)
    configs = tuple(map(Config.from_json, header["configs"]))
    failures = {Config.from_json(each): each["reason"] for each in header["failures"]}
    if not (any_tools or header["tools"] == _tools(family.op, family.target)):
        return None
    is_whole = {*configs, *failures} >= set(family.configs)
    return Candidates(binary, configs, failures, header["versions"], header["fingerprints"]) if is_whole else None


class _Assembly:
    """Compiles a family, leaving out each config that fails."""

    def __init__(self, family: Family, compiler: Compiler) -> None:
        self._family, self._compiler, self.failures = family, compiler, dict[Config, str]()
        self._lowered: dict[Kernel, Callable[[], Lowered]] = {}
        for plan in plan_trials(family.op, family.target, family.kernels(family.configs)).objects:
            self._lowered |= zip(plan.kernels, compiler.lower(plan), strict=True)
        found = dict.fromkeys(self._lowered, NO_CODE)
        for kernel, wait in self._lowered.items():
            try:
                found[kernel] = wait().entry["fingerprint"]
            except KernelError as error:
                self._reject(kernel.config, error)
        self.fingerprints = {str(each): config_fingerprint(family.kernels([each]), found) for each in family.configs}

    @property
    def configs(self) -> tuple[Config, ...]:
        return tuple(config for config in self._family.configs if config not in self.failures)

    def library(self) -> bytes:
        """Where they fail together, they are tried alone: those that the log names, and if need be all."""
        while self.configs:
            try:
                return self._link(self.configs)
            except KernelError as error:
                named = [kernel.config for kernel in self._family.kernels(self.configs) if self._is_in(error, kernel)]
                if not (
                    self._reject_each_that_fails(dict.fromkeys(named)) or self._reject_each_that_fails(self.configs)
                ):
                    raise
        return b""

    def _is_in(self, error: KernelError, kernel: Kernel) -> bool:
        return str(kernel) in error.reason or self._lowered[kernel]().entry["symbol"] in error.reason

    def _reject(self, config: Config, error: KernelError) -> None:
        self.failures.setdefault(config, f"it does not compile: {error.reason}")

    def _reject_each_that_fails(self, suspects: Iterable[Config]) -> bool:
        """Returns whether any did."""
        before = len(self.failures)
        for config in suspects:
            try:
                self._link([config])
            except KernelError as error:
                self._reject(config, error)
        return len(self.failures) > before

    def _link(self, configs: Sequence[Config]) -> bytes:
        """Unlike a build, this keeps no objects, and lowers nothing again when a config is left out."""
        plan = plan_trials(self._family.op, self._family.target, self._family.kernels(configs))
        groups = [[self._lowered[kernel]() for kernel in item.kernels] for item in plan.objects]
        return link(plan, list(map(self._compiler.compile, groups)))


def make_candidates(cache: Cache, family: Family, compiler: Compiler) -> Candidates:
    """Compile and store them."""
    assembly = _Assembly(family, compiler)
    binary, configs, failures = assembly.library(), assembly.configs, assembly.failures
    made = Candidates(binary, configs, failures, toolchain.compile_versions(family.target), assembly.fingerprints)
    header = {
        "configs": [config.to_json() for config in configs],
        "failures": [{**config.to_json(), "reason": reason} for config, reason in failures.items()],
        "versions": made.versions,
        "fingerprints": made.fingerprints,
        "tools": _tools(family.op, family.target),
    }
    files.write_sealed(cache.candidates_path(family.name), files.encode(header) + binary)
    return made


def store_candidates(builder: Builder, work: Sequence[tuple[Spec, Target]]) -> None:
    """Make those that the cache lacks, and name each config that does not compile."""
    cache, missing = builder.cache, list[Family]()
    cache.prepare()
    for target in dict.fromkeys(target for _, target in work):
        wanted = families([spec.on(target) for spec, each in work if each == target], target).values()
        missing += [family for family in wanted if not find_candidates(cache, family)]
    with (
        open_compiler(builder.jobs, builder.cluster, builder.progress) as compiler,
        builder.progress.task("compiling candidates", len(missing)) as advance,
    ):
        making = {compiler.start(make_candidates, cache, family, compiler): family for family in missing}
        for done in as_completed(making):
            family = making.pop(done)
            for kernel in family.kernels(failures := done.result().failures):
                builder.progress.notice(f"left out {kernel}: {' '.join(failures[kernel.config].splitlines()[:3])}")
            advance()

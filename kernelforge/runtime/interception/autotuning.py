"""TileLang's autotuner under interception. Its trials are not recorded and its winner is, so a later run needs none."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from tilelang.autotuner.param import AutotuneResult, CompileArgs

from kernelforge.frontend.traced import name_of, shown
from kernelforge.keys import Json
from kernelforge.runtime.interception.supplier import Request, Supplier, activity, from_jit
from kernelforge.store.files import checksum
from kernelforge.store.programs import Listing

Function = Callable[..., Any]


class _Asked(BaseException):
    """It carries a request out of the autotuner's own compile function, before anything is compiled."""

    def __init__(self, request: Request) -> None:
        self.request = request


class _Probe(list[Any]):
    """A trial that only wants to know the program."""


def give_trial(request: Request) -> Any:
    if isinstance(activity.trial, _Probe):
        raise _Asked(request)
    return from_jit(request)


@contextlib.contextmanager
def _as_trial(called: list[Any]) -> Iterator[None]:
    before, activity.trial = activity.trial, called
    try:
        yield
    finally:
        activity.trial = before


def set_up(supplier: Supplier, original: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The original looks for a GPU and for nvcc, so it waits until there are to be trials."""
    if not supplier.catalogue:
        return original(tuner, *args, **kwargs)
    given = dict(zip(("out_idx", "target", "execution_backend", "target_host"), args, strict=False)) | kwargs
    tuner.compile_args = CompileArgs(**given)
    tuner.kernelforge_set_up = lambda: original(tuner, *args, **kwargs)
    return tuner


def _text(config: Json | None) -> str:
    return json.dumps({name: shown(value) for name, value in sorted((config or {}).items())})


class _Tuning:
    def __init__(self, tuner: Any) -> None:
        self._tuner, self.function = tuner, name_of(tuner.fn)
        self._compile = tuner.jit_compile or tuner._default_compile
        #: It tells apart the calls of one function, which may have one program and different winners.
        self.call = checksum(repr(tuner._kernel_parameters).encode())[:8]

    @functools.cached_property
    def configs(self) -> list[Json | None]:
        """Only None, where the call itself gives the values that would be tuned."""
        tuner = self._tuner
        args, kwargs = tuner._kernel_parameters or ((), ())
        configs = list(tuner.configs(*args, **dict(kwargs)) if callable(tuner.configs) else tuner.configs)
        given = {*list(tuner._function_parameters or ())[: len(args)], *dict(kwargs)}
        return [None] if configs and given.intersection(configs[0]) else configs

    def own(self, config: Json | None) -> Json | None:
        """A winner from TileLang's cache has been through JSON, which makes a list of a tuple."""
        stored = json.dumps(config, sort_keys=True, default=str)
        return next((each for each in self.configs if json.dumps(each, sort_keys=True, default=str) == stored), config)

    def request(self, config: Json | None) -> Request:
        """That of one config. This only traces."""
        values = {"__pass_configs__" if name == "pass_configs" else name: each for name, each in (config or {}).items()}
        try:
            with _as_trial(_Probe()):
                request: Request = self._compile(**values).kernelforge_request
        except _Asked as asked:
            return asked.request
        return request

    def listing(self, request: Request, config: Json | None, result: Any = None) -> Listing:
        latencies = {name: getattr(result, name, None) for name in ("latency", "ref_latency")}
        winner = {"config": _text(config), "call": self.call, **latencies}
        return request.describe()._replace(function=self.function, winner=winner)

    def with_trials(self, run: Callable[[], Any]) -> Any:
        tuner, called = self._tuner, list[Any]()

        def compile_trial(**config: Any) -> Any:
            with _as_trial(called):
                return self._compile(**config)

        getattr(tuner, "kernelforge_set_up", bool)()
        tuner.jit_compile = compile_trial
        try:
            with _as_trial(called):
                return run()
        finally:
            tuner.jit_compile = self._compile
            # They would give out a trial's kernel again, and it would never be recorded.
            for function in called:
                function._kernel_cache.clear()


def _built_winner(supplier: Supplier, tuning: _Tuning) -> AutotuneResult | None:
    """A recorded winner whose config still gives the same program, or else a config that a `jit` entry has built."""
    assert supplier.catalogue
    configs = {_text(config): config for config in tuning.configs}
    name = tuning.function.rpartition(":")[2]
    known = supplier.catalogue.named(name)
    winners = [each for each in known if each.winner]
    winners.sort(key=lambda each: (_won(each)["call"] != tuning.call, _won(each)["latency"] is None))
    from_specs = supplier.catalogue.from_specs(name)
    texts = [*(_won(each)["config"] for each in winners), *(configs if from_specs else ())]
    for text in dict.fromkeys(text for text in texts if text in configs):
        # The autotuner, too, passes over a config that cannot be traced.
        with contextlib.suppress(Exception):
            request = tuning.request(configs[text])
            won = next((_won(each) for each in winners if each.digest == request.traced.digest), {})
            if supplier.catalogue.has(request.traced.digest) and (won or request.traced.digest in from_specs):
                result = {"latency": won.get("latency"), "config": configs[text], "ref_latency": won.get("ref_latency")}
                kernel = supplier.served(request).update_tuner_result(**result)
                return AutotuneResult(**result, func=kernel.prim_func, kernel=kernel)
    return None


def _won(listing: Listing) -> Json:
    return listing.winner or {}


def _first_that_traces(tuning: _Tuning) -> tuple[Json | None, Request]:
    *earlier, last = tuning.configs or [None]
    for config in earlier:
        with contextlib.suppress(Exception):
            return config, tuning.request(config)
    return last, tuning.request(last)


def run(supplier: Supplier, original: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tuning = _Tuning(tuner)
    if supplier.catalogue:
        if tuning.configs == [None]:
            kernel = supplier.give(tuning.request(None))
            return AutotuneResult(func=kernel.prim_func, kernel=kernel)
        if result := _built_winner(supplier, tuning):
            return result
        config, request = _first_that_traces(tuning)
        listing = tuning.listing(request, config)
        if not supplier.falls_back:
            # There will be no trials, so this config is the one to build.
            supplier.record(request, listing)
        supplier.report(listing)
    result = tuning.with_trials(lambda: original(tuner, *args, **kwargs))
    request = tuning.request(config := tuning.own(result.config))
    listing = request.describe() if config is None else tuning.listing(request, config, result)
    supplier.record(request, listing, result.kernel)
    return result

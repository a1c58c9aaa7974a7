"""Compiling one variant under an executor, with whichever front end can expose its draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from rngparity.backends.executor import Executor
from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.pinning.compiling import Compiled
from rngparity.pinning.loose_draws import listening
from rngparity.running.evidence import Evidence
from rngparity.running.isolation import Isolation
from rngparity.running.leaves import outputs_of
from rngparity.running.reference import Reference
from rngparity.running.variants import Variant, wrap
from rngparity.tracing.draw import Sighting, Site
from rngparity.tracing.dynamo import Observation, observing
from rngparity.tracing.kernels import Interceptor, KernelCall
from rngparity.tracing.selection import chosen_draws, spread

Split = Callable[[Any], tuple[Any, list[Sighting], int]]
"""Parts a compiled function's result into the program's own, the sightings, and a count of extra outputs."""


class CompiledVariant:
    """Attributes:
    watching: Also note the draws that run outside any graph.
    """

    def __init__(self, reference: Reference, executor: Executor, variant: Variant) -> None:
        self.watching = False
        self._executor, self._names = executor, variant.outputs
        self._isolation = Isolation(reference.functions)
        self._split: Split = lambda result: (result, [], 0)
        self._dynamo_exposure = None
        with self._isolation.active():
            if executor.traits.lowers_programs:
                self._lower(reference, variant)
                return
            paths = None if variant.outputs is None else [reference.paths[name] for name in variant.outputs]
            self._compiled = executor.compile(wrap(reference.subject.fn, paths))
        if not callable(self._compiled):
            raise TypeError(f"compile() returned {type(self._compiled).__name__}, not a callable")
        if not self.is_thunders:
            self._dynamo_exposure = variant.exposure
        elif variant.exposure is not None:
            from rngparity.tracing.thunder_traces import exposed

            if isinstance(self._compiled, Compiled):  # once pinned, the draws could not be found
                jitted, self._split = exposed(self._compiled.jitted, variant.exposure)
                self._compiled.pin_jitted(jitted)
            else:
                self._compiled, self._split = exposed(self._compiled, variant.exposure)

    @property
    def is_thunders(self) -> bool:
        jitted = self._compiled.jitted if isinstance(self._compiled, Compiled) else self._compiled
        return hasattr(jitted, "_lc_cd")  # the mark of `thunder.jit`

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
        traits = self._executor.traits
        with (
            self._isolation.active(),
            observing(self._dynamo_exposure) as seen,
            recording_segments() if traits.segments else nullcontext() as cuts,
            _watcher(seen) if self.watching else nullcontext(),
        ):
            result, sightings, extras = self._split(self._compiled(*args, **kwargs))
        outputs = outputs_of(result) if self._names is None else dict(zip(self._names, result, strict=True))
        own_graphs = bool(seen.graphs) and not self.is_thunders
        return outputs, Evidence(
            self._executor.coverage(self._compiled, seen),
            None if cuts is None else tuple(cuts),
            sightings or ([] if self.is_thunders else seen.sightings),
            extras + seen.extras,
            own_graphs,
        )

    def _lower(self, reference: Reference, variant: Variant) -> None:
        """A generated program needs no front end: it is simply rewritten to return other values."""
        program = reference.subject.fn.program  # type: ignore[attr-defined]
        self._names = variant.outputs or tuple(reference.paths)
        by_name = dict(zip(reference.paths, program.outputs, strict=True))
        own = [by_name[name] for name in self._names]
        program, wanted = program.returning(own), []
        if variant.exposure is not None:
            wanted = chosen_draws(variant.exposure, program.draws, program.live_draws)
            wanted += spread(program.intermediates) if variant.exposure.intermediates else []
        returned = list(dict.fromkeys(own + wanted))
        self._compiled = self._executor.compile(program.returning(returned).fn)
        sites = [Site(draw.op) for draw in reference.recording(variant.grad).draws]

        def split(result: Any) -> tuple[Any, list[Sighting], int]:
            values = dict(zip(returned, result, strict=True))
            sightings = [(site, values.get(draw)) for site, draw in zip(sites, program.draws, strict=True)]
            return result[: len(own)], sightings, len(wanted)

        self._split = split


@contextmanager
def _watcher(seen: Observation) -> Iterator[None]:
    def note(call: KernelCall, stream: Tensor | None) -> None:
        if not seen.depth:
            seen.sightings.append((Site(call.name, loose=True), None if stream is None else stream.clone()))

    # A Philox draw runs no kernel of torch's, so it is announced instead.
    with Interceptor(lambda event: note(event.call, event.call.stream(event.result))), listening(note):
        yield

"""Exposing draws under a user's executor that uses neither Dynamo nor Thunder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rngparity.backends.executor import Executor
from rngparity.running.evidence import Evidence
from rngparity.running.reference import Reference
from rngparity.running.variants import Variant, live_draws, wrap
from rngparity.tracing.alignment import align
from rngparity.tracing.draw import Exposure, Site
from rngparity.tracing.dynamo import Observation
from rngparity.tracing.function_calls import CallExposer
from rngparity.tracing.selection import chosen_draws, spread


class OpaqueVariant:
    """The executor is given a function that returns one flat tuple: the outputs, then the extras."""

    watching = is_thunders = False

    def __init__(self, reference: Reference, executor: Executor, variant: Variant) -> None:
        assert variant.exposure is not None
        self._exposure: Exposure = variant.exposure
        self._executor = executor
        self._recording = reference.recording(variant.grad)
        self._live = live_draws(self._recording, variant)
        self._names = variant.outputs or tuple(reference.paths)
        self._sites: list[tuple[Site, int | None]] = []  # noted when the function runs, or is traced
        program = wrap(reference.subject.fn, [reference.paths[name] for name in self._names])
        if isinstance(program, torch.nn.Module):
            program.forward = self._extended(program.forward)
        else:
            program = self._extended(program)
        self._compiled = executor.compile(program)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
        result = self._compiled(*args, **kwargs)
        own, extras = result[: len(self._names)], result[len(self._names) :]
        sightings = [(site, None if at is None else extras[at].detach()) for site, at in self._sites]
        coverage = self._executor.coverage(self._compiled, Observation())
        return dict(zip(self._names, own, strict=True)), Evidence(coverage, None, sightings, len(extras))

    def _extended(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def program(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            with CallExposer(self._exposure.opened) as exposer:
                own = fn(*args, **kwargs)
            return (*own, *self._extras(exposer, own))

        return program

    def _extras(self, exposer: CallExposer, own: tuple[Any, ...]) -> list[Tensor]:
        seen = {id(value): index for index, (_, value) in align(self._recording, exposer.sightings).items()}
        values = [value for _, value in exposer.sightings if value is not None]
        live = [value for value in values if seen.get(id(value)) in self._live]
        extras = chosen_draws(self._exposure, values, live)
        places = {id(value): at for at, value in enumerate(extras)}
        self._sites = [(site, places.get(id(value))) for site, value in exposer.sightings]
        if self._exposure.intermediates:
            extras += spread([value for value in exposer.intermediates if all(value is not o for o in own)])
        return extras

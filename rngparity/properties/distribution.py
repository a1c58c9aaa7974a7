"""Each draw keeps its range, finiteness, resolution and distribution.

Kernels go wrong by shape and by offset, which only the program's own numbers show. Those may be too few for
one bad value in ten thousand. So a probe also makes each kind of draw again, half a million times.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rngparity.compare import samples
from rngparity.compare.distance import identical
from rngparity.compare.samples import Sample
from rngparity.core.draws import spread
from rngparity.core.errors import ProgramError
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.probes import SIZE, DrawKind, draw_kind, probing
from rngparity.diagnosis.schedules import schedulable
from rngparity.judging.flaws import enter_flaws, power_against_bias
from rngparity.judging.property import Property, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.subject import Conditions, Start
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.recording import RecordedKernel

CALLS = 8
"""With `SIZE`, 524,288 values: 52 bad ones are expected where one in ten thousand is bad."""
MAX_KINDS = 16
ENOUGH = 2**17
_HEADLINE = "a draw does not keep its distribution"
_HALVES = (torch.float16, torch.bfloat16)


def _torchs_draws(trial: Trial) -> list[RecordedKernel]:
    recording = trial.reference.recording(trial.baseline.grad)
    return [recording.kernels[i] for i in schedulable(recording) if 0 not in recording.draws[i].shape]


def needs_torchs_draws(trial: Trial) -> str | None:
    return None if _torchs_draws(trial) else "none of torch's draws is made"


def check(trial: Trial, result: PropertyResult) -> None:
    if trial.executor.front_end.takes_any_function:
        _check_probes(trial, result)
    for grad in trial.modes:
        with result.attempt():
            enter_flaws(trial, result, grad, _HEADLINE, lambda f: f.calls_apart is None, power_against_bias)


def _check_probes(trial: Trial, result: PropertyResult) -> None:
    with result.attempt():
        trial.run(trial.baseline, trial.reference.seed)
        kinds: dict[DrawKind, list[RecordedKernel]] = {}
        for each in _torchs_draws(trial):
            if kind := draw_kind(each):
                kinds.setdefault(kind, []).append(each)
            else:
                result.doubts(f"{each.draw} cannot be made on its own")
        if len(kinds) > MAX_KINDS:
            result.skips(f"{MAX_KINDS} of {len(kinds)} kinds of draw were sampled")
            by_op = sorted(kinds, key=lambda kind: kind.expression)
            kinds = {kind: kinds[kind] for kind in spread(by_op, MAX_KINDS)}
        try:
            if kinds:
                _probe(trial, result, kinds)
        except (Crash, ProgramError) as error:  # of a program that the user did not write
            for grad in trial.modes:
                trial.run(Variant(grad), trial.reference.seed)  # unless the user's crashes too
            result.doubts(f"the draws could not be made on their own: {error}")


def _probe(trial: Trial, result: PropertyResult, kinds: dict[DrawKind, list[RecordedKernel]]) -> None:
    device = next(iter(kinds.values()))[0].kernel.device
    seeds = [trial.reference.nth_seed(n) for n in range(3 * CALLS)]
    finer = None
    if any(kind.dtype in _HALVES for kind in kinds):
        # Eager's 16-bit draws are coarse. Rounding a float32 draw is as right, and has longer tails.
        dtypes = [torch.float32 if kind.dtype in _HALVES else kind.dtype for kind in kinds]
        with probing(trial, list(kinds), device, dtypes) as wide:
            finer = _collect(wide, Grad.OFF, seeds[CALLS:], eager=True)

    with probing(trial, list(kinds), device) as probe:
        expected = _collect(probe, Grad.OFF, seeds[:CALLS], eager=True)
        further: list[Tensor] = []
        edges = _edge_starts(len(kinds)) if device.type == "cpu" else []
        for grad in (mode for mode in trial.modes if mode is not Grad.NO_GRAD and mode in probe.modes):
            own = _collect(probe, grad, seeds[:CALLS])
            own_edges = _collect(probe, grad, edges) if edges else own
            for n, (kind, draws) in enumerate(kinds.items()):
                tests = _SampleTests(kind, draws[0], expected[n])
                faults = list(tests.out_of_range(own[n], expected[n]))
                if edges and not faults and tests.count_out_of_range(own_edges[n]):
                    control = _collect(probe, Grad.OFF, edges, eager=True)[n]
                    where = " when torch's generator gives its smallest or largest uniform (1 time in 2**24)"
                    faults = [
                        (cause, text + where) for cause, text in tests.out_of_range(own_edges[n], control)
                    ]
                if not faults and not identical(own[n], expected[n]):
                    further = further or _collect(probe, Grad.OFF, seeds[CALLS:], eager=True)
                    faults = list(tests.unlike(own[n], further[n]))
                    if faults and finer is not None and kind.dtype in _HALVES:
                        faults = list(tests.unlike(own[n], finer[n].to(own[n].dtype)))
                for cause, text in faults[:1]:
                    explanation = Explanation(cause, tuple(each.draw for each in draws))
                    result.fails(
                        f"{_HEADLINE} ({grad.value})",
                        explanation,
                        [text],
                        key=explanation,
                    )
                few = own[n].numel() < ENOUGH
                result.holds(f"draw {draws[0].draw.index}: only {own[n].numel():,} values" if few else None)
        trial.uncompiled |= probe.uncompiled


def _collect(probe: Trial, grad: Grad, starts: Sequence[Start], *, eager: bool = False) -> list[Tensor]:
    """For each kind, one row of values for each start."""
    if eager:
        runs = [probe.reference.run_under(start, Conditions(grad)).values for start in starts]
    else:
        runs = [probe.run_again(Variant(grad), start).values for start in starts]
    return [torch.stack([run[name].flatten() for run in runs]) for name in probe.reference.paths]


@cache
def _states_before(edge: float) -> list[Tensor]:
    """States of the CPU generator that lie 1, 2... blocks of `SIZE` numbers before it gives `edge`."""
    generator, states = torch.Generator().manual_seed(0), list[Tensor]()
    while True:
        states = [generator.get_state(), *states[: 2 * MAX_KINDS]]
        block = torch.rand(SIZE, generator=generator, dtype=torch.float32, device="cpu")
        if len(states) > 2 * MAX_KINDS and edge in block.aminmax():
            return states


def _edge_starts(kinds: int) -> list[Start]:
    """Sampling would hardly meet a uniform of exactly 0, whose logarithm is infinite. These starts do."""
    states = [state for edge in (0.0, 1 - 2**-24) for state in _states_before(edge)[: 2 * kinds]]
    return [[(torch.default_generator, state)] for state in states]


@dataclass(frozen=True)
class _SampleTests:
    kind: DrawKind
    recorded: RecordedKernel
    same_size: Tensor

    def _masks(self, values: Tensor) -> dict[str, Tensor]:
        values, call = _real(values), self.recorded.kernel
        masks = {"are not finite": ~values.isfinite()}
        if self.kind.shows_stream and call.kernel.support:
            low, high = call.kernel.support(call.arguments)
            if not isinstance(low, Tensor) and not isinstance(high, Tensor):
                dtype = (
                    self.same_size.dtype if self.same_size.is_floating_point() and abs(low) > 1e-300 else None
                )
                floor = low if dtype is None else min(low, torch.tensor(low, dtype=dtype).item())
                masks[f"lie outside [{round(low, 300):g}, {high:g})"] = (values < floor) | (values >= high)
        return masks

    def count_out_of_range(self, values: Tensor) -> int:
        return sum(int(mask.sum()) for mask in self._masks(values).values())

    def out_of_range(self, own: Tensor, eagers: Tensor) -> Iterator[tuple[Cause, str]]:
        """One such value is a fault, unless eager's own kernel gives them too."""
        for words, mask in self._masks(own).items():
            if mask.any() and not self._masks(eagers)[words].any():
                example = _real(own)[mask][0].item()
                yield (
                    Cause.RANGE,
                    f"{int(mask.sum()):,} of {mask.numel():,} values {words}, such as {example:g}",
                )

    def unlike(self, own: Tensor, reference: Tensor) -> Iterator[tuple[Cause, str]]:
        if own.shape[1] != reference.shape[1]:
            yield (
                Cause.MISCOMPILED,
                f"it has {own.shape[1]:,} elements where eager's has {reference.shape[1]:,}",
            )
            return
        mine, theirs = self._sample(own), self._sample(reference)
        if not len(mine) or not len(theirs):
            return
        as_many = self._sample(reference[: len(own)])
        if text := samples.coarseness(mine, as_many):
            yield Cause.RESOLUTION, text
        if text := samples.strays(mine, theirs):
            yield Cause.RANGE, text
        for columns in self._groups():
            if text := samples.shape_gap(self._sample(own[:, columns]), self._sample(reference[:, columns])):
                yield Cause.ALGORITHM, text
        if text := samples.spike(mine, as_many):
            yield Cause.RANGE, text
        if text := samples.echo(mine, theirs):
            yield Cause.ALGORITHM, text

    def _groups(self) -> list[slice | Tensor]:
        """All elements, then those with like parameters, where errors of opposite sign do not cancel."""
        parameter = self.kind.parameter
        if parameter is None or parameter.numel() != self.same_size.shape[1]:
            return [slice(None)]
        return [slice(None), *parameter.cpu().flatten().argsort().chunk(4)]

    def _sample(self, values: Tensor) -> Sample:
        eps = torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0
        return Sample(np.asarray(_real(values).flatten()), eps)


def _real(values: Tensor) -> Tensor:
    return (torch.view_as_real(values).flatten(1) if values.is_complex() else values).double()


PROPERTY = Property("distribution", check, Topic.DISTRIBUTION, needs=(needs_draws, needs_torchs_draws))

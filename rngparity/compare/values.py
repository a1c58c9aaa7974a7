"""Judging one call of an executor against eager and the float64 reference, tensor by tensor."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from rngparity.compare.distance import Distance, cosine, describe_difference, distance, identical, size
from rngparity.compare.metadata import Discrepancy, Mismatch
from rngparity.compare.reference_runs import EagerReplay, ObservedCall
from rngparity.compare.rounding import HONEST, TIE_RUNS, Noise
from rngparity.core.shelf import Derived, Shelf
from rngparity.report.accuracy import Accuracy, Grade
from rngparity.running.subject import Values

_GAP = 2.0**12
_MOST_OF_EAGERS_ERROR = 64
"""In units of the noise. Beyond it float64 has taken another branch, as at `x > 0.1` where x is 0.1."""


def _name_of_small(name: str) -> str:
    return f"{name} (its small elements)"


def _small_elements(tensor: Tensor) -> Tensor | None:
    """A mask of the elements that far larger ones, such as attention's -1e9, would hide in any norm."""
    if not tensor.is_floating_point() or tensor.numel() < 8:
        return None
    sample = tensor.flatten()[:: max(1, tensor.numel() // 4096)].double()
    ends = torch.stack(_comparable(tensor).aminmax()).double()  # one large element is enough to hide all
    ordered = torch.cat([sample, ends.abs().max()[None]]).abs().nan_to_num(0, 0).sort().values
    ordered = ordered[ordered > 0]
    fewest = max(8, len(ordered) // 8)
    gaps = (ordered[fewest:] > _GAP * ordered[fewest - 1 : -1]).nonzero()
    if not len(gaps):
        return None
    return tensor.double().abs() <= math.sqrt(_GAP) * ordered[fewest - 1 + gaps[0, 0]]


def _comparable(tensor: Tensor) -> Tensor:
    """Few ops take float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def is_finite(tensor: Tensor) -> bool:
    tensor = _comparable(tensor)
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the sum is far quicker


def _same_kind(a: Tensor, b: Tensor) -> Tensor:
    """Both finite, both NaN, or the same infinity."""
    return (a.isfinite() & b.isfinite()) | (a.isnan() & b.isnan()) | (a == b)


def _patched(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if is_finite(tensor) else torch.where(tensor.isfinite(), tensor, other)


class _Parts:
    """What is compared of a call: each tensor less its undetermined elements, and its small ones apart."""

    def __init__(self, replay: EagerReplay, wholes: list[str]) -> None:
        self._replay, self._wholes = replay, wholes
        gaps = ((name, _small_elements(replay.plain.tensors[name])) for name in wholes)
        self._small = Shelf.of((name, small) for name, small in gaps if small is not None)
        self.whole_of = {_name_of_small(name): name for name in self._small}
        self._undetermined = replay.undetermined if wholes else {}

    def of(self, tensors: Shelf[str]) -> Values:
        names = []
        for name in self._wholes:
            if name in tensors and tensors.shape(name) == self._replay.plain.tensors.shape(name):
                names += [name, _name_of_small(name)] if name in self._small else [name]
        return Derived(names, partial(self._part, tensors))

    def _part(self, tensors: Values, name: str) -> Tensor:
        if (whole := self.whole_of.get(name)) is not None:
            return self._part(tensors, whole).masked_fill(~self._small[whole], 0)
        tensor, undetermined = _comparable(tensors[name]), self._undetermined.get(name)
        return tensor if undetermined is None else tensor.masked_fill(undetermined, 0)


class ValueComparison:
    """One call of an executor beside eager's with the same inputs and streams.

    Nothing is measured for a tensor that is identical to eager's, until its accuracy is asked for.

    Attributes:
        names: The tensors that can be compared.
    """

    def __init__(self, observed: ObservedCall, replay: EagerReplay, salt: int) -> None:
        self.observed, self.eagers, self._replay = observed, replay.plain, replay
        own, eager = observed.metadata, replay.plain.metadata
        comparable = own.comparable(eager)
        if comparable == own.forms.keys() == eager.forms.keys():  # or else the cotangents differ
            comparable = self.eagers.tensors.keys() - (
                observed.without_gradient & self.eagers.without_gradient
            )
        self._parts = parts = _Parts(replay, [name for name in replay.plain.tensors if name in comparable])
        self._own, self._eager = parts.of(observed.tensors), parts.of(replay.plain.tensors)
        self._noise = Noise(self._eager, lambda jitter: parts.of(replay.jittered(jitter)), salt)
        self._eagers_errors: dict[str, Distance] = {}
        self.names = list(self._eager)

    @cached_property
    def differing(self) -> list[str]:
        own, eager = self.observed.tensors, self.eagers.tensors
        names = [name for name in self.names if not own.shares(self.whole_name(name), eager)]
        return [name for name in names if not identical(self._own[name], self._eager[name])]

    def whole_name(self, name: str) -> str:
        """The tensor itself, for a name that stands for its small elements."""
        return self._parts.whole_of.get(name, name)

    def exact_mismatches(self) -> list[Mismatch]:
        found = list(self.observed.metadata.mismatches(self.eagers.metadata))
        for name in self.observed.without_gradient.intersection(self.differing):
            if not self._is_zero(name):
                detail = f"{name} is None, and in eager it is not"
                found.append(Mismatch(Discrepancy.NO_GRADIENT, name, detail))
        return found

    def numeric_mismatches(self) -> Iterator[Mismatch]:
        """What no rounding explains, ties included. Raises `NoReference`."""
        wrong = set()
        for name in self.differing:
            if self.whole_name(name) in wrong:
                continue
            if (odd := self._misplaced(name)) is not None:
                own, eager = (torch.where(odd, run[name], 0) for run in (self._own, self._eager))
                detail = describe_difference(name, own, eager)
                yield Mismatch(Discrepancy.NOT_FINITE, self.whole_name(name), detail)
            elif not self._is_rounding(name):
                yield self.as_wrong(name)
            else:
                continue
            wrong.add(name)

    def as_wrong(self, name: str) -> Mismatch:
        own, eager, whole = self._own[name], self._eager[name], self.whole_name(name)
        if whole in self.eagers.metadata.written - self.observed.metadata.written:
            return Mismatch(Discrepancy.WRITES, whole, f"{whole} is not written to, and in eager it is")
        if whole not in self.observed.metadata.forms and not own.any():
            how = "None" if whole in self.observed.without_gradient else "zero"
            return Mismatch(Discrepancy.NO_GRADIENT, whole, f"{name} is {how}, and in eager it is not")
        allowed = self.allowance(name)
        detail = describe_difference(name, own, eager, allowed.largest)
        if own.is_floating_point() and (scale := size(self._exact[name]).rms) > allowed.rms:
            error = distance(own, self._exact[name], finite_only=True).rms
            detail += f"; error {error / scale:.1e}, where rounding explains {allowed.rms / scale:.1e}"
        return Mismatch(Discrepancy.WRONG, whole, detail)

    def from_eager(self, name: str) -> Distance:
        return distance(self._own[name], self._eager[name], finite_only=True)

    def from_any_honest_run(self, names: Iterable[str]) -> dict[str, Distance]:
        """Each tensor's distance to the nearest honest run. One that flipped the same tie is very near."""
        nearest = {name: self._error(name) for name in names}
        for other in self._noise.others(4, 1):
            for name, former in nearest.items():
                if name in other:
                    nearest[name] = min(former, distance(self._own[name], other[name]), key=lambda d: d.rms)
        return nearest

    def allowance(self, name: str) -> Distance:
        """How far rounding can go without flipping a tie. Eager's own error counts once it is known."""
        noise = self._noise.level(name)
        if "_exact" in vars(self):
            eagers = self._eagers_error(name)
            noise |= eagers if eagers.within(_MOST_OF_EAGERS_ERROR, noise) else noise
        return noise * self._noise.honest(name)

    def accuracy(self, name: str, grade: Grade) -> Accuracy:
        """Raises `NoReference`."""
        own, exact = self._own[name], self._exact[name]
        is_zero = self._is_zero(name)
        return Accuracy(
            name,
            grade,
            0.0 if is_zero else size(exact).rms,
            distance(own, exact, finite_only=True).rms,
            self._eagers_error(name).rms,
            None if is_zero else cosine(own, exact),
            self.allowance(name).rms,
        )

    @cached_property
    def _exact(self) -> Values:
        return self._parts.of(self._replay.in_float64())

    def _eagers_error(self, name: str) -> Distance:
        if name not in self._eagers_errors:
            self._eagers_errors[name] = distance(self._eager[name], self._exact[name], finite_only=True)
        return self._eagers_errors[name]

    def _is_zero(self, name: str) -> bool:
        """Whether all that eager has there is rounding error. In float64 only the noise can tell."""
        in_float64 = self._eager[name].dtype.to_real() == torch.float64
        error = self._noise.level(name) if in_float64 else self._eagers_error(name)
        return size(self._exact[name]).rms <= error.rms

    def _is_rounding(self, name: str) -> bool:
        if is_finite(self._eager[name]) and self.from_eager(name).within(1, self.allowance(name)):
            return True
        error = self._error(name)
        return error.within(1, self.allowance(name)) or self._noise.could_be_a_tie(name, error)

    def _error(self, name: str) -> Distance:
        """The distance to eager or to the float64 reference, whichever is smaller: both are honest."""
        own, eager, exact = self._own[name], self._eager[name], self._exact[name]
        honest = _patched(eager, exact), _patched(exact, eager)
        return min((distance(own, each, finite_only=True) for each in honest), key=lambda error: error.rms)

    def _misplaced(self, name: str) -> Tensor | None:
        """A mask of the NaNs and infinities that differ from eager's, or None if there are none.

        One is excused where the float64 reference agrees, as a compiler may avoid an overflow, and where
        jitter moves it, as in the root of a value that rounds to either side of zero.
        """
        own, eager = self._own[name], self._eager[name]
        if is_finite(own) and is_finite(eager):
            return None
        odd = ~_same_kind(own, eager)
        if odd.any():
            odd &= ~_same_kind(own, self._exact[name].to(own.dtype))
        others = self._noise.others(TIE_RUNS, HONEST)
        while odd.any() and (other := next(others, None)) is not None:
            if name in other:
                odd &= _same_kind(other[name], eager)
        return odd if odd.any() else None

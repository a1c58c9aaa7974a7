"""What a program gives on given streams, in float64, and how far honest rounding may stray from that.

This is a screen, made for speed and for the tame numbers of generated programs. The `values` property has
the last word on a fault in the arithmetic.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rngparity.programs import Program
from rngparity.programs.evaluation import Streams, coarsest_eps, evaluate
from rngparity.programs.inputs import example

# Of a value's scale. The models of normal streams are no more exact than this, and another stream moves
# a tame value by 0.6% at least, and by 5 roundings.
_FLOOR = 1e-4
_ROUNDINGS = 2
_NOISES = 4
"""Times the error of PyTorch's own kernels in the program's dtypes, which shows any cancellation."""
_WILD = 1e3


class Reference:
    def __init__(self, program: Program) -> None:
        self._program, self._args = program, program.args
        self._wide_args = [arg.detach().double() for arg in self._args]
        self.tolerance = max(_FLOOR, _ROUNDINGS * coarsest_eps(program))

    def errors(self, streams: Streams, outputs: Sequence[Tensor]) -> list[float]:
        """For each output, as a share of its scale."""
        return list(map(error, evaluate(self._program, self._wide_args, streams, rounding=False), outputs))

    def limits(self, streams: Streams) -> list[float]:
        """For each output, the largest error that is rounding."""
        narrow = evaluate(self._program, [arg.detach() for arg in self._args], self._narrowed(streams))
        return [self.tolerance + _NOISES * noise for noise in self.errors(streams, narrow)]

    def gives(self, streams: Streams, outputs: Sequence[Tensor]) -> bool:
        errors = self.errors(streams, outputs)
        return max(errors) <= self.tolerance or all(map(float.__le__, errors, self.limits(streams)))

    def wrong_gradients(self, streams: Streams, gradients: Mapping[int, Tensor]) -> dict[int, float]:
        """By input, each error that is more than rounding."""
        expected = self._gradients([arg.double() for arg in self._args], streams, rounding=False)
        errors = {value: error(expected[value], gradient) for value, gradient in gradients.items()}
        if max(errors.values()) <= self.tolerance:
            return {}
        narrow = self._gradients(self._args, self._narrowed(streams), rounding=True)
        limits = {value: self.tolerance + _NOISES * error(expected[value], narrow[value]) for value in errors}
        return {value: errors[value] for value in errors if errors[value] > limits[value]}

    def _gradients(self, args: Sequence[Tensor], streams: Streams, rounding: bool) -> dict[int, Tensor]:
        leaves = [arg.detach().requires_grad_(arg.requires_grad) for arg in args]
        return gradients_of(evaluate(self._program, leaves, streams, rounding=rounding), leaves)

    def _narrowed(self, streams: Streams) -> Streams:
        types = self._program.types
        return {draw: stream.to(getattr(torch, types[draw].dtype)) for draw, stream in streams.items()}


def error(expected: Tensor, observed: Tensor) -> float:
    """The root mean square, as a share of the expected one or of 1. Anything but finite counts as 10."""
    a, b = expected.double().numpy().ravel(), observed.double().numpy().ravel()
    difference = a - b
    share = float(difference @ difference / max(a.size, a @ a)) ** 0.5
    return share if share < 10 else 10.0


def is_wild(outputs: Sequence[Tensor]) -> bool:
    return not all(output.abs().max() < _WILD for output in outputs)


def gradients_of(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[int, Tensor]:
    """By input, on the CPU. Cotangents are irregular: with ones, a norm's gradient would vanish."""
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(tuple(root.shape), at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return {
        value: torch.zeros(leaf.shape) if leaf.grad is None else leaf.grad.cpu()
        for value, leaf in enumerate(inputs)
        if leaf.requires_grad
    }

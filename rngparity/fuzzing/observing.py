"""Compile one variant, and call it three times: that shows all that the screen asks of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rngparity.core.evidence import Cuts
from rngparity.fuzzing.clock import Clock
from rngparity.fuzzing.reference import gradients_of
from rngparity.fuzzing.sources import InductorSeed, KernelResult, PhiloxOffset, Source
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program
from rngparity.programs.fusion import WORDS_PER_BLOCK
from rngparity.programs.inputs import example_inputs
from rngparity.tracing.dynamo import observing
from rngparity.tracing.kernels import Interceptor, KernelDraw, default_generator, state_bytes


@dataclass(frozen=True)
class Observed:
    """Tensors are on the CPU.

    Attributes:
        outputs, gradients: Of the compiling call. A second call came before its backward pass.
        next_outputs: Of that second call.
        replayed_outputs, replayed_gradients: From the same seed again, with backward at once.
        end: The generator's state after one call.
    """

    program: Program
    compiled: bool
    outputs: list[Tensor]
    gradients: dict[int, Tensor]
    next_outputs: list[Tensor]
    replayed_outputs: list[Tensor]
    replayed_gradients: dict[int, Tensor]
    end: bytes
    sources: list[Source]
    cuts: Cuts


def observe(target: Target, program: Program, device: str, seed: int, clock: Clock) -> Observed:
    executor = target.executor
    generator = default_generator(torch.device(device))
    trains = program.requires_grad and executor.has_autograd
    fn = replace(program).fn  # a function of its own, since Dynamo keeps what it compiles on the code

    def begin() -> tuple[Tensor, ...]:
        torch.default_generator.manual_seed(seed)
        generator.manual_seed(seed)
        return example_inputs(program.inputs, device)

    args = begin()
    with observing(None) as seen, clock.executor():
        compiled = executor.compile(fn)
        outputs = compiled(*args)
    is_compiled, end = executor.coverage(compiled, seen).compiled, state_bytes(generator)
    first, following = _copies(outputs), _copies(compiled(*args))
    with clock.executor():
        gradients = gradients_of(outputs, args) if trains else {}

    args, kernels = begin(), list[KernelResult]()
    with (
        _Interceptor(_noting(kernels)),
        executor.record_segments() if executor.record_segments else nullcontext() as cuts,
    ):
        outputs = compiled(*args)
    sources = list(_sources(target, program, generator, kernels))
    replayed = _copies(outputs), gradients_of(outputs, args) if trains else {}
    return Observed(
        program, is_compiled, first, gradients, following, *replayed, end, sources, tuple(cuts or ())
    )


class _Interceptor(Interceptor):
    """Also sees a draw in a checkpoint, which torch.compile wraps in a private higher-order op."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatch = super().__torch_dispatch__
        if op.__name__ == "run_and_save_rng_state":
            return op(
                lambda *inner, **named: dispatch(args[0], types, inner, named), *args[1:], **kwargs or {}
            )
        return dispatch(op, types, args, kwargs)


def _copies(outputs: Any) -> list[Tensor]:
    return [output.detach().to("cpu", copy=True) for output in outputs]


def _noting(kernels: list[KernelResult]) -> Callable[[KernelDraw], None]:
    def note(event: KernelDraw) -> None:
        call, numbers = event.call, event.call.stream(event.result)
        if numbers is None:
            return
        place, label = len(kernels), f"stream {len(kernels)}"
        if numbers.is_cuda:  # a small draw takes one block
            place = call.generator.get_offset() // WORDS_PER_BLOCK - 1
            label = f"offset {place}, by PyTorch"
        family = call.kernel.family
        if family == "mask":  # one kernel takes a probability, and another a tensor of them
            method = f"coins from a {'tensor' if isinstance(call.keep_probability, Tensor) else 'number'}"
        else:
            method = f"{family} in {numbers.dtype}"
        kernels.append(KernelResult(place, label, family, method, numbers.detach().to("cpu", copy=True)))

    return note


def _sources(
    target: Target, program: Program, generator: torch.Generator, kernels: Sequence[KernelResult]
) -> Iterator[Source]:
    """Programs draw no integers, so those that were drawn are a compiler's seeds or a pinned call's key."""
    if target.pin == "philox":
        keys = [int(kernel.numbers) for kernel in kernels if kernel.family == "other"]
        yield from (PhiloxOffset(offset, key) for key in keys[:1] for offset in range(len(program.draws)))
    elif generator.device.type == "cuda":
        seed, offsets = generator.initial_seed(), range(generator.get_offset() // WORDS_PER_BLOCK)
        sources: list[Source] = [*kernels, *(PhiloxOffset(offset, seed) for offset in offsets)]
        yield from sorted(sources, key=lambda source: source.place)
    else:
        place = 0
        for kernel in kernels:
            seeds = kernel.numbers.flatten().tolist() if kernel.family == "other" else [None]
            for each in seeds:
                renumbered = replace(kernel, place=place, label=f"stream {place}")
                yield renumbered if each is None else InductorSeed(place, each)
                place += 1

"""The gradient is that of the forward pass that ran: backward redraws nothing.

Every gradient here is the unaltered program's. Three tests, each for what the one before cannot see:
1. The gradient must not depend on the generators' state at the time of the backward pass.
2. It must equal eager's, when eager replays the streams that forward is confirmed to have used.
3. Where those streams are unknown, it must match finite differences of the executor's own forward.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch

from rngparity.cuda_generators import default_generators
from rngparity.explaining.accounts import Account, account_for, exposure_of
from rngparity.numerics.slopes import SlopeTest
from rngparity.numerics.yardstick import Comparison, Verdict, yardstick
from rngparity.properties.tally import Tally
from rngparity.reporting.findings import Explanation, Got
from rngparity.reporting.wording import describe
from rngparity.running.subject import Conditions
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.draw import Draw
from rngparity.tracing.kernels import Interceptor, KernelDraw

WITH_GRAD = Variant(Grad.ON)
PLAIN = Conditions(Grad.ON, backward=nullcontext)
HEADLINE = "the gradient is not that of the forward pass that ran"
_ANOTHER_GRADIENT = "eager, given the streams of that forward pass, has another gradient"


def check(trial: Trial, tally: Tally) -> None:
    reference = trial.reference
    if Grad.ON not in trial.modes:
        tally.skips(reference.refusals.get(Grad.ON, "the executor has no autograd"))
    elif reason := reference.remember(nothing_to_check, lambda: nothing_to_check(trial)):
        with tally.attempt():
            trial.run(WITH_GRAD, reference.seed)
            if reference.recording(Grad.ON).from_backward:
                _check_own_backward(trial, tally)
                return
        tally.skips(reason)
    else:
        with tally.attempt():
            seeds = reference.seeds[: max(1, len(reference.seeds) // 3)]
            if not all(ignores_generators(trial, tally, seed) for seed in seeds):
                return
            if not yardstick(reference, Grad.ON, gradients=True).responds_anywhere:
                tally.holds("no gradient depends on a draw")
                return
            account = account_for(trial, WITH_GRAD)
            if account is None or not all(_matches_replay(trial, tally, account, seed) for seed in seeds):
                _test_slopes(trial, tally)


def _check_own_backward(trial: Trial, tally: Tally) -> None:
    """A training step runs backward itself, so its gradients, or the update, are among its values."""
    reference = trial.reference
    if account_for(trial, WITH_GRAD) is not None:
        tally.holds()
        return
    exposed, stick = exposure_of(trial, WITH_GRAD), yardstick(reference, Grad.ON)
    for seed in reference.seeds:
        sources = exposed.sources(seed) if exposed and exposed.is_faithful(seed) else None
        if sources is None:
            break
        recording, own = reference.recording(Grad.ON, 0, seed), trial.run(WITH_GRAD, seed)
        expected = reference.replay(own.start, Conditions(Grad.ON), recording, sources)[0].values
        forward = [name for name in recording.random_values if name not in recording.from_backward]
        if stick.compare(expected, own.values, seed, forward).verdict is not Verdict.SAME:
            break
        comparison = stick.compare(expected, own.values, seed, recording.from_backward)
        if comparison.verdict is Verdict.DIFFERENT:
            draws = tuple(recording.draws[index] for index in sorted(recording.live(comparison.names)))
            tally.fails(
                HEADLINE, Explanation("unknown", draws), [_ANOTHER_GRADIENT, *comparison.details], seed
            )
            return
    tally.doubts("the function runs backward itself, and the streams of its forward could not be established")


@contextmanager
def _after_other_draws() -> Iterator[None]:
    """As when other code draws between forward and backward."""
    for generator in (torch.default_generator, *default_generators()):
        torch.rand(7, device=generator.device)
    random.random(), np.random.random()
    yield


def nothing_to_check(trial: Trial) -> str | None:
    reference = trial.reference
    try:
        gradients = reference.run_under(reference.seed, PLAIN).gradients
    except Exception as error:
        return f"eager cannot run the backward pass: {describe(error)}"
    if not gradients:
        return "no output requires grad"
    disturbed = reference.run_under(
        reference.seed, Conditions(Grad.ON, backward=_after_other_draws)
    ).gradients
    stick = yardstick(reference, Grad.ON, gradients=True)
    if stick.compare(gradients, disturbed, reference.seed, gradients, quick=True).verdict is not Verdict.SAME:
        return "the program's own backward pass draws new numbers, in eager too"
    return None


def ignores_generators(trial: Trial, tally: Tally, seed: int) -> bool:
    plain = trial.run_again(WITH_GRAD, seed, PLAIN)
    disturbed = trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=_after_other_draws))
    stick = yardstick(trial.reference, Grad.ON, gradients=True)
    comparison = stick.compare(plain.gradients, disturbed.gradients, seed, plain.gradients)
    if comparison.verdict is not Verdict.DIFFERENT:
        return True
    forward = yardstick(trial.reference, Grad.ON).compare(plain.values, disturbed.values, seed, plain.values)
    if forward.verdict is Verdict.DIFFERENT:
        tally.doubts("one seed does not repeat the forward pass, so its gradient cannot be judged")
    else:
        details = ["a draw between forward and backward changes the gradient", *comparison.details]
        tally.fails("backward draws new random numbers", _redrawn(trial, seed), details, seed)
    return False


def _redrawn(trial: Trial, seed: int) -> Explanation:
    """Name the draws by the kernels that run in backward, and by what eager recomputes there."""
    reference = trial.reference
    recording = reference.recording(Grad.ON, 0, seed)
    seen: list[KernelDraw] = []
    trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=partial(Interceptor, seen.append)))
    in_backward = Counter(event.shape for event in seen)
    recomputed = reference.replay(seed, PLAIN, recording, {})[1].recomputed
    live = [draw for draw in recording.draws if draw.index in recording.live() or not draw.is_torchs]

    fates: dict[Draw, bool] = {}
    for shape, count in in_backward.items():
        alike = [draw for draw in live if draw.shape == shape]
        checkpointed = [draw for draw in alike if draw.index in recomputed]
        alike = checkpointed if len(alike) > count <= len(checkpointed) else alike
        fates |= dict.fromkeys(alike, len(alike) <= count)
    fates = fates or dict.fromkeys(live, len(live) == 1)  # a fused kernel shows no draw of its own
    draws = sorted(fates, key=lambda draw: draw.index)
    words = {True: "drawn again", False: "perhaps drawn again"}
    rows = ((Got("forward", f"stream {draw.index}"), Got("backward", words[fates[draw]])) for draw in draws)
    return Explanation("redrawn", tuple(draws), tuple(rows))


def _matches_replay(trial: Trial, tally: Tally, account: Account, seed: int) -> bool:
    """False if this test cannot decide."""
    reference, stick = trial.reference, yardstick(trial.reference, Grad.ON, gradients=True)
    streams, sources = account.streams(seed), account.sources(seed)
    if streams is None or sources is None:
        return False
    own = trial.run_again(WITH_GRAD, seed, PLAIN)

    def replayed(fill: float) -> dict[str, torch.Tensor]:
        return reference.replay(own.start, PLAIN, account.recording(seed), sources, fill)[0].gradients

    expected = replayed(1.0)
    if not own.gradients:
        tally.fails(HEADLINE, Explanation("miscompiled"), ["no output requires grad, unlike eager's"], seed)
        return True
    comparison: Comparison = stick.compare(expected, own.gradients, seed, expected)
    if comparison.verdict is not Verdict.SAME:  # a gradient that no draw affects is not about streams
        comparison = stick.compare(expected, own.gradients, seed, filter(stick.responds, expected))
    if comparison.verdict is Verdict.SAME:
        tally.holds()
        return True
    # Where a dropout's input is zero, its output does not tell the mask, yet the gradient depends on it.
    untold = any(stream.isnan().any() for stream in streams.values())
    if comparison.verdict is Verdict.UNDECIDED or (
        untold and stick.compare(expected, replayed(0.0), seed, comparison.names).verdict is not Verdict.SAME
    ):
        return False
    details = [_ANOTHER_GRADIENT, *comparison.details]
    recording = account.recording(seed)
    tally.fails(
        HEADLINE, Explanation("unknown", tuple(recording.draws[i] for i in sorted(streams))), details, seed
    )
    return True


def _test_slopes(trial: Trial, tally: Tally) -> None:
    reference = trial.reference
    eager = SlopeTest(reference.subject, reference.run_under)
    own = SlopeTest(reference.subject, partial(trial.run_again, WITH_GRAD))
    # A share of the miss that new numbers for all draws would cause, below that of any one draw.
    limit = 1 / (4 * max(1, len(reference.recording(Grad.ON).live())))
    seeds = [(reference.nth_seed(2 * n), reference.nth_seed(2 * n + 1)) for n in range(3)]
    floor = max(eager.miss(*pair) for pair in seeds)
    misses = [own.miss(*pair) for pair in seeds]
    if floor <= limit and max(misses) <= limit:
        tally.holds("judged by finite differences, as the streams could not be established in full")
    elif floor <= limit and max(2 * limit, 8 * floor) < min(misses) < math.inf:
        details = [f"finite differences miss it by {min(misses):.0%} of what new numbers for all draws would"]
        tally.fails(HEADLINE, Explanation("unknown"), details)
    elif not tally.has_failed:
        tally.doubts("the streams could not be established in full, and finite differences do not decide")

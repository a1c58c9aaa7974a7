"""`fuzz`: give programs to executors until the budget is spent."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from pathlib import Path

import torch
from hypothesis.strategies import SearchStrategy

from rngparity.core.errors import UsageError
from rngparity.fuzzing import targets
from rngparity.fuzzing.generating import ProgramSource, likeliest_recut_first, mixed_sizes, variants
from rngparity.fuzzing.jobs import Examine
from rngparity.fuzzing.pool import Pool, Task, is_simulated
from rngparity.fuzzing.results import Results, TargetCoverage
from rngparity.fuzzing.symptoms import change
from rngparity.fuzzing.targets import Target
from rngparity.fuzzing.triage import Triage, examined
from rngparity.generators import checked_seed
from rngparity.programs import Program
from rngparity.simulator import DEVICE_NAME

DEFAULT_EXAMPLES = 100
_SPARE_VARIANTS = 2
"""Tried when a variant is refused."""
# The share of programs that nvFuser has cut differently steers the campaign. Below the goal, the variant
# likeliest to move a cut is chosen. Below the floor, the spare ones are tried too, until one does.
_RECUT_GOAL, _RECUT_FLOOR = 0.65, 0.53
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1), however few there are
_SECONDS_BETWEEN_SUMMARIES = 5


@dataclass(frozen=True)
class _CampaignOptions:
    examples: int | None
    seconds: float | None
    seed: int
    start: int
    variants: int | None
    values_share: float
    shrink: bool


def fuzz(
    executors: Iterable[str] | str | None = None,
    *,
    directory: str | Path = "fuzz-findings",
    examples: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    start: int = 0,
    workers: int = 1,
    timeout: float = 120,
    variants: int | None = None,
    values_share: float = 0.02,
    shrink: bool = True,
    strategy: SearchStrategy[Program] | None = None,
    on_progress: Callable[[Results], None] = lambda _: None,
) -> Results:
    """Run a campaign, and write a script for each distinct fault into `directory` as it is found.

    Ctrl-C ends it early, and the results say so.

    Args:
        executors: Each is `NAME[+MODE][@SHARE]`. None means all that are available.
        examples, seconds: The budget, whichever ends first. With neither, 100 programs.
        start: The number of the first program, to continue a campaign or to repeat a part of it.
        timeout: Seconds for one compile, after which it counts as a hang.
        variants: How many of each program are run, itself included. None means 1 for an executor
            that is held to eager, with which each run is compared, and 2 for the others.
        values_share: The share of programs that also get the `values` property in full.
        strategy: The programs, if not `rngparity.strategies.programs` in mixed sizes.
    """
    chosen = _targets(executors)
    optional = {"examples": examples, "variants": variants}
    counts = {name: n for name, n in optional.items() if n is not None} | {"workers": workers, "start": start}
    for name, number in counts.items():
        least = 0 if name == "start" else 1
        if not isinstance(number, int) or number < least:
            raise UsageError(f"{name} must be an integer of at least {least}, not {number!r}")
    for name, span in ("the time budget", 1 if seconds is None else seconds), ("timeout", timeout):
        if not isinstance(span, int | float) or not 0 < span < math.inf:
            raise UsageError(f"{name} must be a positive number of seconds, not {span!r}")
    if not isinstance(values_share, int | float) or not 0 <= values_share <= 1:
        raise UsageError(f"the share for the values property must be from 0 to 1, not {values_share!r}")
    if examples is None and seconds is None:
        examples = DEFAULT_EXAMPLES
    settings = _CampaignOptions(examples, seconds, checked_seed(seed), start, variants, values_share, shrink)
    campaign = _Campaign(chosen, settings, strategy, Path(directory))
    return campaign.run(Pool(workers, timeout), on_progress)


def _targets(given: Iterable[str] | str | None) -> list[Target]:
    if given is None:
        return targets.default_targets()
    chosen = [targets.parse(each) for each in ([given] if isinstance(given, str) else given)]
    names = [target.name for target in chosen]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"name one or more executors, each once, not {names}")
    return chosen


class _Campaign:
    def __init__(
        self,
        chosen: list[Target],
        settings: _CampaignOptions,
        strategy: SearchStrategy[Program] | None,
        directory: Path,
    ) -> None:
        self._targets, self._settings = chosen, settings
        coverage = {t.name: TargetCoverage(_device_name(t), bool(t.executor.record_segments)) for t in chosen}
        self._results = Results(settings.seed, coverage)
        steered = any(each.has_segments for each in coverage.values())
        self._source = ProgramSource(
            mixed_sizes() if strategy is None else strategy, settings.seed, steer_to_cuts=steered
        )
        self._triage = Triage(self._results, directory, lambda: settings.shrink and self._has_time())
        self._follow_ups: deque[Task[None]] = deque()
        self._began = self._last_summary = time.monotonic()

    def run(self, pool: Pool, on_progress: Callable[[Results], None]) -> Results:
        results, waiting, exploring = self._results, self._follow_ups, self._explorations()

        def update(*, is_last: bool = False) -> None:
            now = time.monotonic()
            results.seconds = now - self._began
            results.workers_started, results.peak_bytes = pool.starts, pool.peak_bytes
            if is_last or now - self._last_summary > _SECONDS_BETWEEN_SUMMARIES:
                self._triage.write_summary()
                self._last_summary = now
            on_progress(results)

        self._triage.write_summary()  # a directory that cannot be written to is refused at once
        try:
            with pool:
                pool.run(lambda: waiting.popleft() if waiting else next(exploring, None), update)
        except KeyboardInterrupt:
            results.interrupted = True
        finally:
            update(is_last=True)
        return results

    def _has_time(self) -> bool:
        return self._settings.seconds is None or time.monotonic() - self._began < self._settings.seconds

    def _explorations(self) -> Iterator[Task[None]]:
        """A task for each program and executor. Shares that add up to 1 part the programs among them."""
        # The shares lie end to end on a circle, and each program is a point on it.
        arcs = list(zip(self._targets, accumulate(target.share for target in self._targets), strict=True))
        for number in count(self._settings.start):
            if self._results.programs == self._settings.examples or not self._has_time():
                return
            point = (number + 0.5) * _GOLDEN
            if takers := [target for target, end in arcs if (end - point) % 1 < target.share]:
                before = time.thread_time()
                program = self._source.program(number)
                cost = (time.thread_time() - before) / len(takers)
                self._results.programs += 1
                for target in takers:
                    if self._has_time():
                        self._results.coverage[target.name].seconds["harness"] += cost
                        yield self._explore(target, program, number)

    def _explore(self, target: Target, program: Program, number: int) -> Task[None]:
        settings, coverage = self._settings, self._results.coverage[target.name]
        chance = random.Random(f"{settings.seed} {number} variants")
        seed = chance.randrange(2**31)
        wanted = settings.variants or (1 if target.executor.matches_eager else 2)
        others = variants(program, target.executor, chance)
        steers = wanted > 1 and coverage.has_segments
        if steers and coverage.recut < _RECUT_GOAL * coverage.programs:
            others = likeliest_recut_first(program, others)
        if steers and not target.parts.numbers_its_draws and number % 2:
            # These seldom move a cut, but where nvFuser numbers the draws they reorder them in a kernel.
            others.sort(key=lambda other: change(program, other) not in ("output order", "requires_grad"))
        lags = steers and coverage.recut <= _RECUT_FLOOR * coverage.programs
        runs = [program, *others][: wanted + _SPARE_VARIANTS]
        found = yield from examined(Examine(target, runs, wanted, seed, until_recut=lags))
        coverage.add(found, wanted)
        symptoms = found.symptoms
        # Where a fault in the arithmetic has been found already, the property would only find it again.
        is_wrong = any(symptom.kind.property in ("values", "backward") for symptom in symptoms)
        if chance.random() < settings.values_share and found.judged and not is_wrong and self._has_time():
            modes = _in_each_grad_mode(program, target)
            further = yield from examined(Examine(target, modes, len(modes), seed, in_full=True))
            symptoms += further.symptoms
            if further.judged_in_full == len(modes):
                coverage.checked_in_full += 1
        for symptom in {symptom.kind: symptom for symptom in reversed(symptoms)}.values():
            if follow_up := self._triage.note(target, symptom, number, seed):
                self._follow_ups.append(follow_up)


def _in_each_grad_mode(program: Program, target: Target) -> list[Program]:
    modes = [program.requiring_grad(())]
    if program.is_differentiable and target.executor.has_autograd:
        modes.append(program.requiring_grad(range(len(program.inputs))))
    return modes


def _device_name(target: Target) -> str:
    if target.executor.device == "cpu":
        return "CPU"
    return DEVICE_NAME if is_simulated(target) else torch.cuda.get_device_name()

"""The words for a comparison: its headline, its evidence, the mend, and notes."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rngparity.core.wording import count
from rngparity.runs.comparison.parting import BEYOND_FLOAT64, LONE_OVERFLOW, Parting, RankComparison, RunCause
from rngparity.runs.format.reading import RunRecord
from rngparity.runs.format.rows import GENERATOR_NAMES, KEY, Rows

_BLIND = 0.3  # about what other dropout masks do


def _span(first: int, last: int, verb: str = "", plural: str = "") -> str:
    return f"step {first} {verb}".rstrip() if first == last else f"steps {first} to {last} {plural}".rstrip()


def is_identical(comparison: RankComparison, until: int | None = None) -> bool:
    return bool(comparison.drift.is_exact[:until].all())


def headline(comparison: RankComparison, exact: bool, where: str) -> str:
    """`exact` is whether all ranks were identical until the runs part, and `where` names the rank."""
    steps, parting = comparison.aligned.steps, comparison.parting
    verbs = (
        ("is identical", "are identical")
        if exact
        else ("differs only by rounding", "differ only by rounding")
    )
    if parting is None:
        return _span(steps[0], steps[-1], *verbs)
    step = steps[parting.update]
    verdict = "nothing is decided" if parting.cause is RunCause.INCONCLUSIVE else "the runs part"
    end = f"{verdict} at step {step}{where}"
    if step > steps[0]:
        return f"{_span(steps[0], step - 1, *verbs)}; {end}"
    if not any(comparison.aligned.skipped) or not step:
        return end
    end += ", the first after the resume"
    return f"{_span(0, step - 1)} led to identical weights; {end}" if not comparison.drift.weights[0] else end


def _names(columns: Rows) -> str:
    return " and ".join(GENERATOR_NAMES[column] for column in np.flatnonzero(columns))


def evidence(comparison: RankComparison, parting: Parting) -> dict[str, str]:
    at, drift, batches, generators = (
        parting.update,
        comparison.drift,
        comparison.batches,
        comparison.generators,
    )
    weights = f"same but for rounding ({drift.weights[at]:.1e})" if drift.weights[at] else "same"
    data = (
        "differs" if batches.differs[at] else "split otherwise" if batches.is_split_otherwise[at] else "same"
    )
    differing, otherwise = generators.is_used[at] & generators.differs[at], generators.is_apart[at]
    if parting.cause is RunCause.GENERATOR:
        differing[parting.generator] = True
    if differing.any():
        states = f"{_names(differing)} {'differs' if differing.sum() == 1 else 'differ'} on entry"
    elif otherwise.any():
        states = f"{_names(otherwise)} moved otherwise"
    else:
        states = "moved alike" if generators.is_used[at].any() else "not used"
    beyond = [
        f"{name} {series.distance[at]:.1e} apart, where rounding allows {series.allowed[at]:.1e}"
        for name, series in (drift.results | {"float64 loss": drift.float64_loss}).items()
        if not series.distance[at] <= series.allowed[at]
    ]
    if comparison.edits[at] and not beyond:
        beyond.append(f"a sample of one run's gradients is changed by {comparison.edits[at]:.1e}")
    if parting.reason == LONE_OVERFLOW:  # all else in the row is of other numbers of batches
        return {"weights": weights, "data": "same", "generators": "same on entry", "results": parting.reason}
    bound = "the weights explain" if drift.intrusion.differs[at] else "rounding"
    return {
        "weights": parting.reason if parting.cause is RunCause.WEIGHTS else weights,
        "data": "unknown" if batches.is_unknown[at] else data,
        "generators": states,
        "results": "; ".join(beyond[:2])
        or ("same" if drift.is_exact[at] else f"no further apart than {bound}"),
    }


def explanation_and_mend(comparison: RankComparison, parting: Parting) -> tuple[str, str | None]:
    at, aligned = parting.update, comparison.aligned
    is_resume = any(aligned.skipped) and aligned.steps[at] == aligned.steps[0]
    if parting.cause is RunCause.WEIGHTS:
        if is_resume:
            mend = "save and load the state_dict of the model, the optimizer and its scheduler"
        elif aligned.steps[at] == 0:
            mend = "make the model and the optimizer alike in both runs, after the same seed or checkpoint"
        else:
            mend = "find what loads, reschedules or writes to them just before this step in one run only"
        return "no earlier step accounts for it", mend
    if parting.cause is RunCause.GENERATOR:
        return _of_generator(parting, is_resume, aligned.steps[at] == 0)
    if parting.cause is RunCause.DATA:
        if is_resume:
            mend = (
                "restore the loader's place and the generators that shuffle and augment, with the checkpoint"
            )
        else:
            mend = "give both runs the same samples in the same order: seed the sampler and the transforms"
        return "the model was called with another batch", mend
    if parting.cause is RunCause.STREAMS:
        mend = (
            'rngparity.pin(model, streams="eager") in place of torch.compile, or one philox pin in both runs'
        )
        if not _is_compiled(comparison, at):
            mend = (
                "find the draw that only one run makes, and remove it or put it under rngparity.guard(None)"
            )
        return "from the same state, the draws took other numbers; this is not rounding", mend
    if parting.reason == LONE_OVERFLOW:
        return _of_overflow(comparison, at)
    if parting.cause is RunCause.VALUES:
        return _of_values(comparison, at)
    if parting.reason == BEYOND_FLOAT64:
        return parting.reason, "if a part of the step is meant to be in float32, give diff that precision"
    return parting.reason, None


def _is_compiled(comparison: RankComparison, at: int) -> bool:
    return bool(comparison.aligned.a["is_compiled"][at] or comparison.aligned.b["is_compiled"][at])


def _of_generator(parting: Parting, is_resume: bool, is_first: bool) -> tuple[str, str]:
    keyed = "or use rngparity.keyed(seed, step)"
    if parting.generator == KEY:
        return "the runs chose other keys; this is not rounding", "give keyed the same integers in both runs"
    if is_first:
        mend = "seed both runs alike just before they train, as `with rngparity.guard(seed):` does"
        return "the runs were not seeded alike; this is not rounding", mend
    if is_resume:
        mend = f"save rngparity.get_state() with the checkpoint, {keyed}"
        return "its state was not restored; this is not rounding", mend
    mend = (
        f"save rngparity.get_state() with a checkpoint, put validation under rngparity.guard(None), {keyed}"
    )
    return (
        "one run drew from it, seeded it or did not restore it before this step; this is not rounding",
        mend,
    )


def _of_overflow(comparison: RankComparison, at: int) -> tuple[str, str]:
    a, b = (int(each[at]) for each in comparison.aligned.overflows)
    skips = f"{count(a, 'step')} in the first run and {b} in the second"
    explanation = f"gradients overflowed, and a GradScaler skipped {skips}"
    if any(comparison.aligned.skipped):
        return explanation, "save and load the state_dict of the GradScaler with the checkpoint"
    return explanation, "compare the runs' loss scales; at the largest that fits, rounding alone can overflow"


def _of_values(comparison: RankComparison, at: int) -> tuple[str, str]:
    first = next((name for name, series in comparison.drift.results.items() if series.differs[at]), None)
    if first is None or (comparison.edits[at] and first in ("gradients", "update")):
        side = "first" if comparison.aligned.edits[0][at] else "second"
        return (
            f"only the {side} run changes its gradients after the backward pass, and not by clipping",
            "find what scales or adds to the gradients before the optimizer's step in that run",
        )
    has_outputs = comparison.aligned.a["output_shapes"][at] == comparison.aligned.b["output_shapes"][at]
    explanation, suspect = {
        "outputs": ("the model computes other outputs", "the model's code, its buffers and its compiler"),
        "loss": (
            "the loss differs",
            "the targets and the loss function" if has_outputs else "the step's code",
        ),
        "gradients": ("the gradients differ", "the backward pass, and what clips or scales the gradients"),
        "update": ("like gradients gave another update", "the optimizers"),
    }[first]
    explanation += ", by more than rounding"
    if first in comparison.drift.rescales and comparison.drift.rescales[first][at]:
        explanation += ": one run's are nearly a multiple of the other's"
    if comparison.generators.is_used[at].any():
        explanation += "; the step draws, and reordered draws would look so too"
        explanation += ": the command below decides" * _is_compiled(comparison, at)
    return explanation, f"compare {suspect} in the two runs"


def step_command(comparison: RankComparison, parting: Parting, runs: tuple[RunRecord, RunRecord]) -> str:
    """What records the step in full and checks it, in the second run unless only the first is compiled."""
    sides = comparison.aligned.a[parting.update], comparison.aligned.b[parting.update]
    side = 0 if sides[0]["is_compiled"] and not sides[1]["is_compiled"] else 1
    run, step = runs[side], int(sides[side]["step"])
    start = next(iter(run.ranks.values())).events[0]
    output = f"{run.path.resolve()}-step-{step}"
    if start["command"] is None:
        return f"with rngparity.record({output!r}, check_step={step}):"
    is_launched = run.world_size > 1 and not start.get("is_spawned")
    launcher = ["torchrun", "--nproc-per-node", str(run.world_size), "-m"] if is_launched else []
    words = [
        *launcher,
        "rngparity",
        "record",
        "--check-step",
        str(step),
        "-o",
        output,
        *map(str, start["command"]),
    ]
    is_here = Path(start["cwd"]) == Path.cwd()
    return shlex.join(words) if is_here else f"cd {shlex.quote(start['cwd'])} && {shlex.join(words)}"


def notes(comparison: RankComparison) -> Iterator[str]:
    parting, steps, drift = comparison.parting, comparison.aligned.steps, comparison.drift
    agreeing = slice(None if parting is None else parting.update)
    yield from _generator_notes(comparison)
    if (ties := steps[agreeing][drift.ties[agreeing]]).size:
        yield (
            f"The gradients jump in {count(len(ties), 'update')}, first at step {ties[0]}, no more than "
            "they do when a tie in a ReLU or a max falls the other way. That counts as rounding."
        )
    if comparison.batches.is_unknown[agreeing].any() or comparison.batches.is_split_otherwise[agreeing].any():
        yield "The batches reach the model in other forms, or unseen, so only the results were compared."
    if parting is None and drift.is_float64[-1] and not is_identical(comparison):
        seen = "Only the loss is" if comparison.aligned.a["loss"].any() else "With no loss, nothing is"
        yield (
            f"{seen} compared to float64's precision. Tensors are recorded in float32, "
            "so a difference in them can pass for rounding if it is below float32's floor."
        )
    if parting is None and any(comparison.aligned.skipped) and comparison.aligned.b["through_function"][0]:
        yield "The model is inside a compiled function, so its buffers were not compared across the resume."
    factor = comparison.aligned.b["loss"][0] / comparison.aligned.a["loss"][0]
    if any(comparison.aligned.skipped) and drift.is_exact[0] and factor != 1 and np.log2(factor) % 1 == 0:
        yield (
            f"After the resume, the second run's loss is scaled by {factor:g} times the first's. Unless the "
            "GradScaler's state_dict is saved and loaded, the runs will skip other steps."
        )
    if parting is not None:
        passes = [rows["backwards"][parting.update] for rows in (comparison.aligned.a, comparison.aligned.b)]
        if passes[0] != passes[1] and parting.reason != LONE_OVERFLOW:
            yield (
                f"The update has {count(passes[0], 'backward call')} in the first run, and {passes[1]} in "
                "the second. A step that a GradScaler or the loop skips counts with the next."
            )
    is_blind = drift.results["outputs"].allowed[agreeing] > _BLIND
    if (blind := steps[agreeing][:-1][is_blind[:-1] & is_blind[1:]]).size:  # Adam's first update is so once
        yield (
            f"By step {blind[0]} rounding has grown so far that it could hide other results. "
            "Other batches, generator states and optimizer settings would still show."
        )


def _generator_notes(comparison: RankComparison) -> Iterator[str]:
    generators, parting, steps = comparison.generators, comparison.parting, comparison.aligned.steps
    until = len(steps) if parting is None else parting.update
    for column, name in enumerate(GENERATOR_NAMES):
        if (apart := steps[:until][generators.is_apart[:until, column]]).size:
            yield f"From step {apart[0]}, the runs took other numbers from {name}, yet their results agreed."
    unused = generators.differs & ~generators.is_used
    seen = unused.any(axis=0) & ~generators.is_apart.any(axis=0) if parting is None else unused[until]
    if parting is not None and parting.generator is not None:
        seen[parting.generator] = False
    if seen.any():
        has_new_batch = parting is not None and parting.cause is RunCause.DATA
        role = (
            "A loader that shuffles or augments may draw from that" if has_new_batch else "No step used that"
        )
        yield f"The runs differ in the state of {_names(seen)}. {role}."


def rounding_summary(comparison: RankComparison) -> str:
    results = comparison.drift.results
    name = "gradients" if results["gradients"].distance.any() else "outputs"
    distance, allowed = results[name].distance, results[name].allowed
    return (
        f"the {name} are at most {distance.max():.1e} apart, with no jump; "
        f"at the last step a difference below {allowed[-1]:.1e} would not show"
    )

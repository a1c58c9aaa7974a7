"""Whether two runs went into each update alike: the same weights, generator states, batch and edits."""

from dataclasses import dataclass

import numpy as np

from rngparity.compare.rounding import HONEST
from rngparity.runs.comparison.alignment import Aligned
from rngparity.runs.comparison.distances import FLOAT32_FLOOR
from rngparity.runs.comparison.drift import Drift
from rngparity.runs.format.rows import KEY, LISTED_TENSORS, NUMPY, PYTHON, SETTINGS, Rows


def weight_faults(a: Rows, b: Rows, drift: Drift) -> dict[str, Rows]:
    """Each way in which parameters or optimizer can differ on entry, with the updates where they do."""
    has_state_a, has_state_b = (rows["first_moment"].any(axis=1) for rows in (a, b))
    # A sample of the state may be all noise, so once gradients have differed it takes the update to tell.
    update, gradients = drift.results["update"], drift.results["gradients"].distance
    is_state_telling = (update.distance > update.allowed) | (np.cumsum(gradients) - gradients == 0)
    faults = {
        "the parameters differ in size or order": a["parameter_shapes"] != b["parameter_shapes"],
        "the parameters differ": drift.intrusion.differs,
        "the model's buffers differ": drift.buffers.differs,
        "the optimizer's state is empty in one run": has_state_a != has_state_b,
        "the optimizer's state differs": drift.moments.differs & is_state_telling,
        "the optimizer's count of steps differs": a["counter"] != b["counter"],
    }
    is_close = np.isclose(a["settings"], b["settings"], rtol=FLOAT32_FLOOR, atol=0, equal_nan=True)
    return faults | {f"the optimizer's {name} differs": ~is_close[:, i] for i, name in enumerate(SETTINGS)}


@dataclass(frozen=True)
class GeneratorComparison:
    """Each is by update and generator.

    Attributes:
        differs: On entry.
        is_used: The update draws from it.
        moved_otherwise: From the same state.
    """

    differs: Rows
    is_used: Rows
    moved_otherwise: Rows

    @property
    def is_apart(self) -> Rows:
        return self.is_used & (self.differs | self.moved_otherwise)


def compare_generators(a: Rows, b: Rows) -> GeneratorComparison:
    is_used = a["used"] | b["used"]
    for column in PYTHON, NUMPY:  # no compiler changes a model's use of these, but its imports may draw
        is_used[:, column] = a["used"][:, column] & b["used"][:, column]
    ends_apart = a["exit"] != b["exit"]
    differs = (a["entry"] != b["entry"]) & (a["entry"] != 0) & (b["entry"] != 0)
    both_seeded = (a["seeded"] != 0) & (b["seeded"] != 0)
    differs = np.where(both_seeded, a["seeded"] != b["seeded"], differs)
    # A compiled function is entered sooner than the module inside it, and may draw in between.
    # Likewise an update that begins with a skipped pass.
    is_other_moment = ((a["through_function"] != b["through_function"]) | (a["backwards"] != b["backwards"]))[
        :, None
    ]
    differs[:, :KEY] &= (~is_other_moment | ends_apart)[:, :KEY]
    otherwise = ends_apart | ((a["used"] != b["used"]) & ~is_other_moment)
    return GeneratorComparison(differs, is_used, otherwise & ~differs)


@dataclass(frozen=True)
class BatchComparison:
    """Each is by update. Where none holds, the batches are the same.

    Attributes:
        is_split_otherwise: They come in other numbers of tensors, as with other micro-batches.
        is_unknown: A record has none, or has it from before the model's own preparation.
    """

    differs: Rows
    is_split_otherwise: Rows
    is_unknown: Rows


def compare_batches(a: Rows, b: Rows, drift: Drift) -> BatchComparison:
    is_same_place = a["through_function"] == b["through_function"]
    is_like = a["batch_tensors"] == b["batch_tensors"]
    is_same = (
        is_like & (a["integer_digest"] == b["integer_digest"]) & (drift.batch.distance <= drift.batch.allowed)
    )
    is_same &= a["batch_elements"] == b["batch_elements"]
    is_unseen = [
        (rows["batch_tensors"] == 0) & (rows["backwards"] > 0) & ~rows["is_marked"] for rows in (a, b)
    ]

    # A function's arguments hold the module's, and often the targets too.
    listed_a, listed_b = a["batch_digests"], b["batch_digests"]
    is_shared = [(listed_a == listed_b[:, [i]]).any(axis=1) for i in range(LISTED_TENSORS)]
    shared = (np.stack(is_shared, axis=1) & (listed_b != 0)).sum(axis=1)
    fewer = np.minimum(a["batch_tensors"], b["batch_tensors"])
    is_within = (shared >= fewer) & (fewer > 0)

    is_comparable = is_same_place & ~is_unseen[0] & ~is_unseen[1]
    shared_before, was_like = np.zeros(len(a)), np.zeros(len(a), bool)
    for number in np.unique(a["optimizer"]):
        own = np.flatnonzero(a["optimizer"] == number)
        shared_before[own[1:]] = np.minimum(shared[own[:-1]], fewer[own[1:]])
        was_like[own[1:]] = is_like[own[:-1]]
    is_split = is_comparable & ~is_like & ~was_like
    differs = np.where(is_comparable, ~is_same & ~is_split, ~is_same & (shared < shared_before))
    differs &= ~(drift.is_exact & (a["calls"] != b["calls"]))  # a pass that was only logged
    is_unknown = ~is_comparable & ~differs & ~is_within & (~is_same | is_unseen[0])
    return BatchComparison(differs, is_split, is_unknown)


def lone_edits(aligned: Aligned, drift: Drift) -> Rows:
    """By update, how much only one run enlarged its gradients after backward, where neither had before.

    Other code may do alike by other means, such as a term of the loss. So an edit does not count if the
    gradients are too close for it, or if it comes in the first step that was watched, as a habit would.
    """
    a, b = aligned.edits
    size, is_watched = np.maximum(a, b), (a == 0) & (b == 0)
    first_watched = aligned.steps[is_watched].min(initial=np.iinfo(np.int64).max)
    distance = drift.results["gradients"].distance
    is_lone = (np.minimum(a, b) == 0) & (aligned.steps > first_watched)
    return np.where(is_lone & (size > HONEST * FLOAT32_FLOOR) & (size < HONEST * distance), size, 0)

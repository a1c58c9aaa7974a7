"""How far two runs are apart at each update, and how far rounding could have brought them.

Rounding starts at a floor that the dtype sets, and then feeds on itself: weights move outputs, those move
gradients, and those move weights. So each quantity may exceed its floor only by a bounded factor over its own
recent distance, or over that of what it is computed from. Anything more is a jump.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rngparity.compare.rounding import HONEST, HONEST_IN_16_BITS
from rngparity.runs.comparison.distances import (
    FLOAT32_EPSILON,
    FLOAT32_FLOOR,
    along_and_across,
    apart,
    is_rescaled,
    magnitude,
    norm,
    ratio,
    recent,
    relative,
    scale_of,
)
from rngparity.runs.format.rows import ROW, Rows

_COARSE = 1e-4  # an epsilon above this is that of 16 bits, or of TF32
_GROWTH_IN_16_BITS = 3
_FLOAT64_FLOOR = HONEST**6 * float(np.finfo(np.float64).eps)
_MARGIN = 2
_LAST_PLACES = _MARGIN * HONEST * FLOAT32_EPSILON
_EXECUTION = "is_compiled", "epsilon"
_RESCALE_MARGIN = 4
_RESCALE_FLOOR = 1.5  # units in the last place of 16 bits: like elements can all flip by one together
_FEWEST_FOR_A_DIRECTION = 8
_LARGEST_TIE = 0.5
_TIE_CHANCES = 2e-3, 1e-4
"""If a tie has less than the first chance a jump is in doubt, and with less than the second it is real."""


@dataclass(frozen=True)
class Series:
    """One quantity's relative distance at each update.

    Attributes:
        allowed: Up to here it is rounding.
        certain: Beyond here it is not. In between, nothing is decided.
    """

    distance: Rows
    allowed: Rows
    certain: Rows

    @property
    def differs(self) -> Rows:
        return self.distance > self.certain

    @property
    def is_in_doubt(self) -> Rows:
        return ~(self.distance <= self.allowed) & ~self.differs


@dataclass(frozen=True)
class Drift:
    """Every distance between two runs.

    Attributes:
        results: What the update computes, in the order in which it does.
        intrusion: What has changed the weights since their last update, in one run and not in the other.
        weights: Their whole distance on entry.
        float64_loss: The loss against float64's rounding, where both runs compute in nothing else.
        ties: The updates at which only a tie explains the gradients.
        rescales: For the outputs and the gradients, the updates at which they jump along themselves.
    """

    results: dict[str, Series]
    intrusion: Series
    moments: Series
    buffers: Series
    batch: Series
    weights: Rows
    ties: Rows
    rescales: dict[str, Rows]
    is_exact: Rows
    is_float64: Rows
    float64_loss: Series

    @property
    def agrees_closely(self) -> Rows:
        """Within float32's floor, where no other random number could hide."""
        seen = np.maximum(self.results["outputs"].distance, self.results["gradients"].distance)
        return seen <= HONEST * FLOAT32_FLOOR


def _same_bits(a: Rows, b: Rows, *fields: str) -> Rows:
    same = np.ones(len(a), bool)
    for field in fields:
        equal = (a[field] == b[field]) | ((a[field] != a[field]) & (b[field] != b[field]))
        same &= equal.reshape(len(a), -1).all(axis=1)
    return same


def _unscaled_loss(a: Rows, b: Rows) -> Rows:
    """The second run's, at the first's scale, which the gradients show if it is not taken out of them.

    A `GradScaler` takes out a power of two, and a loop that accumulates may take out its number of passes.
    """
    factor, passes = a["loss"] / b["loss"], np.maximum(a["backwards"], b["backwards"])
    scales = np.stack([np.exp2(np.round(np.log2(factor))), passes, 1 / passes])
    nearest = np.nan_to_num(np.abs(np.log(scales / factor)), nan=np.inf).argmin(axis=0)
    scale = np.choose(nearest, scales)
    return b["loss"] * np.where(np.isfinite(scale) & (scale > 0) & a["gradients"].any(axis=1), scale, 1)  # type: ignore[no-any-return]


class _Drifting:
    def __init__(self, a: Rows, b: Rows, epsilon: float, has_peers: bool, is_resume: bool) -> None:
        self.a, self.b, self.has_peers, self.is_resume = a, b, has_peers, is_resume
        self.turns = [np.flatnonzero(a["optimizer"] == number) for number in np.unique(a["optimizer"])]
        computed = np.maximum.accumulate(np.maximum(np.maximum(a["epsilon"], b["epsilon"]), epsilon))
        self.epsilon = np.maximum(computed, FLOAT32_EPSILON)  # a sketch is no finer
        self.is_float64 = computed < FLOAT32_EPSILON
        is_coarse = self.epsilon > _COARSE
        self.honest = np.where(is_coarse, HONEST_IN_16_BITS, HONEST)
        self.growth = np.where(is_coarse, _GROWTH_IN_16_BITS, HONEST)
        self.floor = self.honest**2 * self.epsilon.astype(np.float64)

        self.has_outputs = (a["output_shapes"] == b["output_shapes"]) & (a["output_elements"] > 0)
        self.same_outputs = ~self.has_outputs | _same_bits(a, b, "outputs", "output_checksum")
        losses = a["loss"], _unscaled_loss(a, b)
        same_update = _same_bits(a, b, "gradients", "weights_before", "weights_after", "weight_checksum")
        # Such as a skipped step's, just before the checkpoint from which the other run resumed.
        self.has_idle_passes = same_update & (a["backwards"] != b["backwards"]) & a["gradients"].any(axis=1)
        same_forward = self.same_outputs & np.isclose(*losses, rtol=0, atol=0, equal_nan=True)
        self.is_exact = (same_update & same_forward) | self.has_idle_passes
        self.outputs = np.where(self.has_outputs, self._distance("outputs"), 0)
        self.gradients, self.weights = self._distance("gradients"), self._distance("weights_before")
        self.loss = np.where(self.is_exact, 0, relative(losses[0][:, None], losses[1][:, None], self.turns))
        batch = self._distance("batch")
        self.batch = np.where((a["float_digest"] == b["float_digest"]) & ~(batch > FLOAT32_FLOOR), 0, batch)

    def _distance(self, field: str) -> Rows:
        """Two runs that have overflowed bit for bit alike are no distance apart."""
        distance = relative(self.a[field], self.b[field], self.turns)
        return np.where(np.isnan(distance) & self.is_exact, 0, distance)

    @cached_property
    def _was_exact(self) -> Rows:
        """Whether all earlier updates were."""
        return np.cumsum(~self.is_exact) - ~self.is_exact == 0  # type: ignore[no-any-return]

    def _series(self, distance: Rows, floor: Rows, *sources: Rows) -> Series:
        grown = self.growth * np.fmax.reduce([recent(distance), *sources])
        return Series(distance, np.maximum(floor, grown), np.maximum(self.honest * floor, _MARGIN * grown))

    def _through_weights(self, distance: Rows) -> Rows:
        """How far the last updates can have moved a value that is computed from the weights."""
        gain = np.fmin(HONEST, recent(distance) / recent(self.weights))
        after_tie = np.minimum(recent(self.gradients, 2 * len(self.turns)), HONEST * self.weights)
        return np.maximum(gain * self.weights, after_tie)  # type: ignore[no-any-return]

    @cached_property
    def _unseen_outputs(self) -> Rows:
        """How far outputs that cannot be compared may be apart, by what the weights have done to gradients.

        The weights alone say too much: Adam takes those that have no effect far apart.
        """
        return np.minimum(HONEST * self.weights, self._through_weights(self.gradients))  # type: ignore[no-any-return]

    def output_series(self) -> Series:
        fed = np.minimum(self.batch, self.batch_series().allowed)
        return self._series(self.outputs, self.floor, self._through_weights(self.outputs), fed)

    def loss_series(self) -> Series:
        """A loss can be small by cancellation, so the distance of one output counts in absolute terms too."""
        per_output = np.sqrt(ROW["outputs"].shape[0] / np.maximum(self.a["output_elements"], 1))
        moved = np.where(self.has_outputs, apart(self.a["outputs"], self.b["outputs"]) * per_output, 0)
        absolute = ratio(moved, scale_of(self.a["loss"][:, None], self.b["loss"][:, None], self.turns))
        through_weights = np.where(self.has_outputs, self.outputs, self._unseen_outputs)
        return self._series(self.loss, self.honest * self.floor, absolute, through_weights)

    def float64_loss_series(self) -> Series:
        """The one result that is kept in float64. It is a single number, so its distance varies widely."""
        distance = np.where(self.is_float64, np.nan_to_num(self.loss), 0)
        allowed = np.maximum(_FLOAT64_FLOOR, HONEST**2 * recent(distance))
        return Series(distance, allowed, np.full(len(distance), np.inf))

    def gradient_series(self) -> tuple[Series, Rows]:
        """With the updates at which it takes a tie to explain them.

        If activations differ by d, about d of the N units at a kink fall the other way, and each moves the
        gradient by about 1/sqrt(N). Whatever N is, a jump of x so has a chance of at most d/x**2 a step.
        """
        unseen = np.fmax.reduce([self._unseen_outputs, self.loss, recent(self.loss)])
        forward = np.nan_to_num(np.where(self.has_outputs, self.outputs, unseen), posinf=0)
        is_same_forward = self.has_outputs & self.same_outputs & (self.weights == 0) & (not self.has_peers)
        # A second optimizer's update may have no pass of its own.
        has_pass = (self.a["calls"] > 0) | (self.a["backwards"] > 0)
        last_pass = np.maximum.accumulate(np.arange(len(has_pass)) * has_pass)
        forward, is_same_forward = forward[last_pass], is_same_forward[last_pass]
        smooth = self._series(self.gradients, self.honest * self.floor, self.honest / 2 * forward)
        can_tie = self._looks_like_a_tie() & ~is_same_forward
        exposure = np.cumsum(np.where(is_same_forward, 0, np.maximum(forward, FLOAT32_EPSILON)))
        likely, possible = (can_tie * np.minimum(np.sqrt(exposure / p), _LARGEST_TIE) for p in _TIE_CHANCES)
        series = Series(
            self.gradients, np.maximum(smooth.allowed, likely), np.maximum(smooth.certain, possible)
        )
        return series, (self.gradients > smooth.certain) & (self.gradients <= likely)

    def _looks_like_a_tie(self) -> Rows:
        """A tie moves the gradients behind its kink and no others, and not along themselves."""
        a, b = self.a, self.b
        first, last = self._distance("first_gradient"), self._distance("last_gradients")
        spares_first = (a["first_sees_ties"] | b["first_sees_ties"]) & (first < self.gradients / HONEST**2)
        has_last_jumped = self._series(last, self.honest * self.floor, self.gradients / HONEST**2).differs
        reaches_last = (a["last_see_no_tie"] | b["last_see_no_tie"]) & has_last_jumped
        is_ruled_out = a["is_smooth"] | b["is_smooth"] | spares_first | reaches_last
        return ~is_ruled_out & ~is_rescaled(a["gradients"], b["gradients"])  # type: ignore[no-any-return]

    def _is_as_before(self, *fields: str) -> Rows:
        """Whether in each run these are what they were in the optimizer's last update."""
        is_unchanged = np.zeros(len(self.a), bool)
        for own in self.turns:
            now, last = own[1:], own[:-1]
            alike = [rows[field][now] == rows[field][last] for rows in (self.a, self.b) for field in fields]
            is_unchanged[now] = np.all(alike, axis=0)
        return is_unchanged

    def with_rescales(self, series: Series, field: str) -> tuple[Series, Rows]:
        """The series with a tighter bound where one run's tensor has become a multiple of the other's.

        Rounding moves many elements each its own way, so across the tensor and hardly along it. Where few
        directions matter it does move along, but then it has done so before, or what feeds it has moved.
        This is for 16 bits, whose floor would hide a rescale. In float32 the usual bound is tight enough.
        """
        a, b = self.a[field], self.b[field]
        along, across = along_and_across(a, b, self.turns)
        if field == "outputs":
            along = along * self.has_outputs
            sources = [self._through_weights(self.outputs), self.batch]
        else:
            forward = np.where(self.has_outputs, self.outputs, self.weights)
            sources = [forward, recent(forward, len(self.turns)), self.loss]
        others = np.fmax.reduce([across, recent(across), *sources])
        bound = np.fmax.reduce(
            [_RESCALE_FLOOR * self.epsilon, HONEST * recent(along), _RESCALE_MARGIN * others]
        )
        has_direction = np.count_nonzero(a, axis=1) >= _FEWEST_FOR_A_DIRECTION
        is_jump = (along > bound) & has_direction & self._is_as_before(*_EXECUTION)
        is_jump &= self.epsilon > _COARSE
        bound = np.where(is_jump, bound, np.inf)
        tighter = Series(
            series.distance, np.minimum(series.allowed, bound), np.minimum(series.certain, bound)
        )
        return tighter, is_jump

    def after_sameness(self, series: Series, *, is_loss: bool = False) -> Series:
        """Kernels that have been bit-equal so far do not begin to round otherwise by themselves.

        This is where a term that is ramped up shows, before its growth can pass for that of rounding. In
        the first update after a resume, equal outputs stand for that history.
        """
        a, b = self.a, self.b
        is_unchanged = self._is_as_before(*_EXECUTION, "batch_elements")
        same_tensors = self.has_outputs & (a["output_checksum"] == b["output_checksum"])
        if self.is_resume:
            is_alike = all(a[field][0] == b[field][0] for field in _EXECUTION)
            is_unchanged[0] = is_alike and same_tensors[0]
        is_sudden = self._was_exact & is_unchanged & (self.weights == 0) & (self.batch == 0)
        allowed = np.where(self.epsilon > _COARSE, self.epsilon / 2, _LAST_PLACES)
        if is_loss:  # from equal outputs, eager code sums in float32 whatever the model's precision
            is_sudden &= same_tensors & ~a["is_compiled"] & ~b["is_compiled"]
            allowed = np.full(len(a), _LAST_PLACES)
        return replace(
            series, allowed=np.where(is_sudden, np.minimum(allowed, series.allowed), series.allowed)
        )

    def update_series(self) -> Series:
        """Adam divides a gradient by its own size, so mere noise in it can become an update of full size."""
        a, b = (rows["weights_after"] - rows["weights_before"] for rows in (self.a, self.b))
        distance = np.where(self.is_exact, 0, relative(a, b, self.turns))
        epsilon = np.maximum(self.a["weight_epsilon"], self.b["weight_epsilon"]).clip(FLOAT32_EPSILON)
        in_weights = ratio(self.honest * epsilon * norm(self.a["weights_after"]), scale_of(a, b, self.turns))
        floor = np.fmax(in_weights, HONEST * FLOAT32_FLOOR)
        inputs = np.fmax(self.gradients, recent(self.gradients))
        is_amplified = self.a["is_adaptive"] & (inputs > 0) & ~is_rescaled(a, b)
        is_first = np.zeros(len(a), bool)
        for own in self.turns:
            is_first[own] = recent(self.gradients[own]) == 0
        amplified = is_amplified * np.maximum(np.sqrt(inputs), is_first * _LARGEST_TIE / self.growth)
        unseen = np.where(self.a["backwards"] == 0, self.outputs, 0)
        series, plain = (self._series(distance, floor, inputs, each, unseen) for each in (amplified, inputs))
        is_like = (
            self.a["optimizer_class"] == self.b["optimizer_class"]
        )  # or else another rule may hide there
        return replace(series, allowed=np.where(is_like, series.allowed, plain.allowed))

    def moment_series(self) -> Series:
        distance = np.fmax(self._distance("first_moment"), self._distance("other_moments"))
        return self._series(distance, self.honest * self.floor, recent(self.gradients), self.weights)

    def buffer_series(self) -> Series:
        is_like = self.a["buffer_shapes"] == self.b["buffer_shapes"]
        is_like[0] &= not (self.is_resume and self.has_idle_passes[0])  # the checkpoint came after those
        distance = np.where(is_like, relative(self.a["buffers"], self.b["buffers"], self.turns), 0)
        results = recent(np.fmax(self.outputs, self.gradients))
        series = self._series(distance, self.honest * self.floor, results, self.weights)
        # No result of training shows them, and where nothing has rounded otherwise, neither have they.
        is_tight = self._was_exact & (self.weights == 0) & (self.a["is_compiled"] == self.b["is_compiled"])
        is_tight &= self.is_exact | (self.a["calls"] == 1)  # a second call finds this step's rounding in them
        allowed, certain = (
            np.where(is_tight, FLOAT32_FLOOR, each) for each in (series.allowed, series.certain)
        )
        return Series(distance, allowed, certain)

    def intrusion_series(self) -> Series:
        """Code that both runs have between steps, such as a clamp, may pass on the distance that they had."""
        distance, passed_on = self.weights.copy(), np.zeros(len(self.a))
        for own in self.turns:
            now, last = own[1:], own[:-1]
            a, b = (rows["weights_before"][now] - rows["weights_after"][last] for rows in (self.a, self.b))
            size = norm(self.a["weights_before"][now])
            distance[now] = np.where(self.is_exact[now], 0, ratio(magnitude(a - b), size))
            earlier = apart(self.a["weights_after"][last], self.b["weights_after"][last])
            passed_on[now] = a.any(axis=1) * b.any(axis=1) * ratio(earlier, size)
        allowed = np.fmax(FLOAT32_FLOOR, HONEST * passed_on)
        # With the optimizer's very state, both are one checkpoint. At most its saving has rounded them.
        for own in self.turns:
            a, b = self.a[own[:1]], self.b[own[:1]]
            if a["first_moment"].any() and _same_bits(a, b, "first_moment", "other_moments")[0]:
                allowed[own[0]] = HONEST * FLOAT32_EPSILON
        distance = np.where(np.isinf(self.weights), np.inf, distance)
        return Series(distance, allowed, allowed)

    def batch_series(self) -> Series:
        """Data is the same to the last place. What a model has fed into the batch drifts with the model."""
        a, b = self.a, self.b
        after_rounding = recent(~self.is_exact * 1.0, 1) > 0
        is_proven_data = recent(~(after_rounding & (self.batch == 0)) * 1.0, 3) == 0
        is_proven_data[:3] = False
        may_be_fed = (after_rounding | a["follows_module"] | b["follows_module"]) & ~is_proven_data
        fed = self._series(self.batch, self.floor, recent(self.outputs), self._through_weights(self.batch))
        allowed = np.where(may_be_fed, fed.certain, FLOAT32_FLOOR)
        return Series(self.batch, allowed, allowed)


def drift_of(
    a: Rows, b: Rows, epsilon: float = 0.0, *, has_peers: bool = False, is_resume: bool = False
) -> Drift:
    """`epsilon` is the least to assume. With `has_peers`, other ranks' ties can reach these gradients."""
    drifting = _Drifting(a, b, epsilon, has_peers, is_resume)
    moments, (gradients, ties) = drifting.moment_series(), drifting.gradient_series()
    rescales = {}
    outputs, rescales["outputs"] = drifting.with_rescales(drifting.output_series(), "outputs")
    gradients, rescales["gradients"] = drifting.with_rescales(gradients, "gradients")
    results = {
        "outputs": drifting.after_sameness(outputs),
        "loss": drifting.after_sameness(drifting.loss_series(), is_loss=True),
        "gradients": drifting.after_sameness(gradients),
        "update": drifting.update_series(),
    }
    return Drift(
        results=results,
        intrusion=drifting.intrusion_series(),
        moments=moments,
        buffers=drifting.buffer_series(),
        batch=drifting.batch_series(),
        weights=drifting.weights,
        ties=ties,
        rescales=rescales,
        is_exact=drifting.is_exact,
        is_float64=drifting.is_float64,
        float64_loss=drifting.float64_loss_series(),
    )

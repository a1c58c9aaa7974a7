"""What each device measured, and the comparison of two. Nothing here needs torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rngparity.core.verdicts import Status


@dataclass(frozen=True)
class Device:
    name: str
    simulated: bool
    capability: str
    multiprocessors: int
    max_threads: int
    """The most threads that eager uses for a draw. Larger draws depend on it."""


@dataclass(frozen=True)
class Output:
    values: NDArray[Any]
    tolerance: float
    """The absolute difference allowed between two devices: 0 for a uniform stream."""


@dataclass(frozen=True)
class MeasuredRun:
    """One case on one device."""

    outputs: tuple[Output, ...] = ()
    offset: int = 0
    """Where it left the CUDA generator."""
    segments: tuple[str, ...] = ()
    eager_size: int = 0
    """The number of elements in its eager draws, if it has any."""
    error: str | None = None


@dataclass(frozen=True)
class Measurements:
    device: Device
    versions: dict[str, str]
    runs: dict[str, MeasuredRun]
    checks: dict[str, str | None] = field(default_factory=dict)
    """Each check that needs no second device, and why it failed or None."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What could not run, and why."""


@dataclass(frozen=True)
class CaseResult:
    name: str
    status: Status
    details: tuple[str, ...] = ()
    reference_segments: tuple[str, ...] = ()
    simulated_segments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verification:
    reference: Device
    simulated: Device
    versions: dict[str, str]
    results: tuple[CaseResult, ...]

    @property
    def ok(self) -> bool:
        statuses = {result.status for result in self.results}
        return Status.PASS in statuses and all(status.is_ok for status in statuses)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "real_gpu": not self.reference.simulated, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"{self.reference.name} against {self.simulated.name}"]
        if self.reference.simulated:
            lines.append("no GPU took part: the simulated device stood on both sides")
        for result in self.results:
            if result.status is not Status.PASS:
                lines.append(f"{result.status}  {result.name}")
                lines += [f"    {line}" for detail in result.details for line in detail.splitlines()]
        counts = Counter(result.status for result in self.results)
        return "\n".join([*lines, ", ".join(f"{status}: {count}" for status, count in counts.items())])


def compare(reference: Measurements, simulated: Measurements) -> Verification:
    """The checks are those that ran on the reference."""
    results = [_compare_case(name, reference, simulated) for name in reference.runs | simulated.runs]
    for name, failure in reference.checks.items():
        details = () if failure is None else (failure,)
        results.append(CaseResult(name, Status.FAIL if details else Status.PASS, details))
    results += [
        CaseResult(f"left out: {part}", Status.SKIPPED, (why,)) for part, why in reference.left_out.items()
    ]
    return Verification(reference.device, simulated.device, reference.versions, tuple(results))


def _compare_case(name: str, *devices: Measurements) -> CaseResult:
    reference, simulated = (
        each.runs.get(name, MeasuredRun(error="the case did not run")) for each in devices
    )
    runs = {"the reference": reference, "the simulated device": simulated}
    if errors := tuple(f"on {device}: {run.error}" for device, run in runs.items() if run.error):
        return CaseResult(name, Status.ERROR, errors)
    max_threads = {each.device.max_threads for each in devices}
    if len(max_threads) > 1 and reference.eager_size > min(max_threads):
        reason = "a draw this large depends on the card, and this one is not an H100's size"
        return CaseResult(name, Status.SKIPPED, (reason,))
    differences = tuple(_differences(reference, simulated))
    status = Status.FAIL if differences else Status.PASS
    return CaseResult(name, status, differences, reference.segments, simulated.segments)


def _differences(reference: MeasuredRun, simulated: MeasuredRun) -> Iterator[str]:
    """In each, the reference's value comes first."""
    if len(reference.segments) != len(simulated.segments):
        yield f"segment counts: {len(reference.segments)} and {len(simulated.segments)}"
    if reference.offset != simulated.offset:
        yield f"generator offsets afterwards: {reference.offset} and {simulated.offset}"
    if len(reference.outputs) != len(simulated.outputs):
        yield f"output counts: {len(reference.outputs)} and {len(simulated.outputs)}"
    for index, pair in enumerate(zip(reference.outputs, simulated.outputs, strict=False)):
        if difference := _output_difference(*pair):
            yield f"output {index}: {difference}"


def _output_difference(reference: Output, simulated: Output) -> str | None:
    expected, got = reference.values, simulated.values
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return f"{expected.dtype}{list(expected.shape)} and {got.dtype}{list(got.shape)}"
    differs = ~np.isclose(expected, got, rtol=0, atol=reference.tolerance)  # so does NaN
    if not differs.any():
        return None
    first = tuple(np.argwhere(differs)[0].tolist())
    return (
        f"{differs.sum()} of {differs.size} elements differ by more than {reference.tolerance:g}, "
        f"first at {first}: {expected[first]!s} and {got[first]!s}"
    )

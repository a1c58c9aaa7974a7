"""The table that closes a run of the suite."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rngparity import simulator
from rngparity.checking.known_faults import known_faults
from rngparity.compat.versions import installed_versions
from rngparity.core.wording import count, table
from rngparity.properties import PROPERTIES
from rngparity.suite.results import Cell, SuiteResult

_WORST_FIRST: dict[Cell, str] = {"fail": "FAIL", "known": "known", "pass": "pass", "undecided": "?"}
_LEGEND = (
    "Each cell counts programs. FAIL: a new fault. known: a known fault. ?: inconclusive. "
    "-: it does not apply. Empty: not asked."
)


def summary(results: Sequence[SuiteResult], order: Sequence[str], seed: int) -> Iterator[str]:
    """`order` is that of the rows, since under xdist results arrive in any."""
    names = dict.fromkeys([*order, *sorted(result.row for result in results if result.row)])
    rows = {name: [r for r in results if r.row == name and r.verdicts] for name in names}
    rows = {name: found for name, found in rows.items() if found}
    if rows:
        yield from table([["", *PROPERTIES], *(_line(name, found) for name, found in rows.items())])
        yield from ("", _LEGEND)
    yield from _devices(rows)
    for name, found in rows.items():
        with_cuts = [result for result in found if result.segments or result.recut is not None]
        if segmented := [result for result in with_cuts if "segmentation" in result.verdicts]:
            recut = sum(result.recut or result.was_cut_differently for result in segmented)
            programs = count(sum(result.programs for result in segmented), "program")
            yield f"{name}: {recut} of {programs} cut differently between variants"
    yield from (result.note for result in results if result.note)
    yield from (f"not run: {result.row}: {result.unavailable}" for result in results if result.unavailable)
    for name, found in rows.items():
        for fault in sorted({fault for result in found for fault in result.missed}):
            yield f"{name}: the known fault {fault} did not show"
    yield from _versions(seed)


def _line(name: str, results: Sequence[SuiteResult]) -> list[str]:
    # Of a test of many programs, a failure counts once, and a pass for each that was cut differently.
    counted = [r for r in results for _ in range(1 if "fail" in r.verdicts.values() else r.recut or 1)]
    cells = [_cell([r.verdicts[each] for r in counted if each in r.verdicts]) for each in PROPERTIES]
    is_simulated = any(result.device == simulator.DEVICE_NAME for result in results)
    return [f"{name} *" if is_simulated else name, *cells]


def _cell(verdicts: Sequence[Cell]) -> str:
    counts = Counter[Cell](verdict for verdict in verdicts if verdict != "skipped")
    for verdict, word in _WORST_FIRST.items():
        if counts[verdict]:
            return f"{word} {counts[verdict]}/{counts.total()}"
    return "-" if verdicts else ""


def _devices(rows: dict[str, list[SuiteResult]]) -> Iterator[str]:
    for device in sorted({result.device for found in rows.values() for result in found if result.device}):
        if device == simulator.DEVICE_NAME:
            yield f"* on the {device}: the real compilers, with kernels run on the CPU. No GPU was used."
        else:
            there = [name for name, found in rows.items() if any(r.device == device for r in found)]
            yield f"on the {device}: {', '.join(there)}"


def _versions(seed: int) -> Iterator[str]:
    installed, known = installed_versions(), known_faults()
    yield ", ".join([*(f"{package} {version}" for package, version in installed.items()), f"seed {seed}"])
    for package in known.untested(installed):
        yield (
            f"{package} {installed[package]} is newer than any tested, "
            f"so the faults known in {known.newest_tested[package]} are expected"
        )

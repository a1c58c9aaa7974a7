"""What `pytest rngparity` asks of the executors: three kinds of program, and nvFuser's cuts."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

import pytest

from rngparity.checking.known_faults import faults_known_here
from rngparity.core.verdicts import Cause, Status
from rngparity.report.matching import Problem
from rngparity.suite.campaign import run_campaign
from rngparity.suite.grading import Judgement, examine, judge
from rngparity.suite.programs import FIXED, REPORTED, SuiteProgram, generated
from rngparity.suite.results import SuiteResult
from rngparity.suite.rows import Row, select_rows
from rngparity.suite.session import SLOW, Options

# A project's `filterwarnings = error` would turn the compilers' own warnings into crashes.
pytestmark = pytest.mark.filterwarnings("ignore")

_JUDGED = pytest.StashKey[dict[tuple[str, object], Judgement]]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = Options.of(metafunc.config)
    rows = select_rows(options.executors)
    available = [row for row in rows if row.unavailable_reason() is None]
    tests: dict[str, object]
    if metafunc.function is test_fixed:
        tests = {f"{r.name}-{c.name}": (r, c) for r in available for c in r.cases(options.everything)}
    elif metafunc.function is test_generated:
        tests = {f"{row.name}-{n}": (row, n) for row in available for n in _examples(row, options)}
    elif metafunc.function is test_reported:
        slow = [getattr(pytest.mark, SLOW)]
        tests = {
            f"{row.name}-{name}": pytest.param(row, name, marks=slow if each.is_slow else [])
            for row in available
            for name, each in REPORTED.items()
            if row.name in each.executors or row.parsed.is_users
        }
    elif metafunc.function is test_many_cuts:
        able = [row for row in available if row.promises_no_faults and row.executor().record_segments]
        tests = {row.name: (row,) for row in able if _campaign_size(row, options)}
    elif metafunc.function is test_cut_differently:
        tests = {row.name: (row,) for row in available if row.executor().record_segments}
    else:
        tests = {row.name: (row,) for row in rows if row not in available}
    names = [name for name in ("row", "case", "number", "reported") if name in metafunc.fixturenames]
    metafunc.parametrize(names, list(tests.values()), ids=list(tests))


def _examples(row: Row, options: Options) -> range:
    return range(row.examples if options.examples is None else options.examples)


def _campaign_size(row: Row, options: Options) -> int:
    return row.campaign if options.examples is None else options.examples


def test_unavailable(row: Row, request: pytest.FixtureRequest) -> None:
    SuiteResult(row.name, unavailable=row.unavailable_reason()).attach_to(request.node)
    pytest.skip(f"{row.name}: {row.unavailable_reason()}")


def test_fixed(row: Row, case: SuiteProgram, request: pytest.FixtureRequest) -> None:
    if reason := case.not_under.get(row.name) or case.not_under.get(row.parsed.base):
        pytest.skip(f"{row.name}: {reason}")
    _conclude(request, row, case, _judged(request.config, row, case))


def test_generated(row: Row, number: int, request: pytest.FixtureRequest) -> None:
    case = generated(Options.of(request.config).seed, number)
    _conclude(request, row, case, _judged(request.config, row, case))


def test_reported(row: Row, reported: str, request: pytest.FixtureRequest) -> None:
    if reason := REPORTED[reported].missing:
        pytest.skip(f"{reported}: {reason}")
    case = SuiteProgram(reported, *REPORTED[reported].build(), asks=("values",))
    _conclude(request, row, case, _judge(row, case, case.asks, Options.of(request.config)))


def test_cut_differently(row: Row, request: pytest.FixtureRequest) -> None:
    """Unless nvFuser really cut some program in two ways, `segmentation` has been put to no test."""
    options = Options.of(request.config)
    cases = [FIXED["two_reductions"], *(generated(options.seed, n) for n in _examples(row, options))]
    if not any(_judged(request.config, row, case).result.was_cut_differently for case in cases):
        segments = [str(_judged(request.config, row, case).result.segments) for case in cases]
        _fail(request, row, [f"{row.name}: no program was cut differently between its variants", *segments])


def test_many_cuts(row: Row, request: pytest.FixtureRequest, tmp_path: Path) -> None:
    """Where draws are numbered, no cut may change a stream."""
    options = Options.of(request.config)
    result, failures = run_campaign(row.name, _campaign_size(row, options), options.seed, tmp_path)
    result.attach_to(request.node)
    if failures:
        _fail(request, row, failures)


def _judge(row: Row, case: SuiteProgram, properties: Sequence[str], options: Options) -> Judgement:
    """Mends cost compiles, so they are tried only for what will be shown as a failure."""
    found = judge(row, case.name, examine(row, case, properties, options.seed), faults_known_here())
    shown = [*found.new, *(problem for problem, _ in found.known if options.strict)]
    if not shown or row.promises_no_faults:
        return found
    report = examine(row, case, properties, options.seed, try_mends=True)
    again = judge(row, case.name, report, faults_known_here())
    return again if len(again.new) >= len(found.new) else found  # a fault need not show twice


def _judged(config: pytest.Config, row: Row, case: SuiteProgram) -> Judgement:
    judged, options = config.stash.setdefault(_JUDGED, {}), Options.of(config)
    if (row.name, case.fn) not in judged:
        judged[row.name, case.fn] = _judge(row, case, row.properties(case, options.everything), options)
    return judged[row.name, case.fn]


def _conclude(request: pytest.FixtureRequest, row: Row, case: SuiteProgram, judgement: Judgement) -> None:
    judgement.result.attach_to(request.node)
    source = [case.fn.program.source()] if hasattr(case.fn, "program") else []
    if judgement.new:
        _fail(request, row, [f"{row.name} has a new fault", *_described(judgement.new), *source])
    if judgement.known:
        faults = {f.name: f"{f.name}: {f.summary} {f.report or ''}".strip() for _, f in judgement.known}
        if Options.of(request.config).strict:
            problems = _described(problem for problem, _ in judgement.known)
            _fail(request, row, [f"{row.name} has a known fault", *faults.values(), *problems, *source])
        pytest.xfail("; ".join(faults.values()))
    if judgement.undecided:
        pytest.skip(f"{row.name}: " + "; ".join(_described(judgement.undecided)))
    if "pass" not in judgement.result.verdicts.values():
        pytest.skip(f"{row.name}: none of {', '.join(judgement.result.verdicts)} applies")


def _described(problems: Iterable[Problem]) -> list[str]:
    """One crash spoils many properties, and is told once."""
    properties: dict[tuple[Cause, str], list[str]] = {}
    for problem in problems:
        properties.setdefault((problem.cause, problem.message), []).append(problem.property)
    statuses = {Cause.CRASHED: Status.ERROR, Cause.UNDECIDED: Status.INCONCLUSIVE}
    return [
        f"{', '.join(names)} ({statuses.get(cause, Status.FAIL)}): {message}"
        for (cause, message), names in properties.items()
    ]


def _fail(request: pytest.FixtureRequest, row: Row, paragraphs: list[str]) -> None:
    # A node id would hold the path of the installed package, so the test is named with -k.
    options = Options.of(request.config)
    command = ["pytest", "rngparity", f"--rngparity-executors={row.name}", *options.repeating()]
    repeat = f"To repeat: {shlex.join([*command, '-k', request.node.name])}"
    pytest.fail("\n\n".join([*paragraphs, repeat]), pytrace=False)

"""The segmentation check, on a GPU or else on the simulated device."""

import ast

import pytest

from rngparity.fuzzing.examining import NOT_INTACT
from rngparity.fuzzing.jobs import Examine, RunScript
from rngparity.fuzzing.pool import Pool
from rngparity.fuzzing.results import Fault, Results, TargetCoverage
from rngparity.fuzzing.scripts import scripts
from rngparity.fuzzing.symptoms import FaultKey
from rngparity.fuzzing.targets import parse
from rngparity.programs import Program, Step

pytestmark = pytest.mark.needs("nvfuser_direct")

SEED = 7
SUMS = Program(
    [(8, 16)],
    [
        Step("uniform", (0,)),
        Step("uniform", (0,)),
        Step("mul", (0, 1)),
        Step("add", (0, 2)),
        Step("inner_sum", (3,)),
        Step("outer_sum", (4,)),
    ],
    [5, 6],
)
REVERSED = SUMS.returning([6, 5])


@pytest.fixture(scope="module")
def run():
    def run(job):
        results = []

        def task():
            results.append((yield job))

        tasks = iter([task()])
        pool.run(lambda: next(tasks, None), lambda: None)
        return results[0]

    with Pool(1, timeout=300) as pool:
        yield run


def test_implicit_streams_follow_the_segments_which_is_a_known_fault(run):
    target = parse("nvfuser_direct")
    screening = run(Examine(target, [SUMS, REVERSED], 2, SEED))
    (symptom,) = screening.symptoms
    assert symptom.kind == FaultKey("segmentation", "reordered", "output order")
    rows = [row.split("   ") for row in symptom.message.splitlines()[2:]]
    cells = {row[0]: [cell.strip() for cell in row[1:] if cell.strip()] for row in rows}
    assert sorted(cells["segment 1"]) == ["reduction(inner, 1 draw): v1", "reduction(outer, 1 draw): v2"]
    assert sorted(cells["v1 uniform"]) == ["offset 0", "offset 1"]
    assert Fault(target, symptom, 0, SEED).standing == "known"
    assert Fault(parse("nvfuser_direct+explicit"), symptom, 0, SEED).standing == "new"

    (script,) = scripts(target, symptom, SEED)
    imports = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(script))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports == ["import torch", "from nvfuser_direct import DataType, FusionDefinition"]
    assert run(RunScript(target, script)).message.startswith("AssertionError")
    (explicit,) = scripts(parse("nvfuser_direct+explicit"), symptom, SEED)
    assert run(RunScript(target, explicit)) is None


@pytest.mark.parametrize("mode", ["explicit", "pin_philox", "explicit+pin_philox"])
def test_numbered_streams_survive_the_same_cut(run, mode):
    screening = run(Examine(parse(f"nvfuser_direct+{mode}"), [SUMS, REVERSED], 2, SEED))
    assert (screening.symptoms, screening.recut, screening.decoded) == ([], ["output order"], 4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("offset_used_twice", FaultKey("independence", "merged", "uniform")),
        ("offset_from_nowhere", NOT_INTACT),
    ],
)
def test_a_stream_that_is_used_twice_or_is_not_intact_is_a_new_fault(run, name, kind):
    (symptom,) = run(Examine(parse(f"planted_executors:{name}"), [SUMS], 1, SEED)).symptoms
    assert symptom.kind == kind
    assert Fault(parse("nvfuser_direct"), symptom, 0, SEED).standing == "new"


def test_spare_variants_are_tried_until_a_cut_moves_and_a_run_with_none_shows_nothing(run):
    target, flat = parse("nvfuser_direct+explicit"), SUMS.returning([3, 4])
    variants = [flat, flat.returning([4, 3]), SUMS.returning([3, 5, 6]), SUMS]
    coverage = TargetCoverage("GPU", has_segments=True)
    results = Results(SEED, {target.name: coverage})
    coverage.add(run(Examine(target, variants, 2, SEED)), 2)
    assert not results.ok and "THIS SHOWED NOTHING: no variant changed a cut" in str(results)
    coverage.add(run(Examine(target, variants, 2, SEED, until_recut=True)), 2)
    assert results.ok and (coverage.recut, coverage.variants) == (1, 5)


def test_padded_noise_is_intact_when_pinned_though_not_with_explicit_offsets_alone(run):
    program = Program([(9, 13)], [Step("uniform", (0,)), Step("pad", (1,))], [2])
    assert run(Examine(parse("nvfuser_direct+pin_philox"), [program], 1, SEED)).symptoms == []
    (symptom,) = run(Examine(parse("nvfuser_direct+explicit"), [program], 1, SEED)).symptoms
    assert symptom.kind.cause == "unknown"

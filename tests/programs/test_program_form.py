import inspect
import pickle
import subprocess
import sys
import traceback

import cloudpickle
import pytest
import torch

from rngparity.errors import UsageError
from rngparity.programs import Program, Step

PROGRAM = Program(
    ((8, 16), (16,)),
    (
        Step("neg", (0,)),  # 2: gives only its shape to a draw
        Step("uniform", (2,)),
        Step("normal", (1,)),  # 4: unused
        Step("mul", (1, 3)),
        Step("dropout", (5,), 0.5),
        Step("boundary", (6,)),
        Step("inner_sum_keepdim", (7,)),
    ),
    (8, 6),
)
SOURCE = """\
import torch


def program(x0, x1):
    # x0: (8, 16), x1: (16,)
    v2 = -x0
    v3 = torch.rand_like(v2)
    v4 = torch.randn_like(x1)
    v5 = x1 * v3
    v6 = torch.nn.functional.dropout(v5, 0.5)
    v7 = v6.clone()  # segment boundary
    v8 = v7.sum(1, keepdim=True)
    return v8, v6
"""


def seeded(fn, args):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return fn(*args)


def test_source_and_function():
    assert PROGRAM.source() == SOURCE
    assert PROGRAM.fn is PROGRAM.fn and PROGRAM.fn.program is PROGRAM
    assert SOURCE.endswith(inspect.getsource(PROGRAM.fn))
    assert [output.shape for output in seeded(PROGRAM.fn, PROGRAM.args)] == [(8, 1), (8, 16)]
    assert [output.device.type for output in PROGRAM.fn(*(a.to("meta") for a in PROGRAM.args))] == [
        "meta"
    ] * 2


def test_structure():
    assert (PROGRAM.draws, PROGRAM.live_draws, PROGRAM.intermediates) == ((3, 4, 6), (3, 6), (5, 7))
    assert [PROGRAM.operands(value) for value in (0, 3, 5, 6)] == [(), (), (1, 3), (5,)]


def test_returning_keeps_the_steps():
    variant = PROGRAM.returning([4])
    assert (variant.draws, variant.live_draws, variant.intermediates) == ((3, 4, 6), (4,), ())
    assert isinstance(seeded(variant.fn, variant.args), tuple)
    assert {variant.returning([8, 6]), PROGRAM} == {PROGRAM}


def test_each_source_has_its_own_file_name():
    reshaped = Program(((4, 16), (16,)), PROGRAM.steps, PROGRAM.outputs)
    assert len({p.fn.__code__.co_filename for p in (PROGRAM, reshaped, PROGRAM.returning([6, 8]))}) == 3


def test_tracebacks_show_the_line():
    with pytest.raises(RuntimeError) as raised:
        seeded(PROGRAM.fn, (torch.ones(8, 16), torch.ones(3)))
    assert traceback.extract_tb(raised.tb)[-1].line == "v5 = x1 * v3"


def test_args_are_fresh_fixed_and_leave_the_generator_alone():
    state, twins = torch.get_rng_state(), Program(((8, 16), (8, 16)), (), (0,))
    first = twins.args
    assert not torch.equal(*first)
    assert 0.5 <= first[0].abs().min() <= first[0].abs().max() <= 1.5
    first[0].zero_()
    assert twins.args[0].all() and torch.equal(twins.args[1], first[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_repr_and_pickle_rebuild_it():
    assert PROGRAM.fn  # the cached function must not get in pickle's way
    assert pickle.loads(pickle.dumps(PROGRAM)) == PROGRAM == eval(repr(PROGRAM))


def test_the_function_reaches_another_process_with_its_lines():
    code = """
import inspect, pickle, sys, torch
fn = pickle.load(sys.stdin.buffer)
torch.manual_seed(0)
pickle.dump((inspect.getsource(fn), fn.program, fn(*fn.program.args)), sys.stdout.buffer)
"""
    run = subprocess.run(
        [sys.executable, "-c", code], input=cloudpickle.dumps(PROGRAM.fn), stdout=subprocess.PIPE, check=True
    )
    source, program, outputs = pickle.loads(run.stdout)
    assert SOURCE.endswith(source) and program == PROGRAM
    torch.testing.assert_close(outputs, seeded(PROGRAM.fn, PROGRAM.args), rtol=0, atol=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_dynamo_captures_it_whole(wrapped):
    fn = cloudpickle.loads(cloudpickle.dumps(PROGRAM.fn))
    compiled = torch.compile((lambda *args: fn(*args)) if wrapped else fn, backend="eager", fullgraph=True)
    torch.testing.assert_close(seeded(compiled, PROGRAM.args), seeded(fn, PROGRAM.args), rtol=0, atol=0)


def test_thunder_compiles_it():
    thunder = pytest.importorskip("thunder")
    program = PROGRAM.returning([5, 4])
    compiled = thunder.jit(program.fn, executors=[])
    torch.testing.assert_close(seeded(compiled, program.args), seeded(program.fn, program.args))


@pytest.mark.parametrize(
    ("step", "outputs", "complaint"),
    [
        (Step("cos", (0,)), (2,), "unknown op 'cos'"),
        (Step("neg", (2,)), (2,), "needs 1 of the earlier values"),
        (Step("add", (0,)), (2,), "needs 2 of the earlier values"),
        (Step("add", (0, 1)), (2,), r"does not apply to the shapes \[\(8, 16\), \(8,\)\]"),
        (Step("outer_sum", (1,)), (2,), "does not apply"),
        (Step("dropout", (0,)), (2,), "needs a parameter"),
        (Step("neg", (0,), 2.0), (2,), "takes no parameter"),
        (Step("neg", (0,)), (), "one or more distinct values from 0 to 2"),
        (Step("neg", (0,)), (2, 2), "distinct"),
        (Step("neg", (0,)), (-1,), "from 0 to 2"),
    ],
)
def test_an_invalid_program_is_refused(step, outputs, complaint):
    with pytest.raises(UsageError, match=complaint):
        Program(((8, 16), (8,)), (step,), outputs)


def test_an_unknown_value_is_refused():
    with pytest.raises(UsageError, match="no value 9"):
        PROGRAM.operands(9)

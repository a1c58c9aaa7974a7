import inspect
import pickle
import subprocess
import sys
import traceback

import cloudpickle
import pytest
import torch

from rngparity.core.errors import UsageError
from rngparity.programs import Input, Program, Step
from rngparity.programs.inputs import EXAMPLE_SOURCE, example_sources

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
    v8 = v7.sum(-1, keepdim=True)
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
        (Step("add", (0, 1)), (2,), r"does not apply to float32 \(8, 16\) and float32 \(8,\)"),
        (Step("outer_sum", (1,)), (2,), "does not apply"),
        (Step("dropout", (0,)), (2,), "needs a parameter"),
        (Step("neg", (0,), 2.0), (2,), "takes no parameter"),
        (Step("cast", (0,), "float32; x"), (2,), "needs a parameter like 'float32'"),
        (Step("cast", (0,), "float32"), (2,), "does not apply"),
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


# As in lightning-thunder#652.
ALIASING = Program(
    ((2, 2), (2, 2)),
    (
        Step("exp", (0,)),
        Step("tanh", (1,)),
        Step("view", (2,)),
        Step("flatten", (3,)),
        Step("add_", (4, 5)),
        Step("div_", (3, 0)),
        Step("scale", (4,), 0.5),
    ),
    (2, 3, 8),
)
CHECKPOINTED = Program(
    (Input((8, 16), "float64", "transposed", requires_grad=True),),
    (
        Step("uniform", (0,)),
        Step("mul", (0, 1), checkpointed=True),
        Step("dropout", (2,), 0.5, checkpointed=True),
        Step("tanh", (3,), checkpointed=True),
        Step("add", (4, 2), after_break=True),
    ),
    (5,),
)


def test_a_write_shows_through_every_alias():
    a, b = ALIASING.args
    c = a.exp() + b.tanh()
    torch.testing.assert_close(ALIASING.fn(a, b), (c, b.tanh() / a, c.view(-1) / 2))
    assert ALIASING.operands(8) == (4, 6)
    assert ALIASING.returning([2]).live == {0, 1, 2, 3, 4, 5, 6}


def test_grad_is_refused_where_a_write_spoils_backward():
    a, b = (arg.requires_grad_() for arg in ALIASING.args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ALIASING.fn(a, b)[0].sum().backward()
    with pytest.raises(UsageError, match="a value that backward needs"):
        ALIASING.requiring_grad([0])


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([Step("add_", (0, 1))], "to an input or a draw"),
        ([Step("uniform", (0,)), Step("add_", (2, 0))], "to an input or a draw"),
        ([Step("add_", (1, 0), checkpointed=True)], "inside a checkpoint"),
        ([Step("transpose", (1,)), Step("add_", (1, 2))], "read the memory that it writes to"),
        ([Step("transpose", (1,)), Step("flatten", (2,)), Step("add_", (1, 0))], "either a view or a copy"),
    ],
)
def test_a_write_with_no_one_meaning_is_refused(steps, complaint):
    with pytest.raises(UsageError, match=complaint):
        Program([(8, 8)], [Step("neg", (0,)), *steps], [1])


def test_checkpoints_and_graph_breaks_are_real():
    assert "v2, v4 = checkpoint(program_block2, x0, v1, use_reentrant=False)" in CHECKPOINTED.source()
    plain = Program(
        CHECKPOINTED.inputs, [Step(s.op, s.arguments, s.parameter) for s in CHECKPOINTED.steps], [5]
    )
    gradients = []
    for fn in cloudpickle.loads(cloudpickle.dumps(CHECKPOINTED.fn)), plain.fn:
        (x,) = plain.args
        gradients.append(torch.autograd.grad(seeded(fn, [x])[0].sum(), x))
    torch.testing.assert_close(*gradients)
    graphs = []
    torch.compile(CHECKPOINTED.fn, backend=lambda graph, _: graphs.append(graph) or graph)(*plain.args)
    assert len(graphs) == 2
    assert eval(repr(CHECKPOINTED.cut_after([2]))) == CHECKPOINTED.cut_after([2])


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("transposed", (1, 8, 2, 24)), ("sliced", (120, 40, 10, 2)), ("channels_last", (60, 1, 15, 3))],
)
def test_a_layout_moves_the_numbers_and_its_source_does_the_same(layout, strides):
    inputs = [Input((2, 3, 4, 5), "float16", layout, requires_grad=True)]
    (tensor,), (plain,) = Program(inputs, (), [0]).args, Program([(2, 3, 4, 5)], (), [0]).args
    scope = {"torch": torch}
    exec(EXAMPLE_SOURCE, scope)
    for each in tensor, eval(example_sources(inputs, "cpu")[0], scope):
        assert each.stride() == strides and each.is_leaf and each.requires_grad
        assert torch.equal(each, plain.half())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([()], "positive sizes"),
        ([(8,), "int8"], "unknown dtype"),
        ([(8, 8), "float32", "channels_last"], "layouts of"),
    ],
)
def test_an_invalid_input_is_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        Input(*arguments)

"""Tests that need nvFuser and a CUDA device. `test_programs_on_device.py` runs them on the simulated one.

On a GPU: pytest tests/programs/checks_on_device.py
"""

import itertools
import sys
from pathlib import Path

import pytest
import torch

if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))

sys.path.insert(0, str(Path(__file__).parent))
from given_streams import is_given_by

from rngparity.backends.nvfuser_segments import SegmentsUnreadable, read_segments, recording_segments
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Segment
from rngparity.programs import Input, Program, Step
from rngparity.programs.fusion import lower
from rngparity.programs.inputs import example_inputs
from rngparity.programs.ops import OPS
from rngparity.simulator.philox import nvfuser_uniform

SEED = 20
SHAPE = (8, 16)

BASIC_OPS = Program(
    ((9, 13), (9, 1), (13,)),
    (
        Step("uniform", (0,)),  # 3, unused
        Step("normal", (2,)),
        Step("dropout", (0,), 0.25),
        Step("mul", (5, 4)),
        Step("tanh", (6,)),
        Step("inner_sum_keepdim", (7,)),  # 8
        Step("uniform", (1,)),
        Step("sub", (8, 9)),
        Step("boundary", (10,)),
        Step("neg", (11,)),
        Step("add", (12, 4)),  # 13
        Step("scale", (13,), 0.75),
        Step("sigmoid", (14,)),
        Step("outer_sum", (15,)),  # 16
        Step("inner_sum", (5,)),
    ),
    (16, 10, 17),
)
OTHER_DRAWS = Program(
    (Input((4, 3, 2, 8), "bfloat16", "channels_last"), Input((4, 3, 2, 8), "float64", "sliced")),
    (
        Step("bernoulli", (0,), 0.25),
        Step("rand", (1,)),
        Step("randn", (0,)),
        Step("cast", (4,), "float16"),  # 5
        Step("exp", (0,)),
        Step("mul", (2, 6)),
        Step("div", (3, 1)),
    ),
    (5, 7, 8),
)
RESHAPING = Program(
    (Input((9, 13), layout="transposed"),),
    (
        Step("dropout", (0,), 0.5),
        Step("layer_norm", (1,)),
        Step("pad", (2,)),
        Step("reshape", (3,), 4),
        Step("log_softmax", (4,), -1),  # 5
        Step("cat", (0, 1), 0),
        Step("matmul", (6, 0)),
        Step("softmax", (7,), 0),
    ),
    (5, 8),
)
WRITING = Program(
    (SHAPE, (14, 6)),
    (
        Step("uniform", (0,)),
        Step("neg", (0,)),
        Step("view", (3,)),  # 4: must show all three writes
        Step("flatten", (2,)),
        Step("add_", (4, 5)),
        Step("outer_slice", (3,)),
        Step("inner_slice", (7,)),
        Step("transpose", (8,)),
        Step("mul_", (9, 1)),  # 10
        Step("scale", (3,), 2.0),  # must show two
        Step("div_", (3, 0)),
    ),
    (4, 11, 10),
)
TWO_PRODUCTS = Program(
    (SHAPE,), (Step("uniform", (0,)), Step("uniform", (0,)), Step("mul", (0, 1)), Step("add", (0, 2))), (3, 4)
)
TWO_REDUCTIONS = Program(
    (SHAPE,), (*TWO_PRODUCTS.steps, Step("inner_sum", (3,)), Step("outer_sum", (4,))), (5, 6)
)
INNER, OUTER = (Segment("reduction", 1, reductions=(kind,)) for kind in ("inner", "outer"))


def uniform(seed, offset, shape):
    return torch.from_numpy(nvfuser_uniform(seed, offset, shape[0] * shape[1])).view(shape)


def run_fusion(lowered, seed):
    """Its outputs on the CPU, and its segments."""
    torch.cuda.manual_seed(seed)
    with recording_segments() as recorded:
        outputs = lowered(*example_inputs(lowered.program.inputs, "cuda"))
    (segments,) = recorded
    return tuple(output.cpu() for output in outputs), segments


def implicit_offsets(program, outputs):
    """The one assignment of offsets to live draws that gives these outputs."""
    matching = []
    for order in itertools.permutations(range(len(program.live_draws))):
        offsets = dict(zip(program.live_draws, order, strict=True))
        if is_given_by(program, SEED, [offsets.get(draw, 99) for draw in program.draws], outputs):
            matching.append(offsets)
    (offsets,) = matching
    return offsets


EVERY_OP = [BASIC_OPS, OTHER_DRAWS, RESHAPING, WRITING]


def test_these_programs_hold_every_op():
    assert {step.op for program in EVERY_OP for step in program.steps} == set(OPS)


@pytest.mark.parametrize("program", EVERY_OP)
def test_explicit_lowering_equals_the_function(program):
    outputs, _ = run_fusion(lower(program, offsets="explicit"), SEED)
    assert [output.dtype for output in outputs] == [output.dtype for output in program.fn(*program.args)]
    offsets = list(range(len(program.draws)))
    assert is_given_by(program, SEED, offsets, outputs)
    for rank in map(program.draws.index, program.live_draws):
        assert not is_given_by(program, SEED, [*offsets[:rank], 9, *offsets[rank + 1 :]], outputs)


def test_an_input_in_another_layout_is_rearranged():
    lowered = lower(RESHAPING.returning([1]), offsets="explicit")
    (output,) = lowered.with_key([RESHAPING.args[0].contiguous().cuda()], SEED)
    assert is_given_by(lowered.program, SEED, [0], [output.cpu()])


def test_implicit_lowering_equals_the_function():
    outputs, segments = run_fusion(lower(BASIC_OPS, offsets="implicit"), SEED)
    assert sorted(implicit_offsets(BASIC_OPS, outputs).values()) == [0, 1, 2]
    assert sum(segment.draws for segment in segments) == 3


def test_explicit_streams_survive_every_output_set_and_implicit_ones_do_not():
    seen = {"implicit": set(), "explicit": set()}
    for offsets, outputs in itertools.product(seen, [(1, 2), (2, 1), (2,)]):
        got, _ = run_fusion(lower(TWO_PRODUCTS.returning(outputs), offsets=offsets), SEED)
        second_draw = got[outputs.index(2)]
        (offset,) = [offset for offset in range(4) if torch.equal(second_draw, uniform(SEED, offset, SHAPE))]
        seen[offsets].add(offset)
    assert seen == {"implicit": {0, 1}, "explicit": {1}}


def test_segments_are_recorded_in_launch_order_which_moves_only_implicit_streams():
    orders = set()
    for program in TWO_REDUCTIONS, TWO_REDUCTIONS.returning((6, 5)):
        outputs, segments = run_fusion(lower(program, offsets="implicit"), SEED)
        kernels = tuple(segment for segment in segments if segment.scheduler != "expr_eval")
        orders.add(kernels)
        # The kernel that is launched first takes offset 0.
        assert implicit_offsets(program, outputs) == {1: kernels.index(INNER), 2: kernels.index(OUTER)}
        outputs, _ = run_fusion(lower(program, offsets="explicit"), SEED)
        assert is_given_by(program, SEED, [0, 1], outputs)
    assert orders == {(INNER, OUTER), (OUTER, INNER)}


def test_a_boundary_cuts_and_nothing_else_does():
    def segments_with(op, cuts=()):
        steps = (Step("dropout", (0,), 0.5), Step(op, (1,)), Step("normal", (0,)), Step("uniform", (0,)))
        program = Program((SHAPE,), (*steps, Step("mul", (2, 3)), Step("sub", (5, 4))), (6,), cuts)
        return run_fusion(lower(program, offsets="implicit"), SEED)[1]

    (whole,) = segments_with("neg")
    assert whole == Segment("pointwise", 3)
    assert {"neg", "lt", "mul", "sub", "rng_uniform", "rng_normal_standard"} <= set(whole.ops)
    first, second = segments_with("boundary")
    assert (str(first), str(second)) == ("pointwise(1 draw)", "pointwise(2 draws)")
    assert "SegmenterSet" in first.ops and "sub" in second.ops
    assert segments_with("neg", cuts=[2]) == (first, second)


def test_explicit_streams_follow_the_generator_with_one_kernel():
    program = TWO_PRODUCTS.returning((2,))
    lowered, args = lower(program, offsets="explicit"), [arg.cuda() for arg in program.args]
    generator = torch.cuda.default_generators[0]
    for seed, base in (SEED, 0), (2**64 - 5, 7), (2**40, 2**31 - 2):
        generator.manual_seed(seed)
        generator.set_offset(4 * base)
        assert torch.equal(lowered(*args)[0].cpu(), uniform(seed, base + 1, SHAPE))
        assert generator.get_offset() == 4 * (base + 2)  # the unused draw counts
        assert lowered.definition.fec.is_compiled([*args, 123, 456])
    with pytest.raises(UsageError, match="truncate"):
        lowered(*args)


def test_lowering_refuses_misuse():
    with pytest.raises(UsageError, match="'implicit' or 'explicit'"):
        lower(TWO_PRODUCTS, offsets="fixed")
    with pytest.raises(UsageError, match=r"takes the tensors \[\('cuda', 'torch.float32', \(8, 16\)\)\]"):
        lower(TWO_PRODUCTS, offsets="implicit")(*TWO_PRODUCTS.args)


def test_recording_nests_ends_is_silent_and_changes_nothing(capfd):
    lowered, args = lower(TWO_PRODUCTS, offsets="implicit"), [arg.cuda() for arg in TWO_PRODUCTS.args]

    def call():
        torch.cuda.manual_seed(SEED)
        return torch.stack([output.cpu() for output in lowered(*args)])

    with recording_segments() as outer:
        recorded = call()
        with pytest.raises(KeyError), recording_segments() as inner:
            call()
            raise KeyError
        call()
    assert torch.equal(call(), recorded)
    assert outer == [(Segment("pointwise", 2),)] * 3
    assert inner == outer[:1]
    assert capfd.readouterr() == ("", "")


def test_a_fusion_with_no_kernel_is_one_segment():
    _, segments = run_fusion(lower(TWO_PRODUCTS.returning((0,)), offsets="implicit"), SEED)
    assert segments == (Segment("expr_eval", 0),)


def test_thunder_fusions_are_recorded_on_cached_calls_and_in_backward():
    thunder = pytest.importorskip("thunder")
    compiled = thunder.jit(TWO_PRODUCTS.returning((3,)).fn, executors=[thunder.nvfuser_executor])
    x = TWO_PRODUCTS.args[0].cuda().requires_grad_()
    compiled(x)
    with recording_segments() as recorded:
        (output,) = compiled(x)
        assert recorded == [(Segment("pointwise", 1),)]
        output.backward(torch.ones(SHAPE).cuda())
    assert len(recorded) == 2


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("nvfuser_", "kernel_", "name does not give its scheduler"),
        ("Segmented_Fusion{", "Parts{", "several kernels and no list"),
        ("group id", "id", "does not match their details"),
        ("g{(pointwise)", "g{(transpose)", "do not match the kernels"),
        ("} -> ", "} => ", "edge between segments"),
        ("= rng_", "= random_", "whether there is a draw"),
    ],
)
def test_an_unknown_format_is_an_error(dumps, old, new, complaint):
    assert read_segments(*dumps) == (Segment("pointwise", 1), Segment("pointwise", 0))
    with pytest.raises(SegmentsUnreadable, match=complaint):
        read_segments(*(text.replace(old, new) for text in dumps))


@pytest.fixture(scope="module")
def dumps():
    program = Program((SHAPE,), (Step("uniform", (0,)), Step("boundary", (1,)), Step("neg", (2,))), (3,))
    lowered, args = lower(program, offsets="implicit"), [arg.cuda() for arg in program.args]
    lowered(*args)
    cache = lowered.definition.fec
    return cache.get_cuda_kernel(args), cache.get_most_recent_scheduled_ir(), cache.fusion().print_math()

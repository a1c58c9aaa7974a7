"""Tests that need CUDA. test_pinned_on_device.py runs them on the simulated device."""

import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "cases"))

import pytest
import thunder
import torch
from awkward_programs import PROGRAMS
from known_cases import grid
from pinning_tools import assert_alike, outcome, seeded, standard, uniforms

import rngparity
from rngparity import pin
from rngparity.programs import Program, Step

pytestmark = pytest.mark.filterwarnings("ignore")
both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])


def on_device(args):
    return tuple(arg.cuda() for arg in args)


@pytest.mark.parametrize("grad", [False, True])
def test_every_set_of_outputs(grad):
    b, c, d = (uniforms(k, 2, 2) for k in range(3))
    expected = {"b": b, "d": d, "result": d * (b + c)}
    for names in itertools.chain(*(itertools.combinations(expected, size) for size in (1, 2, 3))):

        def fn(a, names=names):
            b, c, d = (rngparity.uniform_like(a) for _ in range(3))
            values = {"b": b, "d": d, "result": d * (a * b + c)}
            return [values[name] for name in names]

        outputs = outcome(pin(fn, "nvfuser", "philox"), (torch.ones(2, 2, device="cuda"),), grad).outputs
        torch.testing.assert_close([output.cpu() for output in outputs], [expected[name] for name in names])


def test_padded_native_draws_keep_their_edges():
    def fn(x):
        return torch.nn.functional.pad(torch.rand_like(x), (1, 2))

    padded = seeded(pin(fn, "nvfuser", "philox"), torch.ones(9, 13, device="cuda"))
    assert padded.cpu().equal(torch.nn.functional.pad(uniforms(0, 9, 13), (1, 2)))


def test_philox_draws_are_native_in_one_fusion_and_equal_the_cpus():
    def fn(x):
        rounded = [torch.empty_like(x).exponential_(), torch.randn_like(x)]
        exact = [
            torch.rand_like(x),
            torch.rand_like(x, dtype=torch.bfloat16),
            torch.rand_like(x, dtype=torch.float64),
        ]
        exact += [rngparity.uniform_like(x, -0.3, 0.8), torch.randint(-5, 1000, x.shape, device=x.device)]
        exact += [torch.nn.functional.dropout(x, 0.1)]
        return exact, rounded

    jitted = thunder.jit(fn, executors=["nvfuser"], transforms=[rngparity.pin_transform("philox")])
    exact, rounded = seeded(jitted, *on_device(grid()))
    expected = seeded(pin(fn, "eager", "philox"), *grid())
    torch.testing.assert_close(exact, expected[0], rtol=0, atol=0, check_device=False)
    torch.testing.assert_close(rounded, expected[1], rtol=1e-5, atol=1e-5, check_device=False)

    symbols = thunder.last_traces(jitted)[-1].bound_symbols
    (fusion,) = [symbol for symbol in symbols if symbol.sym.is_fusion]
    assert str(fusion._call_ctx[fusion.sym.name].last_used).count("rng_offset=") == 8
    jitted(*on_device(grid()))
    assert thunder.cache_misses(jitted) == 1


@both_streams
@pytest.mark.parametrize("name", ["unused_and_reordered", "strided", "checkpoints", "attention", "choices"])
def test_nvfuser(name, streams):
    program = PROGRAMS[name]
    expected = outcome(standard(program.fn, streams), on_device(program.inputs()), grad=True)
    assert_alike(
        outcome(pin(program.fn, "nvfuser", streams), on_device(program.inputs()), grad=True), expected
    )


@both_streams
@pytest.mark.parametrize("executor", ["aot_eager", "thunderfx"])
def test_dynamos_executors(executor, streams):
    fn = PROGRAMS["unused_and_reordered"].fn
    expected = outcome(standard(fn, streams), on_device(grid()), grad=True)
    assert_alike(outcome(pin(fn, executor, streams), on_device(grid()), grad=True), expected)


@both_streams
def test_a_raw_fusion(streams):
    steps = [Step("uniform", (0,)), Step("normal", (0,)), Step("dropout", (2,), 0.25), Step("mul", (3, 0))]
    program = Program([(8, 12)], steps, [4, 2])
    expected = outcome(standard(program.fn, streams), on_device(program.args))
    assert_alike(outcome(pin(program.fn, "nvfuser_direct", streams), on_device(program.args)), expected)


def test_nvfuser_warns_of_cpu_tensors():
    with pytest.warns(UserWarning, match="CUDA tensors only"):
        pin(PROGRAMS["unused_and_reordered"].fn, "nvfuser")(*grid())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))

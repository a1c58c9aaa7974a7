import pytest

HELPERS = """
    import torch

    @torch.compile(backend="aot_eager")
    def decorated(x):
        torch.rand_like(x)
        return x * torch.rand_like(x)
"""

TESTS = """
    import copy, gc, inspect, pickle, threading, weakref
    import pytest, torch
    from torch._dynamo.testing import CompileCounter
    from helpers import decorated

    def noisy(x, *, scale=1.0):
        return x * torch.rand_like(x) * scale

    def plain(x):
        return x + 1

    def test_decorated():
        decorated(torch.ones(8, 12))

    @pytest.mark.parametrize("size", [12, 16])
    def test_arguments_are_copied_before_they_change(size):
        x = torch.ones(8, size)
        torch.manual_seed(0)
        result = torch.compile(noisy, backend="eager")(x, scale=2.0)
        torch.manual_seed(0)
        assert torch.equal(result, noisy(x, scale=2.0))
        x.zero_()  # which would hide every draw
        gone = weakref.ref(x)
        del x
        torch._dynamo.reset()
        gc.collect()
        assert gone() is None

    def test_module_in_both_modes():
        model = torch.nn.Sequential(torch.nn.Linear(12, 12), torch.nn.Dropout(0.5)).eval()
        compiled = torch.compile(model, backend="eager")
        assert type(compiled) is torch._dynamo.OptimizedModule
        compiled(torch.ones(8, 12))
        compiled.train()(torch.ones(8, 12))
        compiled.eval()
        assert list(copy.deepcopy(compiled).state_dict()) == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
        pickle.dumps(compiled)

    def test_dynamo_sees_no_difference():
        inner, counter = torch.compile(plain, backend="eager"), CompileCounter()
        assert inner.__name__ == "plain" and list(inspect.signature(inner).parameters) == ["x"]
        torch.compile(lambda x: inner(x) * 2, backend=counter, fullgraph=True)(torch.ones(3))
        assert (counter.frame_count, counter.op_count) == (1, 2)
        torch.compile(inner, backend=counter, fullgraph=True)(torch.ones(3))
        assert (counter.frame_count, counter.op_count) == (2, 3)

    def test_uncopyable():
        def locked(x, lock):
            return x + 1
        torch.compile(locked, backend="eager")(torch.ones(3), threading.Lock())

    def test_expected_error():
        def mismatched(x):
            return x @ x
        with pytest.raises(Exception):
            torch.compile(mismatched, backend="eager")(torch.ones(2, 3))

    def test_compiler_that_dies_later():
        import os
        here = os.getpid()
        def fragile(graph, inputs):
            return graph if os.getpid() == here else os._exit(9)
        torch.compile(noisy, backend=fragile)(torch.ones(5))

    def test_fails():
        assert False
"""


def test_findings_are_listed_and_no_outcome_changes(project):
    project.write("helpers.py", HELPERS)
    project.write("conftest.py", "import helpers")
    project.write("test_user.py", TESTS)
    run = project.run("pytest --rngparity-watch").expect(
        1,
        "1 failed, 8 passed",
        "decorated under aot_eager, from test_user.py::test_decorated: with findings",
        "helpers.py:6",
        "cause: dropped",
        "noisy under dynamo, from test_user.py::test_arguments_are_copied_before_they_change[12]: ok",
        "Sequential under dynamo, from test_user.py::test_module_in_both_modes: ok",
        "it could not be copied: TypeError: cannot pickle '_thread.lock' object",
        "the function fails in eager PyTorch",
        "the worker process crashed: it died with exit code 9",
    )
    assert run.line("10 compiled functions").endswith(
        "1 with findings, 2 ok, 2 without draws, 1 like an earlier one, 4 not checked"
    )


@pytest.mark.needs("thunder")
@pytest.mark.rest
def test_thunder_under_xdist_and_a_green_run_stays_green(project):
    project.write(
        "test_user.py",
        """
        def test_function():
            import random, thunder, torch

            def scaled(x):
                return x * random.random()

            jitted = thunder.jit(scaled)
            jitted(torch.ones(8))
            assert thunder.last_traces(jitted)

        def test_module():
            import thunder, torch

            jitted = thunder.jit(torch.nn.Linear(3, 3))
            assert type(jitted) is thunder.ThunderModule
            jitted(torch.ones(3))
        """,
    )
    project.run("pytest --rngparity-watch --rngparity-guard -n 1").expect(
        0,
        "2 passed",
        "scaled under thunder, from test_user.py::test_function: with findings",
        "cause: frozen",
        "2 compiled functions: 1 with findings, 1 without draws",
    )


def test_watching_does_not_import_torch_before_the_tests_do(project):
    project.write("test_user.py", "import sys\ndef test_it(): assert 'torch' not in sys.modules")
    project.run("pytest --rngparity-watch").expect(0, "1 passed", "0 compiled functions")

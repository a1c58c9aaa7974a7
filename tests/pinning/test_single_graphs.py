"""A call that is one graph takes a short way, and gets the numbers of the long one."""

import threading
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import seeded
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rngparity import Executor, PinError, keyed, pin
from rngparity.pinning.dynamo.single_graphs import SingleGraph
from rngparity.pinning.functions import PinnedFunction

STREAMS = pytest.mark.parametrize("streams", ["eager", "philox"])
X = torch.ones(4, 8)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@contextmanager
def long_calls():
    with patch.object(
        PinnedFunction, "_run_watched", autospec=True, side_effect=PinnedFunction._run_watched
    ) as spy:
        yield spy


def results_and_state(fn, *inputs):
    return seeded(lambda: ([fn(x) for x in inputs], torch.get_rng_state()))


def assert_as_in_eager(pinned, fn, streams, *inputs):
    expected = results_and_state(pin(fn, "eager", streams), *inputs)
    torch.testing.assert_close(results_and_state(pinned, *inputs), expected, rtol=0, atol=0)


@STREAMS
@pytest.mark.parametrize("kind", ["function", "module", "no draws"])
def test_later_calls_go_the_short_way_to_the_same_numbers(streams, kind):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5) + torch.rand_like(x)

    fn = {"function": lambda x: F.dropout(x, 0.5), "module": Noisy(), "no draws": lambda x: x + 1}[kind]
    pinned = pin(fn, "aot_eager", streams)
    with long_calls() as spy:
        results_and_state(pinned, X, X, X)
    assert spy.call_count == 1
    assert_as_in_eager(pinned, fn, streams, X, X, torch.ones(3, 5), X, torch.ones(2, 7))


@STREAMS
def test_a_graph_break_on_a_later_path_is_pinned_and_runs_once(streams):
    visits = []

    @torch.compiler.disable
    def loose(x):
        visits.append(1)
        return x + torch.rand_like(x)

    def fn(x):
        y = F.dropout(x, 0.5)
        return F.dropout(loose(y), 0.5) if x.dim() == 1 else y

    assert_as_in_eager(pin(fn, "aot_eager", streams), fn, streams, X, X, X[0], X, X[0])
    assert len(visits) == 4


def test_pins_that_share_their_graphs_share_their_history():
    def fn(x):
        y = F.dropout(x, 0.5)
        return torch.compiler.disable(torch.rand_like)(y) + y if x.dim() == 1 else y

    first, second = (pin(fn, "aot_eager", "philox") for _ in range(2))
    first(X), second(X[0])
    assert_as_in_eager(first, fn, "philox", X[0], X)


@pytest.mark.parametrize(
    "block",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: FlopCounterMode(display=False),
        lambda: torch._dynamo.config.patch(recompile_limit=0),
        lambda: nullcontext(torch._dynamo.reset()),
    ],
    ids=["force_eager", "eager_on_recompile", "dispatch mode", "recompile limit", "reset"],
)
def test_a_call_that_dynamo_leaves_uncompiled_is_still_pinned(block):
    def fn(x):
        return F.dropout(x, 0.5)

    pinned = pin(fn, Executor("own", lambda fn: torch.compile(fn, backend="aot_eager")), "philox")
    pinned(X), pinned(X)
    with block():
        assert_as_in_eager(pinned, fn, "philox", X, X[0].double())
    assert_as_in_eager(pinned, fn, "philox", X, X[0].double())


def test_what_an_executor_does_around_its_compile_is_done_in_every_call():
    def compile_and_add_one(fn):
        compiled = torch.compile(fn, backend="aot_eager")
        return lambda x: compiled(x) + 1

    pinned = pin(lambda x: F.dropout(x, 0.5), Executor("plus one", compile_and_add_one), "philox")
    assert [pinned(X).min().item() >= 1 for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("how", ["wraps forward", "hooks what it is given"])
def test_what_an_executor_does_to_a_module_is_done_in_every_call(how):
    def compile_times_ten(module):
        compiled = torch.compile(module, backend="aot_eager")
        if how == "wraps forward":
            forward = compiled.forward
            compiled.forward = lambda x: 10 * forward(x)
        else:
            module.register_forward_pre_hook(lambda _, args: 10 * args[0])
        return compiled

    pinned = pin(torch.nn.Dropout(0.5), Executor("times ten", compile_times_ten), "philox")
    assert [pinned(X).max().item() for _ in range(3)] == [20] * 3


def test_a_logger_that_dynamo_calls_after_the_graph_is_pinned():
    @torch.compiler.disable
    def log(x):
        logged.append(torch.rand(2))

    def fn(x):
        log(x)
        return x + 1

    def logs(executor):
        pinned = pin(fn, executor, "philox")
        logged.clear()
        return results_and_state(pinned, X, X, X), list(logged)

    logged = []
    with torch._dynamo.config.patch(reorderable_logging_functions={log}):
        torch.testing.assert_close(logs("aot_eager"), logs("eager"), rtol=0, atol=0)


def test_a_step_that_is_forward_under_another_name():
    class Net(torch.nn.Module):
        def forward(self, x, breaks=False):
            y = F.dropout(x, 0.5)
            if breaks:
                torch._dynamo.graph_break()
            return y + torch.rand(8)

        predict_step = forward

    pinned = pin(Net(), "aot_eager")
    pinned.forward(X), pinned.forward(X), pinned.predict_step(X, True)
    assert seeded(pinned.forward, X, True).equal(seeded(Net(), X, True))


def test_errors_leave_what_the_long_way_leaves():
    def fn(x, at):
        with torch.autocast("cpu"):
            return F.dropout(x, 0.5)[at]

    def after(pinned, *arguments):
        with pytest.raises((TypeError, IndexError)):
            pinned(*arguments)
        left = torch.get_rng_state().tolist(), torch.is_autocast_enabled("cpu")
        for _ in range(torch.autocast_increment_nesting()):
            torch.autocast_decrement_nesting()
        torch.set_autocast_enabled("cpu", False)
        return left

    pinned = pin(fn, "dynamo", "philox")
    pinned(X, torch.tensor([0]))
    errors = (X, torch.tensor([9])), (X,)
    short = [seeded(after, pinned, *arguments) for arguments in errors]
    with patch.object(SingleGraph, "is_ready", lambda _: False):
        assert short == [seeded(after, pinned, *arguments) for arguments in errors]


def test_a_hook_that_draws_as_tensors_are_saved_changes_no_later_call():
    pinned, x = pin(lambda x: F.dropout(x, 0.5) * x, "aot_eager", "philox"), X.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() + 0 * torch.rand(()), lambda t: t):
        first, again = (results_and_state(pinned, x, x) for _ in range(2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)


def test_a_custom_op_that_looks_at_the_generator_sees_the_same_in_every_call():
    @torch.library.custom_op("single_graphs::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        with torch.random.fork_rng(devices=[]):
            return torch.rand_like(x)

    peek.register_fake(torch.empty_like)
    pinned = pin(lambda x: peek(x) + F.dropout(x, 0.5), "aot_eager", "philox")
    assert seeded(pinned, X).equal(seeded(pinned, X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_keyed_blocks_and_recomputation(reentrant):
    def gradients(executor):
        pinned, x = pin(lambda x: F.dropout(x, 0.5) * x, executor, "philox"), X.clone().requires_grad_()
        for step in range(3):
            with keyed(7, step):
                y = pinned(x) + checkpoint(pinned, x, use_reentrant=reentrant)
            y.sum().backward()
        return x.grad

    assert gradients("aot_eager").equal(gradients("eager"))


def test_eagers_streams_are_still_refused_in_a_keyed_block():
    pinned = pin(lambda x: F.dropout(x, 0.5), "aot_eager", "eager")
    pinned(X), pinned(X)
    with keyed(1), pytest.raises(PinError, match="no key to choose"):
        pinned(X)


def test_another_thread_that_stops_the_compiling_cannot_unpin_a_call_silently():
    def fn(x):
        return F.dropout(x, 0.5)

    pinned, run = pin(fn, "aot_eager", "philox"), SingleGraph.run
    pinned(X)

    def interrupted(single_graph, args, kwargs):
        thread = threading.Thread(target=torch._dynamo.eval_frame.skip_code, args=[single_graph._code])
        thread.start(), thread.join()
        return run(single_graph, args, kwargs)

    with patch.object(SingleGraph, "run", interrupted), pytest.raises(PinError, match="was not pinned"):
        pinned(X)
    assert_as_in_eager(pinned, fn, "philox", X)

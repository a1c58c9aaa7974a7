"""A patch ends with its last block, whatever the order of leaving, and leaves other threads alone."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.output_graph import OutputGraph
from torch.utils import checkpoint

import rngparity
from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.compat.dynamo import stance
from rngparity.compat.patches import patch_for_good, patched
from rngparity.compat.thunder_patches import stalls_refused, thunder_symbol_made_portable
from rngparity.pinning.common.philox_calls import philox_call
from rngparity.pinning.common.sites import unfused_attention
from rngparity.pinning.dynamo.backend import pinning_compiles
from rngparity.running.isolation import Isolation
from rngparity.tracing.calls import Listener, listening
from rngparity.tracing.dynamo import observing

X = torch.ones(4)


@pytest.fixture(scope="module", autouse=True)
def first_compile():
    """With no GPU, torch 2.10 crashes if the thread that first made fake tensors has ended."""
    torch.compile(lambda x: x + 1, backend="aot_eager")(X)


class Block:
    """A `with` block in a thread of its own, which the test enters and leaves."""

    def __init__(self, make):
        self._thread, self._stack = ThreadPoolExecutor(1), ExitStack()
        self.value = self.run(lambda: self._stack.enter_context(make()))

    def run(self, function):
        return self._thread.submit(function).result(120)

    def leave(self):
        self.run(self._stack.close)
        self._thread.shutdown()


@contextmanager
def in_another_thread(make):
    block = Block(make)
    try:
        yield block
    finally:
        block.leave()


def tagging(tag):
    return lambda original, *args: f"{tag}({original(*args)})"


def noise(x):
    return x * torch.rand_like(x)


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_each_thread_has_its_own_hook_until_it_leaves(order):
    owner = SimpleNamespace(f=str)
    blocks = {tag: Block(lambda tag=tag: patched(owner, "f", tagging(tag))) for tag in "abc"}
    for leaving in order:
        assert owner.f(1) == "1"
        assert all(block.run(lambda: owner.f(1)) == f"{tag}(1)" for tag, block in blocks.items())
        blocks.pop(leaving).leave()
    assert owner.f is str


def test_hooks_nest_and_an_exception_ends_them():
    owner = SimpleNamespace(f=str)
    with (
        pytest.raises(KeyError),
        in_another_thread(lambda: patched(owner, "f", tagging("all"), all_threads=True)),
        patched(owner, "f", tagging("inner")),
    ):
        assert owner.f(1) == "inner(all(1))"
        raise KeyError
    assert owner.f is str


def test_an_inherited_classmethod_still_gets_its_class_and_is_inherited_again():
    class Base:
        @classmethod
        def name(cls):
            return cls.__name__

    class Owner(Base): ...

    class Derived(Owner): ...

    with patched(Owner, "name", tagging("hook")):
        assert (Base.name(), Owner.name(), Derived.name()) == ("Base", "hook(Owner)", "hook(Derived)")
    assert "name" not in vars(Owner)


def test_many_threads_at_once():
    owner = SimpleNamespace(f=str)

    def work(tag):
        with patched(owner, "f", tagging(tag)):
            return owner.f(1) == f"{tag}(1)"

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4000)))
    finally:
        sys.setswitchinterval(interval)
    assert owner.f is str


def test_a_patch_for_good_needs_a_reason():
    with pytest.raises(AssertionError, match="say in PERMANENT why"):
        patch_for_good(SimpleNamespace(f=str), "f", tagging("hook"))


def upstream():
    """All that our blocks change."""
    state = [
        OutputGraph.call_user_compiler,
        convert_frame._compile,
        torch._dynamo.optimize,
        torch._dynamo.config.recompile_limit,
        torch._dynamo.config.use_numpy_random_stream,
        eval_frame._stance.stance,
        id(pgo._CODE_STATE),
        id(noise.__code__),
        np.random.rand,
        dict(vars(checkpoint)),
        dict(vars(checkpoint.CheckpointFunction)),
        torch.backends.cuda.flash_sdp_enabled(),
        sys.getrecursionlimit(),
    ]
    if thunder := sys.modules.get("thunder"):
        state += [
            thunder.core.interpreter._setup_frame_and_run_python_function,
            type(thunder.torch.uniform_like),
        ]
    return state


def listener(drew=lambda *_: None):
    return Listener(id, id, id, drew)


BLOCKS = {
    "observing": lambda: observing(None),
    "pinning_compiles": lambda: pinning_compiles("eager"),
    "listening": lambda: listening(listener()),
    "isolation": lambda: Isolation([noise]).active(),
    "philox_call": lambda: philox_call(eager=True),
    "stance": lambda: stance(eager=True),
    "unfused_attention": lambda: unfused_attention("scaled_dot_product_attention"),
}
WITH_THUNDER = [stalls_refused, thunder_symbol_made_portable]


def assert_restored_when_the_first_leaves_first(make, state):
    before = state()
    first, second = Block(make), Block(make)
    first.leave()
    still_patched = state() != before
    second.leave()
    assert state() == before
    assert still_patched


@pytest.mark.parametrize("name", BLOCKS)
def test_overlapping_blocks_restore_torch(name):
    assert_restored_when_the_first_leaves_first(BLOCKS[name], upstream)


@pytest.mark.needs("thunder")
@pytest.mark.parametrize("make", WITH_THUNDER)
def test_overlapping_blocks_restore_thunder(make):
    assert_restored_when_the_first_leaves_first(make, upstream)


def test_overlapping_blocks_restore_nvfuser(monkeypatch):
    definition = type("FusionDefinition", (), {"execute": lambda self, inputs: inputs})
    monkeypatch.setitem(sys.modules, "nvfuser_direct", SimpleNamespace(FusionDefinition=definition))
    assert_restored_when_the_first_leaves_first(recording_segments, lambda: definition.execute)


def test_observing_sees_its_own_threads_graphs_only():
    compiled = torch.compile(lambda x: noise(x), backend="eager")
    with in_another_thread(lambda: observing(None)) as block:
        block.run(lambda: compiled(X))
        compiled(X)
        torch.compile(lambda x: x + 1, backend="eager")(X)
    assert len(block.value.graphs) == 1


def test_another_threads_compile_is_not_pinned():
    with in_another_thread(lambda: pinning_compiles("philox")) as block:
        torch.compile(noise, backend="eager")
    assert block.value == []


def test_listening_hears_its_own_thread_only():
    heard = []
    with in_another_thread(lambda: listening(listener(lambda op, *_: heard.append(op)))) as block:
        np.random.rand()
        block.run(lambda: np.random.randn())
    assert heard == ["numpy.random.randn"]


def test_isolation_keeps_to_its_own_threads_compiles():
    known = len(pgo._CODE_STATE)
    with in_another_thread(Isolation([]).active) as block:
        block.run(lambda: torch.compile(lambda x: x + 2, backend="eager")(X))
        assert len(pgo._CODE_STATE) == known
        torch.compile(lambda x: x + 3, backend="eager")(X)
    assert len(pgo._CODE_STATE) == known + 1


def test_a_pinned_call_changes_dynamos_settings_for_its_own_compiles_only():
    seen = {}

    def noting(name):
        def backend(module, _):
            seen[name] = torch._dynamo.config.use_numpy_random_stream
            return module

        return lambda fn: torch.compile(fn, backend=backend)

    @torch.compiler.disable
    def compile_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(noting("other")(lambda x: x + 1), X).result()

    rngparity.pin(lambda x: (noise(x), compile_elsewhere()), rngparity.Executor("noting", noting("pinned")))(
        X
    )
    assert seen == {"pinned": True, "other": False}


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_pinned_call_leaves_no_patch_behind(executor):
    before = upstream()
    pinned = rngparity.pin(lambda x: checkpoint.checkpoint(noise, x, use_reentrant=False), executor, "philox")
    pinned(X.clone().requires_grad_()).sum().backward()
    assert upstream() == before

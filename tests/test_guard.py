import functools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rngparity import guard
from rngparity.core.errors import UsageError
from rngparity.generators.guarding import (
    NUMPY_GLOBAL,
    PYTHON_GLOBAL,
    fingerprints,
    is_generator,
    set_state,
    state_of,
)

MAKERS = {
    "torch": lambda: torch.Generator().manual_seed(5),
    "python": lambda: random.Random(5),
    "RandomState": lambda: np.random.RandomState(5),
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64(5)),
    "Generator": lambda: np.random.default_rng(5),
    **{name: functools.partial(getattr(np.random, name), 5) for name in ("MT19937", "Philox", "SFC64")},
}
GLOBALS = {"torch": torch.default_generator, "python": PYTHON_GLOBAL, "numpy": NUMPY_GLOBAL}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
seeded_or_not = pytest.mark.parametrize("seed", [3, None])


def draw_from(generator):
    """An odd number of each sort, so that every cache is left holding a value."""
    if isinstance(generator, torch.Generator):
        return [torch.randn(1, generator=generator, dtype=t).item() for t in (torch.float32, torch.float64)]
    if isinstance(generator, random.Random):
        return [generator.gauss(0, 1), generator.random()]
    if isinstance(generator, np.random.RandomState):
        return [generator.standard_normal(), generator.random()]
    generator = np.random.default_rng(generator)
    return [generator.random(dtype=np.float32), generator.random()]


def draw():
    return [draw_from(generator) for generator in GLOBALS.values()]


def seed_by_hand(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@pytest.mark.parametrize(
    "seed", [0, 1, 2**32 - 1, 2**32 + 1, 2**64 - 1, -1, -(2**63), np.int64(7), np.uint8(7)]
)
def test_numbers_are_those_of_the_usual_seeding(seed):
    seed_by_hand(int(seed))
    expected = draw(), draw(), draw()
    with guard(seed):
        assert (draw(), draw(), draw()) == expected


@seeded_or_not
@pytest.mark.parametrize("earlier_draws", [0, 1, 2], ids=["just seeded", "caches full", "caches spent"])
def test_a_block_leaves_no_trace(seed, earlier_draws):
    seed_by_hand(11)
    expected = [draw() for _ in range(4)]
    seed_by_hand(11)
    got = [draw() for _ in range(earlier_draws)]
    with guard(seed):
        draw()
        seed_by_hand(12)
    assert got + [draw() for _ in range(4 - earlier_draws)] == expected


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(words=st.sampled_from([0, 1, 620, 621, 622, 623, 624, 625]), gaussians=st.integers(0, 3))
def test_the_quick_numpy_snapshot_agrees_with_get_state(words, gaussians):
    def public_state():
        name, key, *rest = np.random.get_state()
        return name, key.tolist(), rest

    np.random.seed(2)
    np.random.standard_normal(gaussians)
    np.random.bytes(4 * words)
    before = public_state()
    with guard(None):
        assert public_state() == before
        np.random.standard_normal(1001)
    assert public_state() == before


def test_no_seed_goes_on_from_the_current_state():
    seed_by_hand(11)
    draw()
    with guard(None):
        inside = draw()
    assert draw() == inside


@seeded_or_not
def test_rewind_can_be_repeated(seed):
    draw()
    with guard(seed) as g:
        first = draw()
        assert draw() != first
        for _ in range(2):
            g.rewind()
            assert draw() == first


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_and_all_is_restored(error):
    before = fingerprints()
    with pytest.raises(error), guard(1):
        draw()
        raise error
    assert fingerprints() == before


@pytest.mark.parametrize("same_object", [False, True])
def test_blocks_nest(same_object):
    outer = guard(1)
    with outer:
        expected = draw(), draw()
    with outer:
        first = draw()
        with outer if same_object else guard(2):
            draw()
        assert (first, draw()) == expected


def test_rewinding_an_outer_guard_lasts_until_the_inner_block_ends():
    with guard(1) as outer:
        first = draw()
        at_inner_entry = fingerprints()
        with guard(2):
            outer.rewind()
            assert draw() == first
            draw()
        assert fingerprints() == at_inner_entry


def test_rewind_outside_the_block_is_an_error():
    g = guard()
    for _ in ("before", "after"):
        with pytest.raises(UsageError, match="only inside"):
            g.rewind()
        with g:
            pass


@pytest.mark.parametrize(("decorator", "seed"), [(guard, 0), (guard(), 0), (guard(seed=3), 3)])
def test_decorator_seeds_each_call_even_in_recursion(decorator, seed):
    @decorator
    def recurse(depth, *, tag):
        """Docs."""
        first = draw()
        inner = recurse(depth - 1, tag=tag) if depth else []
        return [(first, draw(), tag), *inner]

    seed_by_hand(seed)
    expected = (draw(), draw(), "tag")
    before = fingerprints()
    assert recurse(2, tag="tag") == [expected] * 3
    assert fingerprints() == before
    assert (recurse.__name__, recurse.__doc__) == ("recurse", "Docs.")


def test_decorator_works_on_a_method():
    class Noise(torch.nn.Module):
        @guard(4)
        def forward(self, x):
            return x + torch.rand_like(x)

    torch.manual_seed(4)
    assert torch.equal(Noise()(torch.zeros(3)), torch.rand(3))


def generator_function():
    yield


async def coroutine_function():
    pass


async def async_generator_function():
    yield


@pytest.mark.parametrize("decorator", [guard, guard(1)])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (generator_function, "runs after the call has returned"),
        (functools.partial(generator_function), "runs after the call has returned"),
        (coroutine_function, "runs after the call has returned"),
        (async_generator_function, "runs after the call has returned"),
        (dict, "functions and methods"),
        (classmethod(draw), "below @classmethod"),
        (staticmethod(draw), "below @staticmethod"),
    ],
)
def test_decorator_refuses_what_it_would_not_guard(decorator, target, message):
    with pytest.raises(UsageError, match=message):
        decorator(target)


@each_kind
@seeded_or_not
def test_private_generator_is_rewound_and_restored(make, seed):
    generator, twin = make(), make()
    draw_from(generator), draw_from(twin)
    with guard(seed, iter([generator])) as g:
        first = draw_from(generator)
        g.rewind()
        assert draw_from(generator) == first
        draw_from(generator)
    expected = draw_from(twin)
    assert draw_from(generator) == expected
    assert (first == expected) == (seed is None)


@each_kind
def test_private_seed_depends_on_seed_and_position_alone(make):
    def numbers(seed, earlier_draws):
        generators = [make(), make()]
        for generator in generators * earlier_draws:
            draw_from(generator)
        with guard(seed, generators):
            return [tuple(draw_from(generator)) for generator in generators] + list(map(tuple, draw()))

    assert numbers(0, earlier_draws=0) == numbers(0, earlier_draws=1)
    streams = [stream for seed in (0, 1, 2, -7) for stream in numbers(seed, earlier_draws=0)]
    assert len(set(streams)) == len(streams)


def test_private_seeds_are_stable():
    """Users keep golden values that were drawn under a guard, so the derivation must not change."""
    generators = [torch.Generator(), torch.Generator()]
    with guard(1, generators):
        assert [g.initial_seed() for g in generators] == [0x9E3779B97F4A7C16, 0x3C6EF372FE94F82B]


@seeded_or_not
def test_passing_the_default_generators_changes_nothing(seed):
    with guard(seed):
        expected = draw()
    before = fingerprints()
    with guard(seed, [*GLOBALS.values(), np.random.get_bit_generator()]):
        assert draw() == expected
    assert fingerprints() == before


def test_a_generator_listed_twice_keeps_its_first_seed():
    generator = np.random.default_rng(5)
    before = fingerprints([generator])
    with guard(1, [generator]):
        expected = draw_from(generator)
    with guard(1, [generator, generator, generator.bit_generator]):
        assert draw_from(generator) == expected
    assert fingerprints([generator]) == before


@seeded_or_not
def test_numpy_global_bit_generator_may_be_replaced(seed):
    draw()
    original, before = np.random.get_bit_generator(), fingerprints()
    with guard(seed) as outer:
        first = draw()
        np.random.set_bit_generator(np.random.PCG64(1))
        draw()
        replaced = fingerprints()
        with guard(seed) as inner:
            inside = draw()
            inner.rewind()
            assert draw() == inside
        assert fingerprints() == replaced
        outer.rewind()
        assert draw() == first
        np.random.set_bit_generator(np.random.SFC64(1))
    assert np.random.get_bit_generator() is original
    assert fingerprints() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": 1.0}, "integer, not float"),
        ({"seed": "1"}, "integer, not str"),
        ({"seed": True}, "integer, not bool"),
        ({"seed": torch.Generator()}, r"pass generators as generators=\["),
        ({"seed": 2**64}, "must lie between"),
        ({"seed": -(2**63) - 1}, "must lie between"),
        ({"generators": torch.Generator()}, r"generators=\[g\], not Generator"),
        ({"generators": None}, "not NoneType"),
        ({"generators": {random.Random()}}, "not a set"),
        ({"generators": [random.Random(), 3]}, r"generators\[1\] must be a torch.Generator.*not int"),
        ({"generators": [random.SystemRandom()]}, "no state"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    before = fingerprints()
    with pytest.raises(UsageError, match=message):
        guard(**arguments)
    assert fingerprints() == before


def failing_on(method):
    def fail(*args):
        raise OSError(method)

    generator = random.Random(5)
    setattr(generator, method, fail)
    return generator


@pytest.mark.parametrize("method", ["getstate", "seed", "setstate"])
def test_one_failing_generator_does_not_disturb_the_others(method):
    others = [random.Random(1), torch.Generator()]
    before, queue = fingerprints(others), list(torch.cuda._queued_calls)
    g = guard(1, [others[0], failing_on(method), others[1]])
    with pytest.raises(OSError, match=method), g:
        draw()
    assert fingerprints(others) == before
    assert torch.cuda._queued_calls == queue
    with pytest.raises(UsageError):
        g.rewind()


@each_kind
def test_a_state_survives_pickling_and_can_be_used_twice(make):
    generator = make()
    assert is_generator(generator)
    draw_from(generator)
    state = pickle.loads(pickle.dumps(state_of(generator)))
    expected = draw_from(generator)
    for _ in range(2):
        set_state(generator, state)
        assert draw_from(generator) == expected


@pytest.mark.parametrize("obj", [None, 3, random, np.random, torch.Generator, random.SystemRandom()])
def test_other_things_are_not_generators(obj):
    assert not is_generator(obj)
    with pytest.raises(UsageError):
        state_of(obj)


@each_kind
def test_a_draw_changes_its_own_fingerprint_alone(make):
    private = make()
    for name, generator in {**GLOBALS, "private 0": private}.items():
        before = fingerprints([private])
        draw_from(generator)
        assert [key for key, value in fingerprints([private]).items() if value != before[key]] == [name]


@pytest.mark.parametrize(
    ("maker", "draw_one"),
    [
        ("torch", lambda g: torch.randn(1, generator=g)),
        ("python", lambda g: g.gauss(0, 1)),
        ("RandomState", lambda g: g.standard_normal()),
        ("Generator", lambda g: g.random(dtype=np.float32)),
    ],
)
def test_spending_a_cached_value_changes_the_fingerprint(maker, draw_one):
    generator = MAKERS[maker]()
    draw_one(generator)
    before = fingerprints([generator])
    draw_one(generator)
    assert fingerprints([generator]) != before


def test_a_spent_cached_value_is_no_part_of_the_fingerprint():
    by_halves, whole = np.random.default_rng(5), np.random.default_rng(5)
    by_halves.random(2, dtype=np.float32)
    whole.random()
    assert by_halves.bit_generator.state != whole.bit_generator.state
    assert fingerprints([by_halves]) == fingerprints([whole])
    assert draw_from(by_halves) == draw_from(whole)


def test_fingerprints_hold_no_stray_memory_or_history():
    generators = [make() for make in MAKERS.values()]
    seen = []
    for filler in range(20):
        torch.full_like(torch.get_rng_state(), filler)  # freed memory of the size that a state takes
        for generator in (*generators, *GLOBALS.values()):
            draw_from(generator)
        with guard(1, generators):
            draw()
            seen.append(fingerprints(generators))
    assert seen == [seen[0]] * 20


def test_a_dispatch_mode_sees_nothing_of_the_guard():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with Recorder(), guard(None) as g:
        g.rewind()
        fingerprints()
        torch.rand(1)
    assert seen == [torch.ops.aten.rand.default]


@pytest.mark.parametrize("guard_inside", [False, True])
def test_compiled_code_is_guarded(guard_inside):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    def noise(x):
        return x + torch.rand_like(x)

    if guard_inside:
        fn = torch.compile(guard(4)(noise), backend=backend)
    else:
        fn = guard(4)(torch.compile(noise, backend=backend))
    torch.manual_seed(4)
    expected = torch.rand(3)
    before = fingerprints()
    for _ in range(3):
        assert torch.equal(fn(torch.zeros(3)), expected)
        assert fingerprints() == before
    assert len(graphs) == 1


@seeded_or_not
def test_dynamo_does_not_trace_the_guard(seed):
    def noise(x):
        with guard(seed) as g:
            first = torch.rand_like(x)
            g.rewind()
            second = torch.rand_like(x)
        return torch.stack([first, second, torch.rand_like(x)])

    compiled, x = torch.compile(noise, backend="eager"), torch.zeros(3)
    compiled(x)
    for outer_seed in range(3):
        with guard(outer_seed) as g, torch.compiler.set_stance("fail_on_recompile"):
            expected = noise(x)
            g.rewind()
            assert torch.equal(compiled(x), expected)

"""The numbers that a program's own draws got, pooled over calls: each kind of fault, and what is none."""

import json
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rngparity

pytestmark = pytest.mark.sampled

aten = torch.ops.aten
DRAWS = {aten.rand_like.default, aten.randn_like.default, aten.bernoulli_.float, aten.randperm.default}
DRAWS |= {aten._standard_gamma.default, aten.randint.default, aten.uniform_.default, aten.multinomial.default}
DRAWS |= {aten.bernoulli.p}  # dropout's, under torch.func
PROPERTIES = ["fresh", "independence", "distribution"]


@dataclass
class Spoiling(TorchDispatchMode):
    """`spoil(numbers, call, draw, made)` gives a draw's stream. The square draws of probes are spared."""

    spoil: object
    made: dict = field(default_factory=dict)
    end: object = None

    def __post_init__(self):
        super().__init__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in DRAWS and result.numel() != 256 * 256:
            result.copy_(self.spoil(result.clone(), self.call, self.draw, self.made))
            self.made[self.call, self.draw] = result.clone()
            self.draw += 1
        return result

    def compile(self, fn):
        def run(*args):
            follows = self.end is not None and torch.get_rng_state().equal(self.end)
            self.call, self.draw = self.call + 1 if follows else 0, 0
            torch.rand(3)
            with self:
                result = fn(*args)
            self.end = torch.get_rng_state()
            return result

        return run


def check(fn, spoil=lambda numbers, *_: numbers, shape=(4, 8, 24), dtype=torch.float32, **options):
    executor = rngparity.Executor("planted", lambda fn: Spoiling(spoil).compile(fn))
    x = torch.linspace(0.5, 2, torch.Size(shape).numel()).view(shape).to(dtype)
    options = {"args": x, "properties": PROPERTIES, "try_mends": False} | options
    return rngparity.check(fn, executors=[executor], **options)


def uniform(x):
    return x * torch.rand_like(x)


def normal(x):
    return x + torch.randn_like(x)


def two(x):
    return x * torch.rand_like(x) + torch.rand_like(x)


def dropout(x):
    return F.dropout(x, 0.3)


def after_relu(x):
    return F.dropout((x * 40).sin().relu(), 0.3)


def permuted(x):
    return x.flatten()[torch.randperm(x.numel())]


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)


def pasted(numbers, at, piece):
    numbers.view(-1)[at : at + len(piece)] = piece
    return numbers


def late_repeat(numbers, call, draw, made):
    return made[0, draw] if call == 7 else numbers


def short_copy(numbers, *_):
    return pasted(numbers, 701, numbers.flatten()[13:21].clone())


def one_sample(numbers, *_):
    return numbers[:1].expand_as(numbers)


def transposed(numbers, call, draw, made):
    return made[call, 0].mT.reshape(numbers.shape) if draw else numbers


def shuffled(numbers, call, draw, made):
    return made[call, 0].flatten()[torch.randperm(numbers.numel())].view_as(numbers) if draw else numbers


def creeping(numbers, call, draw, made):
    return pasted(numbers, 0, made[call - 1, draw].flatten()[4:]) if call else numbers


def stuck_tail(numbers, *_):
    return pasted(numbers, numbers.numel() - 8, torch.ones(8))


def second_halved(numbers, call, draw, made):
    return numbers / 2 if draw else numbers


def thinned(numbers, *_):
    return numbers * (torch.rand(numbers.shape) > 0.06)


def one_stray(numbers, call, *_):
    return pasted(numbers, 5, torch.tensor([1.0])) if call == 6 else numbers


@pytest.mark.parametrize(
    ("fn", "spoil", "property", "cause", "draws"),
    [
        (uniform, late_repeat, "fresh", "frozen", [0]),
        (dropout, late_repeat, "fresh", "frozen", [0]),
        (permuted, late_repeat, "fresh", "frozen", [0]),
        (uniform, creeping, "fresh", "frozen", [0]),
        (normal, short_copy, "independence", "merged", [0]),
        (dropout, one_sample, "independence", "merged", [0]),
        (after_relu, one_sample, "independence", "merged", [0]),
        (two, transposed, "independence", "merged", [0, 1]),
        (two, shuffled, "independence", "merged", [0, 1]),
        (dropout, stuck_tail, "distribution", "frozen", [0]),
        (two, second_halved, "distribution", "algorithm", [1]),
        (dropout, thinned, "distribution", "algorithm", [0]),
        (normal, lambda numbers, *_: numbers * 1.15, "distribution", "algorithm", [0]),
        (uniform, one_stray, "distribution", "range", [0]),
    ],
)
def test_one_fault_is_one_finding(fn, spoil, property, cause, draws):
    report = check(fn, spoil)
    found = {(f.property, f.cause, tuple(draw.index for draw in f.draws)) for f in report.findings}
    assert found == {(property, cause, tuple(draws))}, report


def fixed_tail(numbers, *_):
    return pasted(numbers, numbers.numel() - 16, torch.tensor([1.0, 1, 0, 1]).repeat(4))


@pytest.mark.parametrize(
    ("fn", "spoil"),
    [
        (dropout, fixed_tail),
        (lambda x: torch._standard_gamma(x), short_copy),
        (lambda x: x + torch.randint(2**31, x.shape).double(), short_copy),
        (lambda x: torch.randn_like(x.cfloat()), lambda numbers, *_: numbers.real),
        (lambda x: torch.multinomial(torch.ones_like(x).view(96, 8), 1), one_sample),
        (lambda x: dropout(x.masked_fill(x == 2, -1e9)), one_sample),
        (lambda x: [torch.empty_like(x).uniform_(0.9, 1.1) for _ in range(2)], shuffled),
    ],
    ids=["a fixed pattern", "gamma", "wide integers", "complex", "tokens", "beside -1e9", "narrow"],
)
def test_less_usual_draws_are_judged_too(fn, spoil):
    assert check(fn, spoil, properties=["independence", "distribution"]).findings


def test_each_shape_is_pooled():
    def spoil(numbers, *_):
        return one_sample(numbers) if numbers.shape[-1] == 25 else numbers

    report = check(dropout, spoil, args=lambda n: (torch.ones(4, 8, 24 + n),), properties=["independence"])
    assert "with the inputs of call 1" in report.findings[0].headline


def test_a_fault_that_an_unchecked_property_would_report_is_no_pass():
    report = check(dropout, thinned, properties=["independence"])
    assert report.status("planted", "independence") == "inconclusive"


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (lambda x: F.alpha_dropout(F.selu(8 * (40 * x).sin()), 0.1, True), (32, 64), torch.bfloat16),
        (lambda x: torch.stack([row[torch.randperm(4)] for row in x]), (12, 4), torch.float32),
        (lambda x: torch.empty_like(x).cauchy_(), (32, 100), torch.float16),
    ],
    ids=["saturated alpha dropout", "small permutations", "overflow"],
)
def test_honest_oddities_raise_no_alarm(fn, shape, dtype):
    report = check(fn, shape=shape, dtype=dtype, properties=["independence", "distribution"], seed=1)
    assert not report.findings, report


def test_repeated_rows_show_in_16_bits():
    report = check(uniform, one_sample, dtype=torch.bfloat16)
    assert [finding.property for finding in report.findings] == ["independence"]


def rewinds(x):
    with torch.random.fork_rng():
        noise = torch.rand_like(x)
    return x * noise + torch.rand_like(x)


def seeds_itself(x):
    noise = torch.rand_like(x)
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(5)
        return x * noise + torch.randn_like(x)


def one_draw_steers_another(x):
    return x * torch.bernoulli(torch.rand_like(x))


def takes_two_paths(x):
    return uniform(x) if torch.rand(()) < 0.5 else dropout(x[:2]).repeat(2, 1, 1)


@pytest.mark.parametrize("fn", [rewinds, seeds_itself, one_draw_steers_another, causal, after_relu, permuted])
def test_what_the_program_asks_for_is_no_finding(fn):
    report = check(fn)
    assert report.ok, report


def test_a_program_that_draws_choose_the_path_of_raises_no_alarm():
    assert not check(takes_two_paths).findings


def test_a_fault_beside_sharing_that_was_asked_for_is_found():
    report = check(seeds_itself, lambda numbers, call, draw, _: numbers if draw else short_copy(numbers))
    assert [(f.property, f.draws[0].index) for f in report.findings] == [("independence", 0)]


def test_a_pass_says_what_would_have_shown_and_that_does_show():
    report = check(dropout)
    (limits,) = report.executors["planted"].limits
    assert f"{limits.run} numbers in a row that are used twice would show" in str(report)
    assert json.loads(report.to_json())["executors"]["planted"]["limits"][0]["stuck"] == limits.stuck
    faults = [
        lambda n, call, _, made: pasted(n, 9, made[1, 0].flatten()[: limits.run]) if call == 5 else n,
        lambda n, *_: pasted(n, 333, torch.ones(limits.stuck)),
        lambda n, *_: n * (torch.rand(n.shape) > limits.rate / 0.7),
    ]
    assert all(check(dropout, fault).findings for fault in faults)


def test_a_pass_names_the_draws_for_which_it_promises_nothing():
    report = check(lambda x: uniform(x) + torch.rand_like(x[0, 0, :1]))
    assert "used twice would show, except in draw 1" in str(report)


def test_a_slightly_wrong_rate_shows_in_the_probe_where_the_program_has_few_numbers():
    class Thinning(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return (
                op(args[0], args[1] - 0.004) if op is aten.bernoulli_.float else op(*args, **(kwargs or {}))
            )

    def run(fn, x):
        with Thinning():
            return fn(x)

    executor = rngparity.Executor("thinning", lambda fn: lambda x: run(fn, x))
    options = {"executors": [executor], "properties": ["distribution"], "try_mends": False}
    report = rngparity.check(lambda x: F.dropout(x, 0.005), torch.ones(2, 3), **options)
    assert [finding.cause for finding in report.findings] == ["algorithm"]


def row_dropout(row):
    return F.dropout(row, 0.5)


TRANSFORMED = {
    "vmap": torch.vmap(row_dropout, randomness="different"),
    "grad": torch.func.grad(lambda x: (row_dropout(x) * x).sum()),
    "per sample": torch.vmap(torch.func.grad(lambda x: (row_dropout(x) * x).sum()), randomness="different"),
}


@pytest.mark.parametrize("fn", TRANSFORMED.values(), ids=TRANSFORMED)
def test_dropout_inside_a_transform_is_judged(fn):
    assert check(fn, properties=None).ok
    frozen = check(fn, lambda numbers, call, draw, made: made.get((0, draw), numbers) if call else numbers)
    assert frozen.status("planted", "fresh") == "fail", frozen
    scaled = rngparity.Executor("scaled", lambda fn: lambda x: fn(x) * 1.01)
    report = rngparity.check(fn, torch.ones(4, 8) / 3, executors=[scaled], try_mends=False)
    assert report.status(scaled, "values") == "fail" and "a bug in rngparity" not in str(report), report

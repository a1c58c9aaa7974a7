"""Recording changes nothing, and sees through compilers and pins."""

import gc
import tracemalloc
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from training_runs import STEPS, Run, batch_of, setting, verdict

import rngparity
from rngparity.generators import fingerprints
from rngparity.runs.capture import cpu_sketches
from rngparity.runs.format.reading import read_record


def compile_model(run, **options):
    run.forward = torch.compile(run.model, fullgraph=True, **options)


def compile_in_place(run, **options):
    run.model.compile(fullgraph=True, **options)


def compile_part(run, **options):
    run.model.first = torch.compile(run.model.first, **options)


def compile_loss(run, **options):
    run.loss = torch.compile(run.loss, fullgraph=True, **options)


def compile_whole_step(run, **options):
    @torch.compile(**options)
    def step(x, y):
        run.optimizer.zero_grad()
        run.loss(x, y).backward()
        run.optimizer.step()

    run.step = lambda number: step(*run.batch_of(number))


def compile_optimizer(run, **options):
    run.optimizer.step = torch.compile(run.optimizer.step, **options)


@pytest.mark.parametrize(
    "compile_",
    [compile_model, compile_in_place, compile_part, compile_loss, compile_whole_step, compile_optimizer],
)
def test_a_compiled_run_has_the_same_graphs_and_numbers(tmp_path, compile_):
    def outcome(train):
        torch.compiler.reset()
        run, backend = Run(optimizer=torch.optim.SGD), CompileCounterWithBackend("aot_eager")
        compile_(run, backend=backend)
        train(run)
        graphs = [graph.code for graph in backend.graphs]
        return graphs, [p.tolist() for p in run.model.parameters()], fingerprints()["torch"]

    def partly_recorded(run):
        run.train(2).record(tmp_path / "part", 4, 2)
        run.train(STEPS, 4)

    bare = outcome(Run.train)
    assert bare[0] and outcome(lambda run: run.record(tmp_path / "compiled")) == bare == outcome(
        partly_recorded
    )
    eager = partial(Run, optimizer=torch.optim.SGD)
    assert rngparity.diff(eager().record(tmp_path / "eager"), tmp_path / "compiled").ok
    shifted = eager().record(
        tmp_path / "shifted", at={3: setting("batch_of", lambda step: batch_of(step + 1))}
    )
    assert verdict(shifted, tmp_path / "compiled") == ("data", 3)
    scaled = eager().record(tmp_path / "scaled", at={3: setting("gain", 1.1)})
    assert verdict(scaled, tmp_path / "compiled") == ("values", 3)


def test_pinned_inductor_differs_from_eager_only_by_rounding(plain, tmp_path):
    assert verdict(plain, Run(rngparity.pin).record(tmp_path / "b")) == ("rounding", None)


class Keyed(Run):
    def __init__(self, executor, key=lambda step: step):
        super().__init__(partial(rngparity.pin, executor=executor, streams="philox"))
        self.key = key

    def step(self, step):
        with rngparity.keyed(0, self.key(step)):
            super().step(step)


def test_a_key_counts_as_a_generator(tmp_path):
    a = Keyed("eager").record(tmp_path / "a")
    assert rngparity.diff(a, Keyed("aot_eager").record(tmp_path / "b", at={2: lambda _: torch.rand(1)})).ok
    stuck = Keyed("eager", lambda step: min(step, 3)).record(tmp_path / "c")
    difference = rngparity.diff(a, stuck)
    assert (difference.cause, difference.step) == ("generator", 4)
    assert "rngparity.keyed" in difference.evidence["generators"]
    assert [finding.cause for finding in rngparity.audit(stuck).findings] == ["steps"]


@pytest.mark.needs("thunder")
def test_thunder_does_not_see_the_recorder(tmp_path):
    import thunder

    run = Run(rate=0)
    run.loss = thunder.jit(run.loss)
    assert rngparity.diff(Run(rate=0).record(tmp_path / "a"), run.record(tmp_path / "b")).ok


def test_nothing_is_left_patched_after_an_exception(tmp_path):
    def hooks():
        return nn.Module.__call__, torch.autograd._engine_run_backward, torch.utils.data.DataLoader.__iter__

    before = hooks()
    with pytest.raises(ZeroDivisionError):
        Run().record(tmp_path / "a", at={3: setting("activation", lambda x: 1 / 0)})
    assert hooks() == before
    Run().train(2)
    assert len(read_record(tmp_path / "a").ranks[0].rows) == 3


def test_the_users_modes_see_the_same_ops(tmp_path):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[-1].append(op)
            return op(*args, **(kwargs or {}))

    seen = []
    for train in partial(Run().train, 2), partial(Run().record, tmp_path, 2):
        seen.append([])
        with Listing():
            train()
    assert seen[0] == seen[1] and len(read_record(tmp_path).ranks[0].rows) == 2


def test_each_step_copies_to_the_host_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_sketches, "library", lambda: None)  # so that it takes a GPU's way
    run = Run().train(1)
    with torch.profiler.profile() as profile, pytest.MonkeyPatch.context() as patch:
        copies = []
        patch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or tensor)
        run.record(tmp_path, 4, 1)
    with torch.profiler.profile() as bare:
        run.train(4, 1)
    reads = [
        sum(event.name == "aten::_local_scalar_dense" for event in each.events()) for each in (profile, bare)
    ]
    assert len(copies) == 3 and reads[0] == reads[1]


def test_records_made_with_and_without_a_c_compiler_compare(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_sketches, "library", lambda: None)
    assert rngparity.diff(plain, Run().record(tmp_path / "a")).ok
    assert verdict(plain, Run().record(tmp_path / "b", at={5: setting("gain", 1.001)})) == ("values", 5)


def test_a_usual_step_on_the_cpu_is_recorded_with_no_op(tmp_path):
    if cpu_sketches.library() is None:
        pytest.skip("needs a C compiler")

    def ops():
        with torch.profiler.profile() as profile:
            run.train(1)
        return Counter(event.name for event in profile.events() if event.name.startswith("aten::"))

    run = Run().train(1)
    with rngparity.record(tmp_path):
        recorded = ops()
    assert recorded == ops()


def test_memory_stays_flat_and_a_step_is_small(tmp_path):
    run = Run()
    with rngparity.record(tmp_path):
        run.train(10)
        tracemalloc.start()
        sizes = []
        for _ in range(2):
            run.train(60).losses.clear()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 60 * 1000  # a row has 2,500, and Python's own caches still fill
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 130 * 3000


def test_sparse_gradients_masked_outputs_and_closures(tmp_path):
    class Masked(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens).masked_fill(torch.arange(4) == 3, -torch.inf)

    for name, gain in ("a", 1), ("b", 1 + 2e-7), ("c", 1.01):
        torch.manual_seed(0)
        model = Masked(9, 4, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with rngparity.record(tmp_path / name):
            for step in range(3):
                scale = gain if step == 2 else 1
                optimizer.step(lambda: (model(torch.arange(5)).logsumexp(1).sum() * scale).backward())  # noqa: B023
    assert verdict(tmp_path / "a", tmp_path / "b") == ("rounding", None)
    assert verdict(tmp_path / "a", tmp_path / "c") == ("values", 2)


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_unusual_code_runs_as_it_does_unrecorded(tmp_path):
    class OwnClosure(torch.optim.SGD):
        def step(self, closure):
            return closure(scale=2)

    class OwnSampler(torch.utils.data.DistributedSampler):
        def __init__(self):
            pass

        def __iter__(self):
            return iter(range(3))

        def __len__(self):
            return 3

    run = Run(rate=0, optimizer=OwnClosure)
    run.model.parameters = {"width": 16}
    x = torch.ones(2, 12)
    with rngparity.record(tmp_path):
        assert run.optimizer.step(lambda scale: run.model(x) * scale).equal(run.model(x) * 2)
        assert list(torch.utils.data.DataLoader(range(3), None, sampler=OwnSampler())) == [0, 1, 2]
        linear = nn.Linear(12, 2)
        if hasattr(torch.jit, "trace"):  # torch 2.16 has none
            assert torch.jit.trace(linear, x)(x).equal(linear(x))
    assert len(read_record(tmp_path).ranks[0].rows) == 1


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_compiled_step_with_a_grad_scaler_makes_the_same_graphs(tmp_path, is_fused):
    def trained(block):
        torch._dynamo.reset()
        run, graphs = Run(optimizer=partial(torch.optim.AdamW, fused=is_fused)), []
        scaler = torch.amp.GradScaler("cpu")

        @torch.compile(backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
        def step(x, y):
            run.optimizer.zero_grad()
            scaler.scale(run.loss(x, y)).backward()
            scaler.step(run.optimizer)
            scaler.update()

        with block:
            for number in range(3):
                step(*batch_of(number))
        return graphs, run.model.first.weight.tolist()

    assert trained(nullcontext()) == trained(rngparity.record(tmp_path))
    assert not read_record(tmp_path).ranks[0].early_end

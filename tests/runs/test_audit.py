"""`audit` finds shared numbers, and none in a sound run."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Subset
from training_runs import Run, batch_of, setting

import rngparity
from rngparity.runs.format.reading import read_record

pytestmark = pytest.mark.filterwarnings("ignore:.*(use of fork|worker processes in total)")


def causes(path):
    return [finding.cause for finding in rngparity.audit(path).findings]


def reseed(_):
    torch.manual_seed(3)


def test_a_sound_run_has_no_finding(plain):
    result = rngparity.audit(plain)
    assert result.ok and "8 steps, 1 rank" in str(result)


def test_a_reseed_before_each_step_is_found_with_its_line(tmp_path):
    (finding,) = rngparity.audit(Run().record(tmp_path, at=dict.fromkeys(range(2, 8), reseed))).findings
    assert finding.cause == "steps" and "step 3 repeats the random numbers of step 2" in finding.message
    assert f"{__file__}:{reseed.__code__.co_firstlineno + 1}" in finding.message


def test_a_reseed_before_each_epoch(tmp_path):
    (finding,) = rngparity.audit(Run().record(tmp_path, at={0: reseed, 4: reseed})).findings
    assert finding.cause == "epochs" and "4 of 8 steps" in finding.message


def test_a_reseed_inside_forward(tmp_path):
    assert causes(Run(activation=lambda x: reseed(x) or x).record(tmp_path)) == ["steps"]


def test_a_state_that_is_put_back_after_each_forward(tmp_path):
    assert causes(Run(wrap=rngparity.guard(None)).record(tmp_path)) == ["steps"]


def test_harmless_reseeds(tmp_path):
    each_step = {step: lambda _, step=step: torch.manual_seed(step) for step in range(8)}
    assert causes(Run().record(tmp_path / "a", at=each_step)) == []
    assert causes(Run(rate=0).record(tmp_path / "b", at=dict.fromkeys(range(8), reseed))) == []


@pytest.mark.parametrize(
    ("seed_by_rank", "batch_by_rank", "rate", "expected"),
    [(0, 1, 0.2, ["ranks"]), (1, 1, 0.2, []), (0, 1, 0, []), (0, 0, 0.2, [])],
    ids=["one seed", "seeded by rank", "no draws", "one batch, as under tensor parallelism"],
)
def test_ranks(tmp_path, monkeypatch, seed_by_rank, batch_by_rank, rate, expected):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        shard = setting("batch_of", lambda step, shift=100 * rank * batch_by_rank: batch_of(step + shift))
        Run(rate=rate, seed=rank * seed_by_rank).record(tmp_path, 3, at={0: shard})
    assert causes(tmp_path) == expected
    assert ("ranks 0, 1 and 2 share their masks" in str(rngparity.audit(tmp_path))) == bool(expected)


class Noisy(Dataset):
    def __init__(self, generator=np.random):
        self.generator = generator

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor(self.generator.random(12), dtype=torch.float32), torch.zeros(4)


SHARED = np.random.default_rng(0)


class NamesAGlobal(Noisy):
    def __getitem__(self, index):
        return Noisy(SHARED)[index]


class HasADict(Noisy):
    def __init__(self):
        self.transforms = {"train": [Noisy(np.random.default_rng(0))]}

    def __getitem__(self, index):
        return self.transforms["train"][0][index]


def trained_on(loader, path, epochs=2, before_epoch=lambda epoch: None):
    run = Run(rate=0)
    with rngparity.record(path):
        for epoch in range(epochs):
            before_epoch(epoch)
            for batch in loader:
                run.batch_of = lambda _, batch=batch: batch
                run.step(0)
    return run


@pytest.mark.parametrize(
    ("dataset", "init", "expected"),
    [
        (Noisy(), None, []),
        (Noisy(), lambda worker: np.random.seed(0), ["workers", "epochs"]),
        (Noisy(), np.random.seed, ["epochs"]),
        (Noisy(np.random.default_rng(0)), None, ["workers", "epochs"]),
        (NamesAGlobal(), None, ["workers", "epochs"]),
        (Subset(Subset(HasADict(), range(8)), range(8)), None, ["workers", "epochs"]),
    ],
    ids=["sound", "one seed", "the worker's number", "the dataset's own", "a module's", "deep inside"],
)
def test_workers(tmp_path, dataset, init, expected):
    loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=init, multiprocessing_context="fork")
    trained_on(loader, tmp_path)
    assert causes(tmp_path) == expected
    assert loader.worker_init_fn is init and "4 loader workers" in str(rngparity.audit(tmp_path))


def test_the_workers_of_two_ranks_with_one_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        trained_on(DataLoader(Noisy(), 4, num_workers=1, multiprocessing_context="fork"), tmp_path, epochs=1)
    (finding,) = rngparity.audit(tmp_path).findings
    assert finding.cause == "workers" and "on ranks 0 and 1" in finding.message


def test_epochs_in_one_order(tmp_path):
    sampler = DistributedSampler(Noisy(), 1, 0)
    sharded, shuffled = DataLoader(Noisy(), 4, sampler=sampler), DataLoader(Noisy(), 4, shuffle=True)
    trained_on(sharded, tmp_path / "stuck")
    assert "set_epoch" in str(rngparity.audit(tmp_path / "stuck"))
    trained_on(DataLoader(Noisy(), batch_sampler=BatchSampler(sampler, 4, False)), tmp_path / "batched")
    assert causes(tmp_path / "batched") == ["epochs"]
    trained_on(shuffled, tmp_path / "reseeded", before_epoch=reseed)
    assert causes(tmp_path / "reseeded") == ["epochs"]
    trained_on(sharded, tmp_path / "sound", before_epoch=sampler.set_epoch)
    trained_on(shuffled, tmp_path / "validated", before_epoch=lambda _: list(sharded))
    assert causes(tmp_path / "sound") == causes(tmp_path / "validated") == []


def test_noise_that_is_drawn_before_the_model_is_called(tmp_path, monkeypatch):
    def noisy(shift=0):
        return setting("batch_of", lambda step: [x + torch.randn_like(x) for x in batch_of(step + shift)])

    def validate(_):
        torch.manual_seed(1)
        torch.rand(1)

    each_step = dict.fromkeys(range(1, 8), reseed)
    assert causes(Run(rate=0).record(tmp_path / "sound", at={0: noisy()})) == []
    assert causes(Run(rate=0).record(tmp_path / "validated", at={2: validate, 5: validate})) == []
    assert causes(Run(rate=0).record(tmp_path / "reseeded", at={0: noisy()} | each_step)) == ["steps"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        Run(rate=0).record(tmp_path / "ranks", at={0: noisy(100 * rank)})
    assert causes(tmp_path / "ranks") == ["ranks"]


@pytest.mark.parametrize("module", [random, np.random], ids=["python", "numpy"])
def test_noise_from_another_generator_before_the_model_is_called(tmp_path, monkeypatch, module):
    def recorded(name, noise=lambda step: module.random(), at=None, shift=0):
        module.seed(0)
        noisy = setting("batch_of", lambda step: (batch_of(step + shift)[0] + noise(step), batch_of(step)[1]))
        return Run(rate=0).record(tmp_path / name, at={0: noisy} | (at or {}))

    def reseeded(step):
        module.seed(0)
        return module.random()

    def isolated(step):
        with rngparity.guard(None):
            module.seed(step)
            return module.random()

    def validated(_):
        with rngparity.guard(None):
            module.seed(5)
            return 0

    seed = module.seed
    assert causes(recorded("validated in each step", validated)) == []
    assert causes(recorded("sound")) == causes(recorded("isolated", isolated)) == []
    assert causes(recorded("validated", lambda step: 0, {2: reseeded, 5: reseeded})) == []
    assert causes(recorded("epochs", at={4: lambda _: module.seed(0)})) == ["epochs"]
    (finding,) = rngparity.audit(recorded("steps", reseeded)).findings
    assert finding.cause == "steps" and f"{module.__name__}.seed is called during training" in finding.message
    assert module.seed is seed
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        recorded("ranks", shift=100 * rank)
    assert causes(tmp_path / "ranks") == ["ranks"] * (module is np.random)
    assert "ranks 0 and 1 share" in str(rngparity.audit(tmp_path / "ranks"))


def test_a_seed_function_that_was_imported_while_recording_compiles_as_ever(tmp_path):
    def trained():
        from numpy.random import seed

        def activation(x):
            seed(3)
            return x * torch.from_numpy(np.random.rand(16)).float()

        torch.compiler.reset()
        compiled = partial(torch.compile, backend="eager", fullgraph=True)
        return Run(wrap=compiled, activation=activation).train(2).losses

    expected = trained()
    with rngparity.record(tmp_path):
        assert trained() == expected


def test_a_watched_seed_function_can_be_sent_to_a_worker(tmp_path):
    with rngparity.record(tmp_path):
        Run().train(1)
        sent = pickle.dumps([random.seed, np.random.seed])
    assert pickle.loads(sent) == [random.seed, np.random.seed]


def test_a_reseed_in_a_loop_with_no_module(tmp_path):
    run = Run(wrap=lambda model: lambda x: torch.nn.functional.dropout(x @ model.first.weight[:4].T))
    assert causes(run.record(tmp_path, at=dict.fromkeys(range(8), reseed))) == ["steps"]


@pytest.mark.parametrize(
    ("block", "is_one_batch", "expected"),
    [
        (lambda step, part: nullcontext(), False, []),
        (lambda step, part: rngparity.keyed(step, rows=(8 * part, 8 * part + 8, 16)), False, []),
        (lambda step, part: rngparity.keyed(step), True, []),
        (lambda step, part: rngparity.keyed(step), False, ["steps"]),
        (lambda step, part: nullcontext(torch.manual_seed(step)), False, ["steps"]),
    ],
    ids=["sound", "rows", "two passes over one batch", "one key", "one seed"],
)
def test_micro_batches(tmp_path, block, is_one_batch, expected):
    run = Run(wrap=lambda model: rngparity.pin(model, "eager", "philox"))
    with rngparity.record(tmp_path):
        for step in range(2):
            for part, batch in enumerate([batch_of(0)] * 2 if is_one_batch else [batch_of(0), batch_of(1)]):
                with block(step, part):
                    run.loss(*batch).backward()
            run.optimizer.step()
    assert causes(tmp_path) == expected


def test_training_in_another_thread_is_inconclusive(tmp_path):
    with rngparity.record(tmp_path), ThreadPoolExecutor(1) as thread:
        thread.submit(Run().train).result()
    assert causes(tmp_path) == ["inconclusive"]


@pytest.mark.parametrize("ask", [rngparity.draws, partial(rngparity.check, executors=["aot_eager"])])
def test_a_check_inside_the_recording_is_no_part_of_the_run(plain, tmp_path, ask):
    Run().record(tmp_path, at=dict.fromkeys([0, 3], lambda run: ask(run.model, batch_of(50)[0])))
    assert causes(tmp_path) == []
    (record,), (expected,) = (read_record(each).ranks.values() for each in (tmp_path, plain))
    assert record.rows.tobytes() == expected.rows.tobytes() and not record.of_kind("reseed")


class Augmenting(Run):
    """Each micro-batch is `noisy(x, step, part)`."""

    def __init__(self, noisy, parts=1, rate=0):
        super().__init__(rate=rate)
        self.noisy, self.parts = noisy, parts

    def step(self, step):
        for part in range(self.parts):
            self.forward(self.noisy(batch_of(step * self.parts + part)[0], step, part)).sum().backward()
        self.optimizer.step()


NOISES = {"torch": torch.randn_like, "numpy": lambda x: torch.tensor(np.random.randn(*x.shape)).float()}


def seeded_noise(kind, seed, x):
    (torch.manual_seed if kind == "torch" else np.random.seed)(seed)
    return x + NOISES[kind](x)


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("lengths", "is_ok"), [(8, True), (3, False)])
def test_one_seed_for_batches_of_other_lengths_is_certain_once_a_length_recurs(
    tmp_path, kind, lengths, is_ok
):
    Augmenting(lambda x, step, _: seeded_noise(kind, 1, x[: step % lengths + 1])).record(tmp_path)
    result = rngparity.audit(tmp_path)
    assert result.ok == is_ok and "the same seed" in str(result) and __file__ in str(result)


@pytest.mark.parametrize("kind", NOISES)
def test_a_fixed_draw_before_fresh_noise(tmp_path, kind):
    def noisy(x, *_):
        with rngparity.guard(None):
            x = seeded_noise(kind, 1, x)
        return x + NOISES[kind](x)

    assert causes(Augmenting(noisy).record(tmp_path)) == []


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("stride", "expected"), [(0, ["steps"]), (100, [])])
def test_one_seed_for_the_noise_of_all_micro_batches(tmp_path, kind, stride, expected):
    run = Augmenting(lambda x, step, part: seeded_noise(kind, step + stride * part, x), parts=2)
    assert causes(run.record(tmp_path)) == expected


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("stride", [0, 1])
def test_a_seed_after_which_the_state_is_put_back(tmp_path, kind, stride):
    def noisy(x, step, _):
        with rngparity.guard(None):
            return seeded_noise(kind, 1 + stride * step, x)

    result = rngparity.audit(Augmenting(noisy).record(tmp_path))
    assert result.ok and ("If that seed makes" in str(result)) == (stride == 0)


class Reseeding(Dataset):
    def __init__(self, kind, stride):
        self.kind, self.stride = kind, stride

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return seeded_noise(self.kind, self.stride * index, torch.zeros(12))


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("stride", "expected"), [(0, ["steps"]), (1, [])])
def test_a_dataset_that_seeds_in_its_worker(tmp_path, kind, stride, expected):
    run = Run(rate=0)
    with rngparity.record(tmp_path):
        for x in DataLoader(Reseeding(kind, stride), 2, num_workers=1):
            run.forward(x).sum().backward()
            run.optimizer.step()
    assert causes(tmp_path) == expected


def test_a_watched_seeder_finds_its_originals_entry_in_a_table(tmp_path):
    table = {np.random.seed: "as Numba keeps"}
    with rngparity.record(tmp_path):
        Run().train(1)
        assert np.random.seed is not next(iter(table)) and np.random.seed in table

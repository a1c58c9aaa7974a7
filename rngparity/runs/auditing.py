"""`audit`: the random numbers that one run's ranks, workers, steps or epochs share."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from rngparity.core.verdicts import Word
from rngparity.core.wording import count
from rngparity.runs.format.reading import Event, RankRecord, RunRecord, read_record
from rngparity.runs.format.rows import CUDA, GENERATOR_NAMES, GENERATORS, KEY, NUMPY, PYTHON, TORCH, Rows

SCHEMA_VERSION = 1
_RESEED_MEND = "seed once before training, and put a seeded validation pass under rngparity.guard(seed)"
_SIGNS_OF_A_PASS = "calls", "backwards", "is_marked"
_WORKER_MEND = (
    "in worker_init_fn, derive each seed from torch.initial_seed(), which differs by worker and epoch"
)
_OWN_GENERATOR = ", and give the choices that all ranks must share a generator of their own"
_RANK_MENDS = {
    **dict.fromkeys((TORCH, CUDA), "once the model is made, call torch.manual_seed(seed + rank)"),
    PYTHON: f"call random.seed(seed + rank){_OWN_GENERATOR}",
    NUMPY: f"call numpy.random.seed(seed + rank){_OWN_GENERATOR}",
    KEY: "give rngparity.keyed the rank among its integers, or rows=",
}
_SEEDERS = {"torch": "torch.manual_seed", "python": "random.seed", "numpy": "numpy.random.seed"}


class Sharing(Word):
    """Who shares numbers. `INCONCLUSIVE` is for a record that lacks what would tell."""

    RANKS = "ranks"
    WORKERS = "workers"
    STEPS = "steps"
    EPOCHS = "epochs"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class AuditFinding:
    cause: Sharing
    message: str
    mend: str | None = None

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}" + (f"\n  To mend: {self.mend}" if self.mend else "")


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns. `summary` says what the record holds."""

    run: str
    summary: str
    findings: tuple[AuditFinding, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        verdict = count(len(self.findings), "finding") if self.findings else "no shared numbers were found"
        head = f"{self.run} ({self.summary}): {verdict}"
        return "\n".join([head, *map(str, self.findings), *(f"Note: {note}" for note in self.notes)])

    __repr__ = __str__

    def to_json(self) -> str:
        return json.dumps({"schema_version": SCHEMA_VERSION, "ok": self.ok, **asdict(self)}, indent=2)


def audit(path: str | PathLike[str]) -> Audit:
    """Search one recorded run for random numbers that should be independent, and are the same."""
    run = read_record(path)
    notes = run.notes()
    findings = [*_of_ranks(run, notes), *_of_workers(run)]
    # The ranks run one script, so one of them is enough.
    for search in _repeated_states, _repeated_passes, _repeated_orders:
        findings += next(filter(None, (list(search(each)) for each in run.ranks.values())), [])
    if not any(each.cause is Sharing.STEPS for each in findings):
        findings += next(
            filter(None, (list(_repeated_seeds(each, notes)) for each in run.ranks.values())), []
        )
    findings += (AuditFinding(Sharing.INCONCLUSIVE, gap) for gap in _gaps(run))
    for inner in map(audit, run.spawned):
        findings += (replace(each, message=f"in {inner.run}, {each.message}") for each in inner.findings)
        notes += [f"The spawned processes of {inner.run} ({inner.summary}) were searched too.", *inner.notes]
    steps = max(len(np.unique(each.rows["step"])) for each in run.ranks.values())
    workers = sum(len(each.of_kind("worker")) for each in run.ranks.values())
    summary = f"{count(steps, 'step')}, {count(run.world_size, 'rank')}, {count(workers, 'loader worker')}"
    return Audit(str(run.path), summary, tuple(findings), tuple(dict.fromkeys(notes)))


def _gaps(run: RunRecord) -> Iterator[str]:
    if run.missing_ranks:
        yield run.missing_ranks
    if not all(len(each.rows) for each in run.ranks.values()):
        yield f"{run.path} holds no step"
    elif not any(each.rows[seen].any() for each in run.ranks.values() for seen in _SIGNS_OF_A_PASS):
        yield "no model call or backward pass was seen: enter rngparity.record in the thread that trains"
    if lost := sum(each.lost_lines for each in run.ranks.values()):
        yield f"{count(lost, 'line')} of the workers' files cannot be read"


def _starts(rows: Rows, column: int) -> Rows:
    """The state from which each update drew."""
    return np.where(rows["seeded"][:, column], rows["seeded"][:, column], rows["entry"][:, column])


def _draws_its_batch(rows: Rows, column: int) -> Rows:
    """Draws between updates that follow each other. Those of a validation pass or a shuffle stand alone."""
    before = np.pad(rows["used_before_entry"][:, column], 1)
    return before[1:-1] & (before[:-2] | before[2:])  # type: ignore[no-any-return]


def _of_ranks(run: RunRecord, notes: list[str]) -> Iterator[AuditFinding]:
    """Ranks that hold parts of one model have the same batch, and should have the same masks."""
    ranks, length = list(run.ranks), min(len(each.rows) for each in run.ranks.values())
    rows = [each.rows[:length] for each in run.ranks.values()]
    batches = np.array([each["integer_digest"] ^ each["float_digest"] for each in rows])
    for column, mend in _RANK_MENDS.items():
        in_step = "used" if column in (PYTHON, NUMPY) else "used_in_forward"
        draws = [each[in_step][:, column] | _draws_its_batch(each, column) for each in rows]
        starts = np.array([_starts(each, column) for each in rows]) * draws
        name, are_replicas = GENERATOR_NAMES[column], False
        for first, own in enumerate(rows):
            is_shared = (starts[first + 1 :] == starts[first]) & (starts[first] != 0)
            is_fault = is_shared & ((batches[first + 1 :] != batches[first]) | own["is_data_parallel"])
            are_replicas |= is_shared.any()
            if is_fault.any():
                peers = [ranks[first], *(ranks[first + 1 + i] for i in np.flatnonzero(is_fault.any(axis=1)))]
                steps = np.unique(own["step"][is_fault.any(axis=0)]) + run.ranks[ranks[first]].first_step
                message = (
                    f"data-parallel ranks {_listed(peers)} share their masks or noise: {name} has the "
                    f"same state on them in {count(len(steps), 'step')}, from step {steps[0]}"
                )
                if column == PYTHON:  # it mostly makes choices, such as an image size, that ranks must share
                    notes.append(f"The {message}. Unless they are meant to, {mend}.")
                else:
                    yield AuditFinding(Sharing.RANKS, message, mend)
                break
        else:
            if are_replicas:
                notes.append(f"Ranks with the same batch share {name}, as the parts of one model should.")


def _listed(numbers: list[int]) -> str:
    if len(numbers) > 6:
        return f"{', '.join(map(str, numbers[:5]))} and {len(numbers) - 5} more"
    return f"{', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def _repeated_states(rank: RankRecord) -> Iterator[AuditFinding]:
    """Within one step a state may come twice, as when two optimizers' passes are to share their masks."""
    for column, name in enumerate(GENERATOR_NAMES):
        used = np.flatnonzero(rank.rows["used"][:, column] | _draws_its_batch(rank.rows, column))
        steps = rank.rows["step"][used] + rank.first_step
        _, firsts, which = np.unique(_starts(rank.rows, column)[used], return_index=True, return_inverse=True)
        earlier = steps[firsts[which]]
        if not (repeats := np.flatnonzero(earlier < steps)).size:
            continue
        step, origin, repeating = steps[repeats[0]], earlier[repeats[0]], len(np.unique(steps[repeats]))
        message = (
            f"step {step} repeats the random numbers of step {origin}: {name} has the same state "
            f"on entry. In all, {repeating:,} of {count(len(np.unique(steps)), 'step')} repeat another"
        )
        message += _where_seeded(rank, "torch" if column == CUDA else list(GENERATORS)[column])
        mend = "give rngparity.keyed the step among its integers" if column == KEY else _RESEED_MEND
        is_next_use = np.searchsorted(steps, origin, "right") == np.searchsorted(steps, step)
        yield AuditFinding(Sharing.STEPS if is_next_use else Sharing.EPOCHS, message, mend)


def _where_seeded(rank: RankRecord, generator: str) -> str:
    places = [each["place"] for each in rank.of_kind("reseed") if each.get("generator", "torch") == generator]
    seeder = _SEEDERS.get(generator)
    return f". {seeder} is called during training at {', '.join(places)}" if places and seeder else ""


def _repeated_seeds(rank: RankRecord, notes: list[str]) -> Iterator[AuditFinding]:
    """Batches that follow one seed, where no step's state on entry shows it."""
    found: dict[str, bool] = defaultdict(bool)  # whether each is certain
    for event in rank.of_kind("same_seed"):
        name, step = GENERATORS.get(event["generator"], event["generator"]), event["step"] + rank.first_step
        message = f"in step {step}, a batch follows the same seed of {name} as the one before"
        found[message + _where_seeded(rank, event["generator"])] |= event["is_certain"]
    datasets = {epoch["iterator"]: epoch["dataset"] for epoch in rank.of_kind("epoch")}
    for event in rank.of_kind("worker_same_seed"):
        if dataset := datasets.get(event["iterator"]):
            name = GENERATORS.get(event["generator"], event["generator"])
            found[f"in the workers of {dataset}, each batch gives {name} the same seed"] |= event[
                "is_certain"
            ]
    mend = "seed once before training, or from the step and the sample"
    for message, is_certain in found.items():
        if is_certain:
            yield AuditFinding(Sharing.STEPS, message, mend)
        else:
            notes.append(f"{message[0].upper()}{message[1:]}. If that seed makes the batch's noise, {mend}.")


def _repeated_passes(rank: RankRecord) -> Iterator[AuditFinding]:
    if (steps := np.unique(rank.rows["step"][rank.rows["repeats_a_pass"]]) + rank.first_step).size:
        message = f"micro-batches share their masks in {count(len(steps), 'step')}, from step {steps[0]}"
        mend = "seed, or enter rngparity.keyed, once for all of a step's micro-batches, or give it their rows"
        yield AuditFinding(Sharing.STEPS, message, mend)


def _repeated_orders(rank: RankRecord) -> Iterator[AuditFinding]:
    began: dict[tuple[str, int], int] = {}
    for epoch in rank.of_kind("epoch"):
        step = epoch["step"] + rank.first_step
        if (
            epoch["order"] is not None
            and (first := began.setdefault((epoch["dataset"], epoch["order"]), step)) < step
        ):
            message = (
                f"the epochs from steps {first} and {step} shuffle {epoch['dataset']} into the same order"
            )
            mend = (
                "call sampler.set_epoch(epoch) before each epoch" if epoch["is_distributed"] else _RESEED_MEND
            )
            yield AuditFinding(Sharing.EPOCHS, message, mend)
            return


class _LoaderWorker(NamedTuple):
    """`step` is the first of its epoch, or None if it fed no training."""

    rank: int
    event: Event
    has_drawn: bool
    step: int | None


def _of_workers(run: RunRecord) -> Iterator[AuditFinding]:
    """One finding for each dataset, generator and way of sharing."""
    groups: dict[tuple[str, str, str], list[_LoaderWorker]] = defaultdict(list)
    for rank in run.ranks.values():
        epochs = {epoch["iterator"]: epoch["step"] for epoch in rank.of_kind("epoch")}
        draws = rank.of_kind("worker_draws")
        used = {(each["iterator"], each["worker"], str(name)) for each in draws for name in each["used"]}
        for worker in sorted(rank.of_kind("worker"), key=lambda each: (each["iterator"], each["worker"])):
            for name, state in worker["states"].items():
                is_used = (worker["iterator"], worker["worker"], name) in used
                groups[worker["dataset"], name, str(state)].append(
                    _LoaderWorker(rank.rank, worker, is_used, epochs.get(worker["iterator"]))
                )
    found: dict[tuple[str, str, str], AuditFinding] = {}
    for (dataset, name, _), members in groups.items():
        for way, finding in _shared_by_workers(dataset, name, members):
            found.setdefault((dataset, name, way), finding)
    yield from found.values()


def _shared_by_workers(
    dataset: str, generator: str, members: list[_LoaderWorker]
) -> Iterator[tuple[str, AuditFinding]]:
    """`members` began with one state."""
    name = GENERATORS.get(generator, generator)
    siblings: dict[tuple[int, int], list[int]] = defaultdict(list)
    for rank, worker, is_used, _ in members:
        # Torch seeds the global ones for each worker, so only a fault makes them equal, drawn from or not.
        if is_used or generator in GENERATORS:
            siblings[rank, worker["iterator"]].append(worker["worker"])
    if workers := next((each for each in siblings.values() if len(each) > 1), None):
        message = (
            f"workers {_listed(workers)} of the loader of {dataset} share a seed: {name} starts alike in them"
        )
        yield "workers", AuditFinding(Sharing.WORKERS, message, _WORKER_MEND)
    training = [(rank, step) for rank, _, is_used, step in members if is_used and step is not None]
    if len(ranks := sorted({rank for rank, _ in training})) > 1:
        message = f"the workers of {dataset} on ranks {_listed(ranks)} share a seed: {name} starts alike"
        mend = "give each rank's DataLoader generator=torch.Generator().manual_seed(seed + rank), and "
        yield "ranks", AuditFinding(Sharing.WORKERS, message, mend + _WORKER_MEND)
    if len(steps := sorted({step for rank, step in training if rank == training[0][0]})) > 1:
        message = (
            f"the workers that load {dataset} start {name} alike in the epochs from steps {_listed(steps)}"
        )
        yield "epochs", AuditFinding(Sharing.EPOCHS, message, f"{_WORKER_MEND}, and seed the run only once")

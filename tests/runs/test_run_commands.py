"""`rngparity record`, `diff` and `audit`, on scripts that know nothing of them."""

import json
import multiprocessing
import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from training_runs import Run, setting, verdict

import rngparity
from rngparity import cli
from rngparity.runs.format.rows import ROW

SCRIPT = """
import os, resource, signal, sys
assert not {"torch", "numpy"} & set(sys.modules), "the script could no longer set their environment"
import torch

rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
if "--disk" in sys.argv:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[-1]),) * 2)
for step in range(6):
    optimizer.zero_grad()
    model(torch.full((4, 8), step + rank / 2)).square().mean().backward()
    if step == 4 and "--killed" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
print(__name__, sys.argv, torch.rand(1).item())
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
sys.exit(7 if "--disk" in sys.argv else 0)
"""


def python(*words, cwd):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory. A script that runs in this process finds it as a new one would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


@pytest.mark.rest
def test_a_killed_run_and_a_full_disk(folder):
    record = "-m", "rngparity", "record", "-o"
    assert python(*record, "killed", "train.py", "--killed", cwd=folder).returncode == -signal.SIGKILL
    room = str(3 * ROW.itemsize + 100)
    full = python(*record, "full", "train.py", "-o", "--disk", room, cwd=folder)
    assert full.returncode == 7 and full.stdout.startswith(f"__main__ ['train.py', '-o', '--disk', '{room}']")
    assert "recording has stopped, and the run goes on" in full.stderr
    difference = rngparity.diff("killed", "full")
    assert (difference.cause, difference.compared) == ("inconclusive", (0, 2))
    assert "killed ends after 4 updates" in str(difference)


def test_a_script_that_lightning_stopped_on_a_signal_broke_off(folder):
    stopped = 'if step == 4: raise type("SIGTERMException", (SystemExit,), {})\n    optimizer.step()'
    source = SCRIPT.replace("assert not", "not")
    for name, text in ("whole", source), ("stopped", source.replace("optimizer.step()", stopped)):
        (folder / "train.py").write_text(text)
        assert cli.main(["record", "-o", name, "train.py"]) == 0
    assert rngparity.diff("whole", "stopped").cause == "inconclusive"


def test_two_ranks_under_torchrun(folder, capsys):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
        "--nproc-per-node",
        2,
    )
    run = python(*launch, "-m", "rngparity", "record", "-o", "ddp", "train.py", cwd=folder)
    assert run.returncode == 0, run.stderr
    assert cli.main(["audit", "ddp", "--json", "audit.json"]) == 1
    assert "ranks 0 and 1 share their masks" in capsys.readouterr().out
    assert [each["cause"] for each in json.loads((folder / "audit.json").read_text())["findings"]] == [
        "ranks"
    ]
    assert verdict("ddp", "ddp") == ("identical", None)


SPAWNING = """
import sys, torch

def train(rank, stray):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if stray:
        model = torch.compile(model, backend="eager")
    for step in range(4):
        loss = model(torch.full((4, 8), step + rank / 2)).square().mean()
        (loss * (2 if (stray, rank, step) == (True, 1, 2) else 1)).backward()
        optimizer.step()

if __name__ == "__main__":
    if "fork" in sys.argv:
        torch.multiprocessing.start_processes(train, ("stray" in sys.argv,), 2, start_method="fork")
    else:
        torch.multiprocessing.spawn(train, args=(False,), nprocs=2)
"""


@pytest.mark.rest
def test_spawned_ranks_are_recorded(folder):
    (folder / "job.py").write_text(SPAWNING)
    for name, words in ("a", []), ("b", ["fork", "stray"]):
        run = python("-m", "rngparity", "record", "-o", name, "job.py", *words, cwd=folder)
        assert run.returncode == 0 and "rngparity" not in run.stderr, run.stderr
    assert [finding.cause for finding in rngparity.audit("a").findings] == ["ranks"]
    difference = rngparity.diff("a", "b")
    assert (difference.cause, difference.step, difference.rank) == ("values", 2, 1)
    checked = python("-m", *shlex.split(difference.command), cwd=folder)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert len(list(folder.glob("b-step-2/*/*.pt"))) == 2


def forked(target):
    def on_one_thread(rank):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        target()

    torch.multiprocessing.start_processes(on_one_thread, start_method="fork")


@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's threads for the GPU forbid a fork")
def test_spawning_that_is_not_the_one_run(plain, tmp_path):
    """In a new process, since an earlier test's fake devices may have given autograd such threads too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(fork_beside_the_run, plain, tmp_path).result()


def fork_beside_the_run(plain, tmp_path):
    with rngparity.record(tmp_path / "helped"):
        forked(lambda: None)
        forked(lambda: Run().record(tmp_path / "own", 2))
        Run().train()
    assert verdict(plain, tmp_path / "helped") == ("identical", None)
    assert rngparity.diff(plain, tmp_path / "own").compared == (0, 1)
    assert not rngparity.audit(tmp_path / "helped").notes

    with rngparity.record(tmp_path / "both"):
        forked(Run().train)
        Run().train()
    assert verdict(plain, tmp_path / "both") == ("inconclusive", None)
    assert verdict(tmp_path / "both", tmp_path / "both") == ("identical", None)
    assert rngparity.audit(tmp_path / "both").ok

    with rngparity.record(tmp_path / "faulty child"):
        forked(lambda: Run().train(at=dict.fromkeys([3, 4], lambda _: torch.manual_seed(1))))
        Run().train()
    Run().record(tmp_path / "both" / "rank-0-of-1.spawn-1-step-3")
    difference = rngparity.diff(tmp_path / "both", tmp_path / "faulty child")
    assert (difference.cause, difference.step) == ("generator", 3) and "spawn-1" in str(difference)
    assert [finding.cause for finding in rngparity.audit(tmp_path / "faulty child").findings] == ["steps"]

    with rngparity.record(tmp_path / "twice"):
        forked(Run().train)
        forked(Run().train)
    with pytest.raises(rngparity.UsageError, match=r"several runs: name one of .*spawn-1, .*spawn-2"):
        rngparity.diff(plain, tmp_path / "twice")


def test_the_rank_that_parts_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, fault in ("0", setting("gain", 2)), ("1", lambda run: torch.rand(1)):
        monkeypatch.setenv("RANK", rank)
        Run().record(tmp_path / "a")
        Run().record(tmp_path / "b", at={3: fault})
    difference = rngparity.diff(tmp_path / "a", tmp_path / "b")
    assert (difference.cause, difference.step, difference.rank) == ("generator", 3, 1)


DROPPED_DRAW = """
import sys, torch

class Model(torch.nn.Linear):
    def forward(self, x):
        if len(x) == 5:
            torch.rand_like(x)
        return super().forward(x) * torch.rand_like(x)

torch.manual_seed(0)
model = Model(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if len(sys.argv) > 1:
    model = torch.compile(model, backend="aot_eager", dynamic=False)
for rows in 4, 4, 5, 4:
    model(torch.ones(rows, 8)).mean().backward()
    optimizer.step()
print("the end")
"""


def test_the_printed_command_names_the_draw(folder, capsys):
    (folder / "my train.py").write_text(DROPPED_DRAW)
    assert cli.main(["record", "-o", "eager", "my train.py"]) == 0
    assert cli.main(["record", "-o", "compiled", "my train.py", "$(it's compiled)"]) == 0
    assert not list(folder.glob("*/*.pt"))
    assert cli.main(["diff", "compiled", "eager", "--json", "d.json", "--html", "d.html"]) == 1
    result = json.loads((folder / "d.json").read_text())
    assert (result["cause"], result["step"]) == ("streams", 2) and "step 2" in (folder / "d.html").read_text()
    capsys.readouterr()

    name, *words = shlex.split(result["command"])
    assert (name, words[-1]) == ("rngparity", "$(it's compiled)") and cli.main(words) == 1
    printed = capsys.readouterr().out
    assert "my train.py:7" in printed and "cause: dropped" in printed and "the end" not in printed
    (file,) = folder.glob("compiled-step-2/*.pt")
    saved = torch.load(file, weights_only=True)
    assert saved["batch"][0].shape == (5, 8) and len(saved["weights"]) == 2
    rngparity.set_state(saved["generators"])


@pytest.mark.parametrize(
    ("source", "status", "printed"),
    [
        ("import sys; sys.exit('no data')", 1, "no data"),
        ("import rngparity; rngparity.guard('a')", 1, "Traceback"),
        ("raise KeyboardInterrupt", 130, "interrupted"),
    ],
)
def test_the_status_is_the_scripts(folder, capsys, source, status, printed):
    (folder / "job.py").write_text(source)
    assert cli.main(["record", "-o", "a", "job.py"]) == cli.main(["record", "-o", "b", "-m", "job"]) == status
    assert capsys.readouterr().err.count(printed) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("record train.py", "required: -o"),
        ("record -o new", "name a script"),
        ("record -o new missing.py", "there is no file missing.py"),
        ("record -o old train.py", "holds a record already"),
        ("diff old new", "new does not exist"),
        ("diff old old --json old/rank-0-of-1.jsonl", "would be a file of the record"),
        ("diff old old --json same --html same", "one would overwrite the other"),
        ("audit train.py", "is a file"),
    ],
)
def test_misuse(folder, capsys, words, message):
    Run().record("old", 1)
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err and not (folder / "new").exists()
    assert cli.main(["diff", "old", "old"]) == cli.main(["audit", "old"]) == 0


def test_the_rank_that_broke_off_first_names_the_step(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, step in ("0", 4), ("1", 3):
        monkeypatch.setenv("RANK", rank)
        Run().record(tmp_path / "whole")
        with pytest.raises(ZeroDivisionError):
            Run().record(tmp_path / "failed", at={step: lambda _: 1 / 0})
    difference = rngparity.diff(tmp_path / "whole", tmp_path / "failed")
    assert (difference.step, difference.rank, difference.compared) == (3, 1, (0, 2))

"""Executors examined in another process: under a timeout, and on the simulated device."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import rngparity
from rngparity.checking.remote import simulated_worker

X = torch.linspace(1, 2, 4).reshape(2, 2)


def noisy(x):
    return x * torch.rand_like(x)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_segfault_is_that_executors_error():
    executors = [rngparity.Executor("segfault", lambda fn: lambda x: ctypes.string_at(0)), "dynamo"]
    report = rngparity.check(noisy, X, executors=executors, properties=["replay"], timeout=600)
    assert (report.status("segfault", "replay"), report.status("dynamo", "replay")) == ("error", "pass")
    assert "SIGSEGV" in str(report)


@pytest.mark.rest
def test_a_hang_is_an_error_and_leaves_no_process(tmp_path):
    def hang(fn):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)

    report = rngparity.check(noisy, X, executors=[rngparity.Executor("hang", hang)], timeout=10)
    assert report.status("hang", "replay") == "error"
    assert "timed out after 10 s" in str(report)
    pids = (tmp_path / "pids").read_text().split()
    assert str(os.getpid()) not in pids
    for _ in range(100):  # the kernel takes a moment to end the worker's own child
        time.sleep(0.1 * any(map(is_running, pids)))
    assert not any(map(is_running, pids))


def test_what_cannot_be_sent_is_an_error_that_says_so():
    lock = threading.Lock()
    report = rngparity.check(lambda x: noisy(x) if lock else x, X, executors=["dynamo"], timeout=600)
    assert "cannot be pickled" in report.outcome("dynamo", "replay").reasons[0]


def as_reported(a):
    import thunder

    b, c, d = (thunder.torch.uniform_like(a, device=a.device, dtype=a.dtype) for _ in range(3))
    return (a * b + c) * d


def with_rand_like(a):
    b, c, d = (torch.rand_like(a) for _ in range(3))
    return (a * b + c) * d


def swapped(a):
    b, c, d = (rngparity.uniform_like(a, device=a.device, dtype=a.dtype) for _ in range(3))
    return d * (a * b + c)


@pytest.mark.needs("nvfuser")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU needs no worker")
@pytest.mark.rest
def test_scaled_noise_under_nvfuser_on_the_simulated_device():
    def check(fn):
        return rngparity.check(fn, X, executors=["nvfuser"], properties=["requires_grad", "segmentation"])

    assert check(as_reported).status("nvfuser", "requires_grad") == "pass"
    worker = simulated_worker()

    report = check(with_rand_like)
    (finding,) = report.findings
    assert (finding.property, finding.cause) == ("requires_grad", "reordered")
    assert {draw.line for draw in finding.draws} == {with_rand_like.__code__.co_firstlineno + 1}
    assert finding.message.startswith("nvfuser (simulated H100): requires_grad changes the random numbers")
    assert report.status("nvfuser", "segmentation") == "skipped"

    cuts = check(swapped).outcome("nvfuser", "segmentation").findings[0].segments
    assert [sum(map(len, fusions)) for fusions in cuts.values()] == [1, 2]

    assert simulated_worker() is worker
    assert not torch.cuda.is_available()


@pytest.mark.needs("thunder")
@pytest.mark.parametrize("executor", ["eager", "aot_eager", "inductor", "thunder", "thunderfx"])
def test_thunders_uniform_like_runs_under_every_executor(executor):
    thunder = pytest.importorskip("thunder")

    def fn(a):
        return a * thunder.torch.uniform_like(a, 1.0, 2.0, device=a.device, dtype=a.dtype)

    report = rngparity.check(fn, X, executors=[executor], properties=["requires_grad"])
    assert report.status(executor, "requires_grad") == "pass", report
    assert [draw.op for draw in report.draws] == ["uniform_like"]

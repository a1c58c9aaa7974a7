"""A worker process, from the caller's side. It calls whatever function it is sent."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from rngparity.errors import RngParityError

START_SECONDS = 600.0
"""For a worker to import torch and the compiler. No part of a job's own timeout."""


class WorkerFailure(RngParityError):
    """The worker died, ran out of time, or could not do the job at all."""


class Worker:
    def __init__(self, *, simulated: bool) -> None:
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the worker)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "rngparity.workers.server",
                    str(theirs.fileno()),
                    *["simulated"] * simulated,
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that its compilers' own children can be ended with it
            )

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and not self._connection.closed and self._process.poll() is None

    def call(self, task: bytes, on_event: Callable[..., None], timeout: float | None) -> Any:
        """Run a pickled function of one argument, `emit`, whose calls arrive at `on_event`.

        The timeout runs from `emit("ready")`. A worker that does not see a task through is ended.
        """
        try:
            self._connection.send((os.getcwd(), list(sys.path), task))
            return self._await_result(on_event, timeout)
        except (EOFError, ConnectionError):
            raise self._death() from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._owner == os.getpid() and not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._log.close()

    def _await_result(self, on_event: Callable[..., None], timeout: float | None) -> Any:
        allowed: float | None = START_SECONDS
        start = time.monotonic()
        while allowed is None or time.monotonic() - start < allowed:
            if not self._connection.poll(0.1):
                if self._process.poll() is not None:  # a child of the worker may still hold the pipe
                    raise EOFError
                continue
            kind, *payload = pickle.loads(self._connection.recv_bytes())
            if kind == "result":
                return payload[0]
            if kind == "failure":
                raise WorkerFailure(payload[0])
            if kind == "ready":
                allowed, start = timeout, time.monotonic()
            else:
                on_event(kind, *payload)
        raise WorkerFailure(f"timed out after {allowed:g} s")

    def _death(self) -> WorkerFailure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.close()
        return WorkerFailure(": ".join([f"the worker process crashed: it died {how}", *last_words]))

"""A worker process, from the caller's side. It calls whatever function it is sent."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from rngparity.core.errors import RngParityError

START_SECONDS = 600.0
"""For a worker to import torch and the compiler. No part of a task's own timeout."""


class WorkerFailure(RngParityError):
    """The worker died, ran out of time, or refused the task."""


class WorkerLost(WorkerFailure):
    """The worker died or ran out of time."""


class Worker:
    """Runs tasks in a process that starts when it is needed, and starts anew once it has ended.

    Attributes:
        starts: How many processes it has had.
    """

    def __init__(self, *, simulated: bool) -> None:
        self.starts = 0
        self._simulated, self._is_closed = simulated, False
        self._process: _Process | None = None
        self._lock = threading.Lock()  # another thread may close it while it starts

    def call(self, task: bytes, on_event: Callable[..., None], timeout: float | None) -> Any:
        """Run a pickled function of one argument, `emit`, whose calls arrive at `on_event`.

        The timeout runs from `emit("ready")`. A process that does not see a task through is ended.

        Raises:
            WorkerFailure: It died, ran out of time, or met one of the errors that are the user's.
            HarnessError: The task raised anything else.
        """
        with self._lock:
            if self._is_closed:
                raise WorkerLost("the worker was closed")
            if self._process is None or not self._process.is_usable:
                self._process = _Process(self._simulated)
                self.starts += 1
        return self._process.call(task, on_event, timeout)

    def stop(self) -> None:
        """End the process. The next task gets a new one."""
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        """End the process, and refuse further tasks."""
        with self._lock:
            self._is_closed = True
            self.stop()


class _Process:
    def __init__(self, simulated: bool) -> None:
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        self._connection, theirs = multiprocessing.Pipe()
        arguments = [str(theirs.fileno()), "simulated" if simulated else "plain"]
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "rngparity.workers.server", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that its compilers' own children can be ended with it
            )

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and not self._connection.closed and self._child.poll() is None

    def call(self, task: bytes, on_event: Callable[..., None], timeout: float | None) -> Any:
        try:
            self._connection.send((os.getcwd(), list(sys.path), task))
            return self._await_result(on_event, timeout)
        except (EOFError, ConnectionError):
            raise self._death() from None
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        if self._owner == os.getpid() and not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._log.close()

    def _await_result(self, on_event: Callable[..., None], timeout: float | None) -> Any:
        allowed: float | None = START_SECONDS
        start = time.monotonic()
        while allowed is None or time.monotonic() - start < allowed:
            if not self._connection.poll(0.1):
                if self._child.poll() is not None:  # a child of the worker may still hold the pipe
                    raise EOFError
                continue
            kind, *payload = pickle.loads(self._connection.recv_bytes())
            if kind == "result":
                return payload[0]
            if kind == "failure":
                raise payload[0]
            if kind == "ready":
                allowed, start = timeout, time.monotonic()
            else:
                on_event(kind, *payload)
        raise WorkerLost(f"timed out after {allowed:g} s")

    def _death(self) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        code = self._child.returncode or 0
        how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.kill()
        return WorkerLost(": ".join([f"the worker process crashed: it died {how}", *last_words]))

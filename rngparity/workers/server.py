"""A worker process, from its own side. Nothing here imports torch: the simulated device must come first."""

import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from rngparity import simulator
from rngparity.core.errors import HarnessError, RngParityError
from rngparity.core.wording import describe
from rngparity.workers.process import WorkerFailure


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Connection, simulated: bool) -> None:
    def emit(*event: Any) -> None:
        connection.send_bytes(pickle.dumps(event))

    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    os.set_inheritable(connection.fileno(), False)
    if simulated:
        simulator.install()
    while True:
        try:
            directory, sys.path[:], task = connection.recv()
        except EOFError:
            os.killpg(0, signal.SIGKILL)
        try:
            os.chdir(directory)
            emit("result", pickle.loads(task)(emit))
        except Exception as error:
            is_users = isinstance(error, RngParityError) and not isinstance(error, HarnessError)
            refusal = WorkerFailure(f"the worker process could not run it: {describe(error)}")
            emit("failure", refusal if is_users else HarnessError.of(error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), simulated=sys.argv[2] == "simulated")

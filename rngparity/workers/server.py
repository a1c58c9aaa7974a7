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
from rngparity.reporting.wording import describe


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
            emit("failure", f"the worker process could not run it: {describe(error)}")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), simulated="simulated" in sys.argv[2:])

"""Compare the simulated device with a real GPU: `rngparity verify-gpu`.

`cases` lists what runs, `measuring` runs it in a process for each device, and `comparing` judges it.
"""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from rngparity import simulator
from rngparity.core.errors import ExecutorUnavailable
from rngparity.verification import measuring
from rngparity.verification.comparing import Verification, compare

__all__ = ["Verification", "verify"]


def verify(*, real_gpu: bool = True) -> Verification:
    """Without `real_gpu` the simulated device stands on both sides, and the result says so."""
    if real_gpu:
        measuring.require_gpu()
    if reason := simulator.unavailable_reason():
        raise ExecutorUnavailable(reason)
    if not (find_spec("nvfuser_direct") and find_spec("thunder")):
        raise ExecutorUnavailable("verify-gpu needs nvFuser and Thunder: pip install 'rngparity[nvfuser]'")
    with ThreadPoolExecutor() as threads:
        reference = threads.submit(measuring.measure, simulated=not real_gpu, check_guard=True)
        simulated = threads.submit(measuring.measure, simulated=True, check_guard=False)
    return compare(reference.result(), simulated.result())

"""What each process of tests/ranks runs."""

import os
import traceback
from datetime import timedelta

import cloudpickle

RANKS = 4


def join(rank, file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch

    torch.set_num_threads(1)
    store = torch.distributed.FileStore(file, RANKS)
    timeout = timedelta(seconds=240)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)


def run(pickled):
    import torch

    test, arguments = cloudpickle.loads(pickled)
    torch.manual_seed(0)
    torch._dynamo.reset()
    try:
        test(**arguments)
    except BaseException:  # pytest's own failures are not Exceptions
        return traceback.format_exc()

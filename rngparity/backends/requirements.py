"""What the built-in executors need. Each function says what is missing and how to get it, or None."""

import shutil
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from rngparity import simulator
from rngparity.core.wording import describe


def has_gpu() -> bool:
    """True on the simulated device too."""
    return torch.cuda.is_available()


def real_gpu() -> str | None:
    return None if has_gpu() and not simulator.is_installed() else "it needs a real CUDA GPU"


def cuda_device() -> str | None:
    if has_gpu() or (reason := simulator.unavailable_reason()) is None:
        return None
    return f"there is no GPU, and the simulated device cannot run: {reason}"


def triton() -> str | None:
    return None if find_spec("triton") else "Inductor needs Triton on CUDA: pip install triton"


def cpp_compiler() -> str | None:
    from torch._inductor import config

    if any(shutil.which(name) for name in config.cpp.cxx if name):
        return None
    return "Inductor needs a C++ compiler: install g++, or name one in CXX"


@cache
def thunder() -> str | None:
    install = "pip install 'rngparity[thunder]'"
    if find_spec("thunder") is None:
        return f"Thunder is not installed: {install}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its own optional executors
            import_module("thunder")
    except Exception as error:
        return f"Thunder fails to import under torch {torch.__version__} ({describe(error)}): {install}"
    return None


def nvfuser() -> str | None:
    if find_spec("nvfuser_direct") is None:
        return "nvFuser is not installed: pip install 'rngparity[nvfuser]', under Python 3.10 or 3.12"
    return cuda_device()

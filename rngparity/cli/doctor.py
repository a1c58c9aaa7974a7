"""Show the versions, the GPU, and which executors work."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

from rngparity.cli.common import CLEAN, FINDINGS
from rngparity.core.verdicts import Status

_TRIED_ON_CUDA = ("inductor",)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="only look for each executor, and compile nothing")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rngparity.backends.registry import BUILT_IN, unavailable_reason
    from rngparity.compat.versions import PACKAGES, installed_versions

    def show(name: str, text: object) -> None:
        print(f"{name:<18} {text}", flush=True)

    show("rngparity", f"{version('rngparity')} in {Path(__file__).parents[1]}")
    show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        show(package, installed_versions().get(package, "not installed"))
    show("GPU", _device())
    print()
    failures = 0
    for name in *BUILT_IN, *(f"{name}+cuda" for name in BUILT_IN if name in _TRIED_ON_CUDA):
        if reason := unavailable_reason(name):
            show(name, f"unavailable: {reason}")
        elif options.quick or not BUILT_IN[name.removesuffix("+cuda")].listed:
            show(name, "available")
        else:
            failure = _failure(name)
            failures += failure is not None
            show(name, "works" if failure is None else f"FAILS: {failure}")
    return FINDINGS if failures else CLEAN


def _device() -> str:
    import torch

    from rngparity import simulator
    from rngparity.backends.requirements import real_gpu

    if real_gpu() is None:
        return f"{torch.cuda.get_device_name()} (real)"
    if reason := simulator.unavailable_reason():
        return f"none, and none can be simulated: {reason}"
    return f"none; nvFuser and the +cuda executors run on a {simulator.DEVICE_NAME}"


def _failure(executor: str) -> str | None:
    """Why a program with one draw does not compile and replay."""
    from rngparity import check
    from rngparity.programs import Program, Step

    noisy = Program([(8, 16)], [Step("uniform", (0,)), Step("mul", (0, 1)), Step("mul", (0, 2))], [3])
    report = check(noisy.fn, noisy.args, executors=[executor], properties=["replay"], try_mends=False)
    outcome = report.outcome(executor, "replay")
    if outcome.status is Status.PASS:
        return None
    return (*outcome.reasons, *(finding.headline for finding in outcome.findings))[0]

"""From the step to the line: saving one step in full, and giving its model calls to `check`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rngparity.checking import check
from rngparity.core.trees import map_tensors, tensors_of
from rngparity.core.wording import describe
from rngparity.generators.saving import get_state
from rngparity.report.report import Report
from rngparity.runs.capture.recorder import ModelCall
from rngparity.runs.format.files import RecordWriter, log


def save_call(call: ModelCall, writer: RecordWriter, name: str, private: Sequence[object]) -> None:
    """Weights, batch and generator states, in a file that `torch.load(weights_only=True)` reads."""
    weights = call.callee.state_dict() if isinstance(call.callee, nn.Module) else {}
    batch = [tensor.detach().clone() for tensor in tensors_of((call.args, call.kwargs))]
    path = writer.path.with_suffix(f".{name}.pt")
    try:
        with path.open("xb") as file:
            torch.save({"weights": weights, "batch": batch, "generators": get_state(private)}, file)
    except (OSError, RuntimeError) as error:
        log.warning("rngparity: cannot write %s (%s).", path, describe(error))


def check_call(call: ModelCall) -> Report:
    """The call as the run makes it, against the same call in eager."""
    program: Callable[..., Any] = call.compiled() if call.compiled else call.callee
    if isinstance(program, nn.parallel.DistributedDataParallel):  # its backward would wait for other ranks
        program = program.module
    args, kwargs = map_tensors(
        lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), (call.args, call.kwargs)
    )
    report = check(program, args, kwargs, executors=["as_compiled"], require_eager=True)
    named = getattr(call.callee, "_orig_mod", call.callee)
    return replace(report, program=getattr(named, "__name__", type(named).__name__))

"""Read the segments that nvFuser really made.

nvFuser's Python API has no object for them, so this file reads the text that its executor cache prints
on request: the scheduled IR and the CUDA source. Those formats are private to nvFuser, and known only here.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from rngparity.compat.patches import patched
from rngparity.core.errors import HarnessError
from rngparity.core.evidence import Segment


class SegmentsUnreadable(HarnessError):
    """nvFuser ran a fusion, and described it in a way that this file does not understand."""


@contextmanager
def recording_segments() -> Iterator[list[tuple[Segment, ...]]]:
    """Yield a list that gets the segments, in launch order, of each fusion executed inside the block.

    It sees every thread, and so the backward pass too. Blocks may nest.
    """
    from nvfuser_direct import FusionDefinition

    recorded: list[tuple[Segment, ...]] = []

    def execute_and_record(execute: Any, definition: Any, inputs: Iterable[Any], **options: Any) -> Any:
        inputs = list(inputs)
        outputs = execute(definition, inputs, **options)
        recorded.append(_segments_just_run(definition, inputs, options.get("device")))
        return outputs

    with patched(FusionDefinition, "execute", execute_and_record, all_threads=True):
        yield recorded


# A kernel's name holds its scheduler, the segmentation that it belongs to, and its group in that.
_KERNEL = re.compile(r"\bnvfuser_([a-z_]+)_f\d+_c\d+_r\d+_g(\d+)\(")
_GROUP = re.compile(r"^g\{\((\w+)\)\ngroup id: (\d+)\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_GROUP_LABEL = re.compile(r"^  (\w+\{[\d, ]*\})$", re.MULTILINE)
_EDGE = re.compile(r"^  e\{ (\w+\{[\d, ]*\}) -> (\w+\{[\d, ]*\})", re.MULTILINE)
_DRAW = re.compile(r"= rng_\w+\(")
_OP = re.compile(r"^ +(?:= (?:([A-Za-z_][\w.]*) ?\(|(-)T\d)|([-+*/%<>=!&|^]{1,2})(?<! =) )", re.MULTILINE)
_DEFINED_TENSOR = re.compile(r"^T\d+_\w+\[.*", re.MULTILINE)
_AXIS = re.compile(r"[\[ ]([ir])S\d+\{")  # iterated or reduced; broadcast axes do not count
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "<": "lt", ">": "gt"}

# Printing the IR takes milliseconds, while the CUDA source is stored, and tells segmentations apart.
_known: WeakKeyDictionary[Any, dict[str, tuple[Segment, ...]]] = WeakKeyDictionary()


def _segments_just_run(definition: Any, inputs: list[Any], device: Any) -> tuple[Segment, ...]:
    cache = definition.fec
    # The very inputs and device of the call: others would make nvFuser segment again.
    code = cache.get_cuda_kernel(inputs, device=definition._get_device_index(device))
    known = _known.setdefault(definition, {})
    if not code or code not in known:
        known[code] = read_segments(code, cache.get_most_recent_scheduled_ir(), cache.fusion().print_math())
    return known[code]


def read_segments(code: str, scheduled_ir: str, math: str) -> tuple[Segment, ...]:
    """Parse a fusion's CUDA source, its scheduled IR and its unscheduled IR, which must agree."""
    kernels = {int(group): scheduler for scheduler, group in _KERNEL.findall(code)}
    _require(len(kernels) == code.count("__global__"), "a kernel's name does not give its scheduler")
    _, segmented, rest = scheduled_ir.partition("Segmented_Fusion{")
    if segmented:
        segments = _read_groups(rest.partition("} //Segmented_Fusion")[0], kernels)
    else:
        _require(len(kernels) <= 1, "there are several kernels and no list of segments")
        scheduler = next(iter(kernels.values()), "expr_eval")
        segments = (Segment(scheduler, len(_DRAW.findall(scheduled_ir)), _ops(math), _reductions(math)),)
    counted = any(segment.draws for segment in segments)
    _require(counted == ("philox(" in code), "the kernels and the IR disagree on whether there is a draw")
    return segments


def _read_groups(dump: str, kernels: dict[int, str]) -> tuple[Segment, ...]:
    groups, labels = _GROUP.findall(dump), _GROUP_LABEL.findall(dump)
    _require(len(groups) == len(set(labels)) > 1, "the list of segments does not match their details")
    segments = {
        int(group): Segment(scheduler, len(_DRAW.findall(body)), _ops(body), _reductions(body))
        for scheduler, group, body in groups
    }
    compiled = {group: each.scheduler for group, each in segments.items() if each.scheduler != "expr_eval"}
    _require(compiled == kernels, "the segments do not match the kernels")
    group_of = dict(zip(labels, segments, strict=True))
    edges = [(group_of[producer], group_of[consumer]) for producer, consumer in _EDGE.findall(dump)]
    _require(len(edges) == dump.count(" e{ "), "an edge between segments is unreadable")
    return tuple(segments[group] for group in _launch_order(sorted(segments), edges))


def _launch_order(groups: list[int], edges: list[tuple[int, int]]) -> list[int]:
    """The dump has another order than the launches, which are breadth first from the lowest group ids."""
    waiting = Counter(consumer for _, consumer in edges)
    order = [group for group in groups if not waiting[group]]
    for group in order:  # grows as groups become ready
        for producer, consumer in edges:
            if producer == group:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    order.append(consumer)
    _require(len(order) == len(groups), "the segments form a cycle")
    return order


def _ops(ir: str) -> tuple[str, ...]:
    return tuple(
        name or ("neg" if minus else _OPERATORS.get(operator, operator))
        for name, minus, operator in _OP.findall(ir)
    )


def _reductions(ir: str) -> tuple[str, ...]:
    tensors = map(_AXIS.findall, _DEFINED_TENSOR.findall(ir))
    return tuple(sorted({"inner" if axes[-1] == "r" else "outer" for axes in tensors if "r" in axes}))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SegmentsUnreadable(
            f"cannot read nvFuser's segments: {otherwise}. The formats known are those of nvFuser 0.2.36, "
            "with NVFUSER_ENABLE unset."
        )

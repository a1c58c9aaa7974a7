"""Runs side by side: their segments, and the stream that each draw got."""

from collections.abc import Sequence
from itertools import zip_longest

from rngparity.fuzzing.decoding import Assignment
from rngparity.fuzzing.observing import Observed
from rngparity.programs import Program


def described(program: Program) -> str:
    trained = [program.name(value) for value, given in enumerate(program.inputs) if given.requires_grad]
    parts = [
        f"returning {', '.join(map(program.name, program.outputs))}",
        *[f"{', '.join(trained)} with grad"] * bool(trained),
        *[f"cut after {', '.join(map(program.name, program.cuts))}"] * bool(program.cuts),
    ]
    return "; ".join(parts)


def side_by_side(runs: Sequence[tuple[str, Observed, Assignment | None]], *, in_launch_order: bool) -> str:
    """`in_launch_order`: nvFuser numbered the draws as it launched them, which tells each one's segment."""
    program = runs[0][1].program
    rows = [["", *(title for title, _, _ in runs)]]
    columns = [_segments(run, streams if in_launch_order else None) for _, run, streams in runs]
    for number, segments in enumerate(zip_longest(*columns, fillvalue=""), start=1):
        rows.append([f"segment {number}", *segments])
    for draw in program.draws:
        cells = ("not decoded" if s is None else s[draw].label if draw in s else "unused" for _, _, s in runs)
        rows.append([f"{program.name(draw)} {program.numbered_steps[draw].op}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _segments(run: Observed, streams: Assignment | None) -> list[str]:
    cells, offset = [], 0
    for segment in (segment for fusion in run.cuts for segment in fusion):
        places = range(offset, offset := offset + segment.draws)
        names = [run.program.name(draw) for draw, stream in (streams or {}).items() if stream.place in places]
        cells.append(str(segment) + f": {', '.join(names)}" * bool(names))
    return cells

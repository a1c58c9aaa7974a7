"""A report as HTML with no script and nothing to fetch: a whole page, or a part for a notebook.

Each finding has a picture: its draws in the middle, and on each side the streams that they got.
"""

import linecache
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from rngparity.core.draws import Draw
from rngparity.report import accuracy, as_text
from rngparity.report.findings import CAUSES, Finding, ReceivedStream
from rngparity.report.results import CheckResults

MAX_DRAWS_PICTURED = 16


@dataclass(frozen=True)
class Picture:
    """The layout of a finding's picture.

    Attributes:
        sides: One or two titles, each with its streams in the generator's order, so that lines cross where
            draws swap. Beside each stream are the rows of the draws that got it.
    """

    draws: tuple[Draw, ...]
    sides: list[tuple[str, list[tuple[ReceivedStream, list[int]]]]]
    left_out: int


def picture_of(finding: Finding) -> Picture:
    draws = finding.draws[:MAX_DRAWS_PICTURED]
    fates = finding.fates[: len(draws)] or ((finding.cause,),) * len(draws)
    sides = []
    for column in zip(*fates, strict=False):
        rows: dict[tuple[ReceivedStream, int | None], list[int]] = {}
        for row, fate in enumerate(column):
            stream = fate if isinstance(fate, ReceivedStream) else ReceivedStream(finding.executor, fate)
            # Only numbered streams are shared: two draws with "other numbers" do not have the same ones.
            rows.setdefault((stream, row if stream.number is None else None), []).append(row)
        streams = [(stream, got) for (stream, _), got in rows.items()]
        numbered = [each for each in streams if each[0].number is not None]
        in_turn = iter(sorted(numbered, key=lambda each: each[0].number or 0))
        sides.append((streams[0][0].side, [s if s[0].number is None else next(in_turn) for s in streams]))
    return Picture(draws, sides, len(finding.draws) - len(draws))


def source_of(draw: Draw) -> str:
    return linecache.getline(draw.file, draw.line).strip()


def template_environment() -> Environment:
    return Environment(
        loader=PackageLoader(str(__package__)),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def as_html(report: CheckResults, *, whole_page: bool = True) -> str:
    environment = template_environment()
    environment.globals.update(text=as_text, accuracy=accuracy, causes=CAUSES)
    environment.globals.update(picture_of=picture_of, source_of=source_of)
    template = environment.get_template("page.html" if whole_page else "report.html")
    return template.render(report=report, title=as_text.title(report), body="report.html")

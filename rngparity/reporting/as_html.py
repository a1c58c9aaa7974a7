"""A report as HTML with no script and nothing to fetch: a whole page, or a part for a notebook."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rngparity.reporting import accuracy, picture, text
from rngparity.reporting.findings import CAUSES
from rngparity.reporting.report import Report


def as_html(report: Report, *, whole_page: bool = True) -> str:
    environment = Environment(
        loader=PackageLoader("rngparity.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, accuracy=accuracy, picture=picture, causes=CAUSES)
    return environment.get_template("page.html" if whole_page else "report.html").render(report=report)

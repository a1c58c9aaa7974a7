"""A report as one self-contained HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rngparity.reporting import accuracy, text
from rngparity.reporting.report import Report


def as_html(report: Report) -> str:
    loader = PackageLoader("rngparity.reporting", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html").render(report=report, text=text, accuracy=accuracy)

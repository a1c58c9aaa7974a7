"""What `check` returns."""

from dataclasses import replace
from os import PathLike

from rngparity.compat.released import moved_names
from rngparity.report.accepted import read_accepted
from rngparity.report.as_html import as_html
from rngparity.report.as_json import as_json
from rngparity.report.as_text import as_text
from rngparity.report.results import CheckResults

__getattr__ = moved_names(__name__)


class Report(CheckResults):
    """The results of a check, as text, JSON or HTML."""

    def accepting(self, path: str | PathLike[str]) -> "Report":
        """A copy whose `ok` overlooks the findings and crashes that a TOML file lists."""
        entries = read_accepted(path, (*self.properties, *self.other_properties))
        return replace(self, accepted=(*self.accepted, *entries))

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__

    def to_json(self) -> str:
        return as_json(self)

    def to_html(self) -> str:
        return as_html(self)

    def _repr_html_(self) -> str:
        return as_html(self, whole_page=False)

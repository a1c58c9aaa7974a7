"""What the program has done so far that may make a draw with no rows in its sizes one for each row."""

from dataclasses import dataclass

from rngparity.core.draws import Line
from rngparity.pinning.common.refusals import refusal

Drawn = tuple[str, Line | None]
"""The op and the line of a draw."""


@dataclass(unsafe_hash=True)
class History:
    """That of one pinned call.

    Attributes:
        escape: How the program has come by the number of rows as a plain number, if it has.
        has_read_data: It has read a size that depends on the rows' data, so any size may.
        picker: The call by which it has taken single rows, as a loop over the samples does.
        shared_draw: The first draw that was taken to be the same for all parts.
    """

    escape: str | None = None
    has_read_data: bool = False
    picker: str | None = None
    shared_draw: Drawn | None = None

    def escapes(self, how: str) -> None:
        self.escape = self.escape or how

    def reads_size_of_lost_rows(self, reason: str) -> None:
        self.escapes(f"a size that was read after {reason}")
        self.has_read_data = True

    def picks_rows(self, call: str) -> None:
        self.picker = self.picker or call
        self._refuse_draws_in_a_loop()

    def shares(self, draw: Drawn) -> None:
        self.shared_draw = self.shared_draw or draw
        self._refuse_draws_in_a_loop()

    def _refuse_draws_in_a_loop(self) -> None:
        """In either order, since a part of one row runs the loop only once."""
        if self.picker and self.shared_draw:
            raise refusal(
                *self.shared_draw,
                f"it has no rows, but may be made once for each, since {self.picker} takes them one by one: "
                "draw for all the rows at once, and pick from that",
            )

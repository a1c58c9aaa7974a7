"""`keyed(..., rows=...)`: where a part of a batch lies in each draw of the whole batch."""

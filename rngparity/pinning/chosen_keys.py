"""`keyed`: a key for the Philox stream that the user chooses."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, SupportsIndex

import torch

from rngparity.compat.thunder_patches import compile_data
from rngparity.core.errors import PinError, UsageError
from rngparity.generators import checked_seed
from rngparity.pinning.common import keyed_blocks, keys
from rngparity.pinning.common.keyed_blocks import KeyedBlock, key_of, refuse_eager_streams
from rngparity.pinning.common.ledger import running_streams
from rngparity.pinning.common.loose_draws import recounted
from rngparity.pinning.common.philox_calls import inside
from rngparity.pinning.common.rows.batch_part import BatchDim, BatchPart


class Keyed:
    """What `keyed` returns. Each entry counts from 0.

    Attributes:
        key: The Philox key of the block's draws.
    """

    def __init__(self, key: int, part: BatchPart | None = None) -> None:
        self.key, self._part = key, part
        self._entries: list[ExitStack] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> "Keyed":
        if compile_data() is not None:
            raise PinError("thunder.jit would enter keyed once, while it traces: put it around the call")
        with ExitStack() as stack:
            part = self._part_for_entry()
            if part is not None and self._part is not None:
                stack.push(lambda failure, *_: None if failure else part.require_all_matched())
            stack.enter_context(inside(KeyedBlock(self.key, part=part)))
            if running_streams() == "eager":
                refuse_eager_streams()
            if keys.current_count() is not None:  # this is a pinned function's own code
                stack.enter_context(recounted(keys.Position(self.key, 0), part))
            self._entries.append(stack.pop_all())
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *exception: Any) -> None:
        self._entries.pop().__exit__(*exception)

    def _part_for_entry(self) -> BatchPart | None:
        """A block with no rows of its own has those of the block around it."""
        if self._part is not None:
            return replace(self._part, sweeps={}) if self._part.rows < self._part.total else None
        outer = keys.current_count() or keyed_blocks.local.block
        return None if outer is None else outer.part


@torch.compiler.disable  # type: ignore[untyped-decorator]
def keyed(
    *integers: SupportsIndex, rows: tuple[int, int, int] | None = None, batch_dim: BatchDim = 0
) -> Keyed:
    """A block that counts as one "philox" call, whose key depends on these integers alone.

    Its draws are counted from 0 across all the pinned calls that this thread makes inside, and no generator
    is read or moved for them. Data-parallel ranks share their masks, unless they give `rows` or have
    the rank among the integers.

        with rngparity.keyed(seed, step, rows=(4, 8, 32)):
            loss = fast(batch[4:8])

    Args:
        integers: Any that `torch.manual_seed` takes. Their order matters.
        rows: `(start, stop, total)`. The pinned calls get rows `start` to `stop - 1` of a batch of `total`,
            and each row gets the numbers that it would get in the whole batch.
        batch_dim: The dimension that holds the rows in the pinned calls' tensor arguments. A tuple has one
            for each argument, and a dict one for some, by position or name; the others' is 0. None is for an
            argument that has no rows.
    """
    checked = []
    for position, value in enumerate(integers):
        try:
            checked.append(checked_seed(value))
        except UsageError as error:
            raise UsageError(f"argument {position} of keyed is taken as a seed, and a {error}") from None
    return Keyed(key_of(checked), None if rows is None else BatchPart.checked(rows, batch_dim))

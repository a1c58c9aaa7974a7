"""`keyed`: a key for the Philox stream that the user chooses."""

from contextlib import ExitStack
from typing import SupportsIndex

import torch

from rngparity.compat.thunder_patches import compile_data
from rngparity.core.errors import PinError, UsageError
from rngparity.generators import checked_seed
from rngparity.pinning.common import keys
from rngparity.pinning.common.keyed_blocks import KeyedBlock, key_of, refuse_eager_streams
from rngparity.pinning.common.ledger import running_streams
from rngparity.pinning.common.loose_draws import recounted
from rngparity.pinning.common.philox_calls import inside


class Keyed:
    """What `keyed` returns. Each entry counts from 0.

    Attributes:
        key: The Philox key of the block's draws.
    """

    def __init__(self, key: int) -> None:
        self.key = key
        self._entries: list[ExitStack] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> "Keyed":
        if compile_data() is not None:
            raise PinError("thunder.jit would enter keyed once, while it traces: put it around the call")
        with ExitStack() as stack:
            stack.enter_context(inside(KeyedBlock(self.key)))
            if running_streams() == "eager":
                refuse_eager_streams()
            if keys.current_count() is not None:  # this is a pinned function's own code
                stack.enter_context(recounted(keys.Position(self.key, 0)))
            self._entries.append(stack.pop_all())
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *exception: object) -> None:
        self._entries.pop().close()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def keyed(*integers: SupportsIndex) -> Keyed:
    """A block that counts as one "philox" call, whose key depends on these integers alone.

    Its draws are counted from 0 across all the pinned calls that this thread makes inside, and no generator
    is read or moved for them. Data-parallel ranks share their masks unless the rank is among the integers.

        with rngparity.keyed(seed, rank, step):
            loss = fast(batch)

    Args:
        integers: Any that `torch.manual_seed` takes. Their order matters.
    """
    checked = []
    for position, value in enumerate(integers):
        try:
            checked.append(checked_seed(value))
        except UsageError as error:
            raise UsageError(f"argument {position} of keyed is taken as a seed, and a {error}") from None
    return Keyed(key_of(checked))

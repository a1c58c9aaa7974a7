"""The place that a `keyed` block has reached, and that place again for a recomputation in backward."""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch

from rngparity.backends.stream_models import PIN_KEY_LIMIT
from rngparity.core.errors import PinError
from rngparity.pinning.common.rows.batch_part import BatchPart


def key_of(integers: Sequence[int]) -> int:
    """Published: it must never change."""
    message = b"".join((each % 2**64).to_bytes(8, "little") for each in integers)
    return int.from_bytes(hashlib.sha256(message).digest()[:8], "little") % PIN_KEY_LIMIT


def may_be_recomputed() -> bool:
    """Whether this is the forward of an `autograd.Function`, or lies under saved tensor hooks."""
    if torch._C._is_fwd_grad_enabled():
        return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return not torch.is_inference_mode_enabled()


class _ForwardCall(NamedTuple):
    owner: Hashable
    key: int
    draw: int
    may_be_recomputed: bool


@dataclass(eq=False)
class KeyedBlock:
    """One entry into `keyed`.

    Attributes:
        part: Its rows, if they are fewer than the whole batch's.
        backward_pass: The one in which it was entered, or -1.
        calls: Its pinned calls that drew.
    """

    key: int
    draw: int = 0
    part: BatchPart | None = None
    backward_pass: int = field(default_factory=torch._C._current_graph_task_id)
    calls: list[_ForwardCall] = field(default_factory=list)

    def advance(self, owner: Hashable, key: int, draw: int) -> None:
        """Go on to where a pinned call has ended."""
        if (key, draw) != (self.key, self.draw):
            self.calls.append(_ForwardCall(owner, self.key, self.draw, may_be_recomputed()))
        self.key, self.draw = key, draw

    def for_backward(self) -> "Recomputation":
        return Recomputation(self, len(self.calls))

    def place_of(self, owner: Hashable) -> "KeyedBlock | None":
        """A backward pass that runs inside the block may be recomputing a call from before it."""
        return self if torch._C._current_graph_task_id() in (-1, self.backward_pass) else None


@dataclass(eq=False)
class Recomputation:
    """Code that a block has left for backward, and that may repeat its pinned calls without knowing of it.

    Attributes:
        first: How many of the block's calls had been made when the code was set up.
        repeated: By backward pass, the positions of the calls that it has repeated.
    """

    block: KeyedBlock
    first: int
    repeated: dict[int, list[int]] = field(default_factory=dict)

    @property
    def part(self) -> BatchPart | None:
        return self.block.part

    def for_backward(self) -> "Recomputation":
        done = self.repeated.get(torch._C._current_graph_task_id(), ())
        return Recomputation(self.block, max([self.first, *(position + 1 for position in done)]))

    def place_of(self, owner: Hashable) -> KeyedBlock | None:
        calls = self.block.calls
        later = (
            n for n in range(self.first, len(calls)) if calls[n].owner == owner and calls[n].may_be_recomputed
        )
        found = list(islice(later, 1)) or [n for n, call in enumerate(calls) if call.owner == owner]
        if not found:
            return None
        repeated = self.repeated.setdefault(torch._C._current_graph_task_id(), [])
        if len(found) > 1 or found[0] in repeated:
            raise PinError(
                "backward recomputes a pinned function that its keyed block called several times, and it "
                "cannot be told which call this is: use torch.utils.checkpoint, or enter the keyed block "
                "inside the function that is recomputed"
            )
        repeated.append(found[0])
        return KeyedBlock(calls[found[0]].key, calls[found[0]].draw, self.part)


class _BlockLocal(threading.local):
    block: KeyedBlock | Recomputation | None = None


local = _BlockLocal()


def block_for(owner: Hashable) -> KeyedBlock | None:
    """The block from which an outermost call of `owner` takes its place, if any."""
    return None if local.block is None else local.block.place_of(owner)


def refuse_eager_streams() -> None:
    if isinstance(local.block, KeyedBlock):
        raise PinError(
            "eager's streams have no key to choose: inside rngparity.keyed, pin with streams='philox'"
        )

"""The place that a `keyed` block has reached, and that place again for a recomputation in backward."""

import hashlib
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from rngparity.backends.stream_models import PIN_KEY_LIMIT
from rngparity.core.errors import PinError

_REMEMBERED_BLOCKS = 2**14
_USE_TORCHS = "use torch.utils.checkpoint, or enter the keyed block inside the function that is recomputed"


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
    next_node: int
    key: int
    draw: int


@dataclass(eq=False)
class KeyedBlock:
    """Autograd numbers its nodes as it makes them, so `first_node` and `end_node` tell which are the block's.

    Attributes:
        backward_pass: The one in which it was entered, or -1.
        calls: Its pinned calls that drew, and may be recomputed by code that knows nothing of the block.
    """

    key: int
    draw: int = 0
    backward_pass: int = field(default_factory=torch._C._current_graph_task_id)
    first_node: int = field(default_factory=torch.autograd._get_sequence_nr)
    end_node: float = float("inf")
    calls: list[_ForwardCall] = field(default_factory=list)

    def advance(self, owner: Hashable, next_node: int, key: int, draw: int) -> None:
        """Go on to where a pinned call has ended."""
        if (key, draw) != (self.key, self.draw) and may_be_recomputed():
            if not self.calls:
                _History.remember(self)
            self.calls.append(_ForwardCall(owner, next_node, self.key, self.draw))
        self.key, self.draw = key, draw


class _History:
    blocks: deque[KeyedBlock] = deque()  # noqa: RUF012
    forgotten_before: float = 0

    @classmethod
    def remember(cls, block: KeyedBlock) -> None:
        cls.blocks.append(block)
        if len(cls.blocks) > _REMEMBERED_BLOCKS and (oldest := cls.blocks.popleft()).end_node != float("inf"):
            cls.forgotten_before = oldest.end_node


class _BlockLocal(threading.local):
    block: KeyedBlock | None = None
    recomputed: tuple[tuple[int, int], list[_ForwardCall]] = (-1, -1), []  # by the node that is running


local = _BlockLocal()


def block_for(owner: Hashable) -> KeyedBlock | None:
    """The block from which an outermost call of `owner` takes its place, if any."""
    block, backward_pass = local.block, torch._C._current_graph_task_id()
    if backward_pass == -1 or (block is not None and block.backward_pass == backward_pass):
        return block
    if (running := torch._C._current_autograd_node()) is None:
        return block
    node = running._sequence_nr()  # type: ignore[attr-defined]
    if (call := _forward_call(owner, backward_pass, node)) is not None:
        return KeyedBlock(call.key, call.draw, end_node=0)
    return block if block is not None and node >= block.first_node else None


def _forward_call(owner: Hashable, backward_pass: int, node: int) -> _ForwardCall | None:
    """The call of `owner` that this node recomputes."""
    if node < _History.forgotten_before:
        raise PinError(f"a pinned call is recomputed {_REMEMBERED_BLOCKS} keyed blocks later: {_USE_TORCHS}")
    blocks = [block for block in list(_History.blocks) if block.first_node <= node < block.end_node]
    calls = [call for block in blocks for call in block.calls if call.owner == owner]
    if not calls:
        return None
    call, *rivals = [call for call in calls if call.next_node == node + 1] or calls
    if local.recomputed[0] != (backward_pass, node):
        local.recomputed = (backward_pass, node), []
    if rivals or call in local.recomputed[1]:
        raise PinError(
            "backward recomputes a pinned function that its keyed block called several times, and it cannot "
            f"be told which call this is: {_USE_TORCHS}"
        )
    local.recomputed[1].append(call)
    return call


def refuse_eager_streams() -> None:
    if local.block is not None:
        raise PinError(
            "eager's streams have no key to choose: inside rngparity.keyed, pin with streams='philox'"
        )

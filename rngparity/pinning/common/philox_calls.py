"""One call under "philox", and the code that it leaves for backward to run.

`torch.utils.checkpoint` recomputes from the place that its function had. Other libraries recompute in an
`autograd.Function` or a hook, after they have restored or reseeded the generator: that is followed.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.autograd import Function as AutogradFunction
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from rngparity.compat.dynamo import is_forcing_eager, stance
from rngparity.compat.patches import replaced, shared
from rngparity.pinning.common import keyed_blocks, keys
from rngparity.pinning.common.keyed_blocks import KeyedBlock, Recomputation
from rngparity.pinning.common.loose_draws import active_count, loose_draws, paused, sees_attention
from rngparity.pinning.common.rows.following import is_watching, watching

_NON_REENTRANT = "_checkpoint_without_reentrant_generator_impl"
if not hasattr(checkpoint, _NON_REENTRANT):
    _NON_REENTRANT = "_checkpoint_without_reentrant_generator"

Function = Callable[..., Any]
Block = Callable[[], AbstractContextManager[Any]]


@contextmanager
def philox_call(owner: Hashable = None, *, eager: bool, is_step: bool = False) -> Iterator[None]:
    """One call of a pinned function. Inside another, it goes on with that one's count."""
    with paused():
        outer = keys.count_to_join()
        with drawing_from(
            nullcontext(outer) if outer else keys.counting(owner, is_step=is_step), eager=eager
        ):
            yield


@contextmanager
def drawing_from(counting: AbstractContextManager[keys.Count], *, eager: bool) -> Iterator[None]:
    with paused(), counting as count, watching_for_recomputations(), loose_draws(count, eager=eager):
        yield


@contextmanager
def inside(block: KeyedBlock | Recomputation) -> Iterator[None]:
    with replaced(keyed_blocks.local, "block", block), watching_for_recomputations():
        yield


def _uncompiled(function: Any) -> Any:
    """Dynamo leaves its frame alone, but not those that it calls."""
    skip_code(function.__code__)
    return function


def _run_in(block: Block, function: Function, *, skips_first: bool = False) -> Function:
    was_eager, watcher = is_forcing_eager(), watching if is_watching() else nullcontext

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_in_block(*args: Any, **kwargs: Any) -> Any:
        with stance(was_eager), block(), watcher():
            return function(*args, **kwargs)

    @_uncompiled
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal skips_first
        is_skipped, skips_first = skips_first, False
        return (function if is_skipped else run_in_block)(*args, **kwargs)

    return run  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _recomputable(function: Function, *, runs_forward: bool) -> Function:
    """The function, made to draw from the same place when backward recomputes it."""
    count, block, watches_attention = active_count(), keyed_blocks.local.block, sees_attention()
    with paused():
        if count is not None and count.applies():
            recounting = partial(keys.recounting, count.place(), count.part, is_step=count.is_step)
            # A recomputation must save what forward saved, so it may not go block by block if that did not.
            eager = runs_forward or watches_attention or not is_forcing_eager()
            return _run_in(
                lambda: drawing_from(recounting(), eager=eager), function, skips_first=runs_forward
            )
    if isinstance(block, KeyedBlock) and keys.current_count() is None:
        place = block.key, block.draw, block.part
        return _run_in(lambda: inside(KeyedBlock(*place)), function, skips_first=runs_forward)
    return function


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _followed(function: Function) -> Function:
    """The function, made to get forward's numbers if it recomputes something in backward."""
    count, block = active_count(), keyed_blocks.local.block
    if count is not None:
        return wraps(function, updated=())(_run_in(partial(_following, count), function))
    if block is not None and keys.current_count() is None:
        return wraps(function, updated=())(_run_in(partial(inside, block.for_backward()), function))
    return function


def _following(forward: keys.Count) -> AbstractContextManager[None]:
    is_inside = keys.current_count() is not None and active_count() is not None
    return nullcontext() if is_inside else drawing_from(keys.following(forward), eager=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _follow_backward(node: BackwardCFunction) -> None:
    """Autograd looks up `apply` on the node, so an attribute of the node's own takes its place."""
    for name in filter(partial(hasattr, node), ("apply", "apply_boxed")):
        plain = partial(_call_weak, weakref.WeakMethod(getattr(node, name)))
        if (followed := _followed(plain)) is not plain:
            setattr(node, name, followed)


def _call_weak(method: Callable[[], Any], *args: Any) -> Any:
    return method()(*args)


def watching_for_recomputations() -> AbstractContextManager[None]:
    """The patches serve all threads, and change nothing for one that is in no call or keyed block."""
    return shared("recomputations", _patching)


@contextmanager
def _patching() -> Iterator[None]:
    hooking = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, AutogradFunction._register_hook
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    with ExitStack() as stack:
        for patch in _patches(getattr(checkpoint, _NON_REENTRANT), push_hooks, *hooking):
            stack.enter_context(replaced(*patch))
        yield


@lru_cache(1)
def _patches(
    non_reentrant: Function, push_hooks: Function, on_tensor: Function, on_leaf: Function, on_node: Function
) -> list[tuple[Any, str, Any]]:
    """Each as the arguments of `replaced`, given the functions that are there now."""

    def checkpointed(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return non_reentrant(_recomputable(function, runs_forward=False), *args, **kwargs)

    def reentrant(kind: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        apply = super(checkpoint.CheckpointFunction, kind).apply
        return apply(_recomputable(function, runs_forward=True), *args, **kwargs)

    def made(node: BackwardCFunction) -> None:
        _follow_backward(node)

    def pushed(pack: Function, unpack: Function) -> None:
        push_hooks(pack, _followed(unpack))

    def registering(register: Function) -> Function:
        return _uncompiled(lambda owner, /, hook: register(owner, _followed(hook)))  # type: ignore[no-any-return]

    return [
        (checkpoint, _NON_REENTRANT, _uncompiled(checkpointed)),
        (checkpoint.CheckpointFunction, "apply", classmethod(_uncompiled(reentrant))),
        (BackwardCFunction, "__init__", _uncompiled(made)),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", _uncompiled(pushed)),
        (Tensor, "register_hook", registering(on_tensor)),
        (Tensor, "register_post_accumulate_grad_hook", registering(on_leaf)),
        # Every node's `register_hook` and `register_prehook` call this, even those of C++.
        (AutogradFunction, "_register_hook", staticmethod(registering(on_node))),
    ]

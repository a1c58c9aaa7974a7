"""The state of every generator, in a form that `torch.load(weights_only=True)` reads."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rngparity.core.errors import UsageError
from rngparity.core.wording import count, describe
from rngparity.generators.cuda import cuda_states, set_cuda_states
from rngparity.generators.guarding import GLOBALS, checked_generators, guard
from rngparity.generators.kinds import kind_of

VERSION = 1
_CUDA_STATE_BYTES = 16


def _plain(generator: object) -> Any:
    return tree_map_only(
        (np.ndarray, np.generic), lambda each: each.tolist(), kind_of(generator).get(generator)
    )


def get_state(generators: Iterable[object] = ()) -> dict[str, Any]:
    """The state of all that the guard covers, to be saved with a checkpoint.

    Args:
        generators: More generators, as for `guard`. `set_state` needs the like, in the same order.
    """
    private = [_plain(generator) for generator, _ in checked_generators(generators)]
    own = {name: _plain(generator) for name, generator in GLOBALS.items()}
    return {"version": VERSION, **own, "cuda": cuda_states(), "generators": private}


def set_state(state: Mapping[str, Any], generators: Iterable[object] = ()) -> None:
    """Put every generator back to a result of `get_state`. If that does not fit, none is changed."""
    private = [generator for generator, _ in checked_generators(generators)]
    _require_whole(state, len(private))
    state = tree_map_only(
        torch.Tensor, lambda tensor: tensor.cpu().clone(), dict(state)
    )  # after a map_location
    pairs = {name: (generator, state[name]) for name, generator in GLOBALS.items()}
    pairs |= {
        f"generators[{i}]": pair for i, pair in enumerate(zip(private, state["generators"], strict=True))
    }
    with guard(None, private):  # a trial
        for name, (generator, saved) in pairs.items():
            try:
                kind_of(generator).set(generator, saved)
            except Exception as error:
                raise UsageError(f"the saved state of {name} does not fit it: {describe(error)}") from error
    devices = torch.cuda.device_count()
    if state["cuda"] and len(state["cuda"]) != devices:
        saved_on = count(len(state["cuda"]), "CUDA device")
        warnings.warn(
            f"the state is of {saved_on}, and there are {devices}: the rest are left out", stacklevel=2
        )
    for generator, saved in pairs.values():
        kind_of(generator).set(generator, saved)
    set_cuda_states(state["cuda"][:devices])


def _require_whole(state: object, private: int) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise UsageError(
            f"set_state takes a result of rngparity.get_state(), not this {type(state).__name__}"
        )
    if state["version"] != VERSION:
        raise UsageError(
            f"the state has version {state['version']!r}, and this rngparity reads {VERSION}: upgrade it"
        )
    if missing := [name for name in (*GLOBALS, "cuda", "generators") if name not in state]:
        raise UsageError(f"the state lacks {', '.join(missing)}")
    if len(state["generators"]) != private:
        held = count(len(state["generators"]), "private generator")
        raise UsageError(f"the state holds {held}, but generators= has {private}")
    for each in state["cuda"]:
        if not isinstance(each, torch.Tensor) or (each.dtype, each.numel()) != (
            torch.uint8,
            _CUDA_STATE_BYTES,
        ):
            raise UsageError("the saved state of cuda is damaged")

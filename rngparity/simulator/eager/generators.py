"""Taking Philox blocks from torch's own CUDA generators, and noting the draws that are not a GPU's."""

import threading
import warnings

import torch

from rngparity.simulator import philox
from rngparity.simulator.errors import UnmodelledDrawWarning

_lock = threading.Lock()
_unmodelled: dict[str, None] = {}
_warned: set[str] = set()


def take_unmodelled() -> list[str]:
    with _lock:
        names = list(_unmodelled)
        _unmodelled.clear()
    return names


def reserve(generator: torch.Generator | None, device: torch.device, blocks: int) -> tuple[int, int]:
    """Reserve Philox blocks, and return the seed and the first of them."""
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    with _lock:
        offset = generator.get_offset()
        # Through another handle, since a kernel does not count as having set the generator.
        generator.graphsafe_get_state().set_offset((offset + 4 * blocks) % 2**64)
    return generator.initial_seed(), offset // 4


def reserve_unmodelled(name: str, generator: torch.Generator | None, device: torch.device) -> tuple[int, int]:
    """One block, for an op whose numbers are not a GPU's."""
    position = reserve(generator, device, 1)
    with _lock:
        _unmodelled[name] = None
        is_new = name not in _warned
        _warned.add(name)
    if is_new:
        message = (
            f"on the simulated device, {name} follows the CUDA generator but does not give a GPU's numbers"
        )
        warnings.warn(message, UnmodelledDrawWarning, stacklevel=1)
    return position


def host_generator(seed: int, offset: int) -> torch.Generator:
    """Seeded from a subsequence that no kernel reaches, so that it is independent of the modelled draws."""
    return torch.Generator().manual_seed(int(philox.block(seed, offset, 2**64 - 1)[0]))

"""A row of a record: what is kept of one update, that is, of one call of an optimizer's `step`."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]

GENERATORS = {
    "torch": "torch's CPU generator",
    "cuda": "the CUDA generator",
    "python": "Python's generator",
    "numpy": "NumPy's global generator",
    "private": "a generator given in generators=",
    "key": "the key of rngparity.keyed",
}
TORCH, CUDA, PYTHON, NUMPY, PRIVATE, KEY = range(len(GENERATORS))
GENERATOR_NAMES = tuple(GENERATORS.values())
SETTINGS = (
    "lr", "momentum", "beta1", "beta2", "eps", "weight_decay", "dampening", "alpha", "rho", "nesterov",
    "amsgrad", "maximize", "coupled_weight_decay",
)  # fmt: skip
LISTED_TENSORS = 16

_BY_GENERATOR = (len(GENERATORS),)
ROW = np.dtype(
    [
        ("step", "<i8"),
        ("optimizer", "<u4"),
        ("calls", "<u4"),
        ("backwards", "<u4"),
        ("epsilon", "<f4"),
        ("weight_epsilon", "<f4"),
        ("is_smooth", "?"),
        ("first_sees_ties", "?"),
        ("last_see_no_tie", "?"),
        ("through_function", "?"),
        ("follows_module", "?"),
        ("is_data_parallel", "?"),
        ("is_compiled", "?"),
        ("is_adaptive", "?"),
        ("is_marked", "?"),
        ("is_incomplete", "?"),
        ("entry", "<u8", _BY_GENERATOR),
        ("seeded", "<u8", _BY_GENERATOR),
        ("exit", "<u8", _BY_GENERATOR),
        ("used", "?", _BY_GENERATOR),
        ("used_in_forward", "?", _BY_GENERATOR),
        ("used_before_entry", "?", _BY_GENERATOR),
        ("repeats_a_pass", "?"),
        ("batch_tensors", "<u4"),
        ("batch_elements", "<u8"),
        ("batch_digests", "<u8", (LISTED_TENSORS,)),
        ("integer_digest", "<u8"),
        ("float_digest", "<u8"),
        ("batch", "<f4", (31,)),
        ("output_shapes", "<u8"),
        ("output_elements", "<u8"),
        ("output_checksum", "<u4"),
        ("outputs", "<f4", (61,)),
        ("loss", "<f8"),
        ("gradients", "<f4", (127,)),
        ("first_gradient", "<f4", (13,)),
        ("last_gradients", "<f4", (13,)),
        ("parameter_shapes", "<u8"),
        ("frozen_checksum", "<u4"),
        ("weights_before", "<f4", (127,)),
        ("weights_after", "<f4", (127,)),
        ("weight_checksum", "<u4"),
        ("buffer_shapes", "<u8"),
        ("buffers", "<f4", (31,)),
        ("optimizer_class", "<u8"),
        ("first_moment", "<f4", (31,)),
        ("other_moments", "<f4", (31,)),
        ("counter", "<f8"),
        ("settings", "<f8", (len(SETTINGS),)),
        ("crc", "<u4"),
    ]
)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")

"""`check`, `assert_parity` and `draws`: every property under every executor."""

from rngparity.checking.api import assert_parity, check, draws

__all__ = ["assert_parity", "check", "draws"]

"""The same random numbers under every executor. docs/internals/pinning.md gives this package's plan."""

from rngparity.compat.released import keep_old_modules_importable

keep_old_modules_importable(__path__)

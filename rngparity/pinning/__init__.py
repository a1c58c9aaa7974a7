"""The same random numbers under every executor. docs/pinning.md gives the plan of this package."""

from rngparity.compat.released import keep_old_modules_importable

keep_old_modules_importable(__path__)

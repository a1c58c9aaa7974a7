"""What a draw is, and finding draws in eager runs, FX graphs and Thunder traces."""

from rngparity.compat.released import keep_old_modules_importable

keep_old_modules_importable(__path__)

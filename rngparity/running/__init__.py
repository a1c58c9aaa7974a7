"""Running a program and its variants, eagerly and under an executor, without leaving a trace."""

from rngparity.compat.released import keep_old_modules_importable

keep_old_modules_importable(__path__)

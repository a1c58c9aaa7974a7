"""Run PTX on the host: `parser` reads it, `decoder` makes a `table` of it, and `kernel` runs that in C."""

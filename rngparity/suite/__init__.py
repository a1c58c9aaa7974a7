"""Checks of the machine's executors and devices. The tests of rngparity itself are in tests/."""

"""The same random numbers under every executor. docs/pinning.md gives the plan of this package."""

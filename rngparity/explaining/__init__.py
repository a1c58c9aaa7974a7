"""Which draw got which stream, and why. A claim stands only if replaying it gives the observed outputs."""

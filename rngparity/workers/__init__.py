"""Examining an executor somewhere else: on a GPU, on the simulated device, or under a timeout."""

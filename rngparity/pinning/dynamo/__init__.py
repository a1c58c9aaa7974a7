"""Pinning the graphs of `torch.compile`."""

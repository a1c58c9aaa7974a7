"""Watching a training run from outside, and making a row of each update."""
